"""Chooses a channel's transport. Each transport has one driver here."""
