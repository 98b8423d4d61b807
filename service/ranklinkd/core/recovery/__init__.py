"""How a job's survivors decide together: on a flag, on who goes on, and on who is replaced.

A job takes its decisions in numbered rounds. Start at `rounds.py`.
"""
