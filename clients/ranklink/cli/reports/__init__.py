"""The commands that show what the daemon knows, one in each module."""
