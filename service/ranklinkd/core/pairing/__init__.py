"""Pairs two ranks' requests into a channel, over any transport."""
