"""Matches the two ends of a channel, which may be on two nodes, and connects them."""
