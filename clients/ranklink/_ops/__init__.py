"""Transfers and collectives that the native module has started: waiting for them, and failures."""
