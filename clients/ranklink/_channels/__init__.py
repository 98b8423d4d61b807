"""Channels and regions: their tables, and the calls that create, publish and destroy them."""
