"""The daemon's I/O. An edge turns what it sees into events, and carries out the core's effects."""
