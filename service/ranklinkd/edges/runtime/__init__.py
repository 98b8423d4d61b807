"""Runs the core on the event loop, and shares the loop's time fairly."""
