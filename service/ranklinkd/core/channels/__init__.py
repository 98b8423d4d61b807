"""The commands that ranks give about channels: create or reuse, update memory, destroy."""
