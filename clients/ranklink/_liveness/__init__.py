"""Noticing that a peer has died or cannot be reached, and failing the calls that need it."""
