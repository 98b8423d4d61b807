"""ranklinkd: the daemon that connects the ranks on this host to their peers.

`core` makes every decision and does no I/O. `edges` does the I/O, and `daemon` joins the two.
pyproject.toml lists the layers.
"""
