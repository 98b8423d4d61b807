"""Talking to the local daemon: finding or starting it, the attach socket and gRPC calls."""
