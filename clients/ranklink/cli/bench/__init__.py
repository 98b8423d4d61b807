"""`ranklink bench`. Only `command` and `settings` load without NumPy."""
