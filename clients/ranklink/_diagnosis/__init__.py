"""Saying why a call failed or is waiting: to the caller, to the daemon and in the entry log."""
