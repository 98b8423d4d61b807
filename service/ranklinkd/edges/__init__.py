"""The daemon's I/O. An edge turns what it sees into events, and carries out the core's effects.

Each folder imports only those after it: api, monitoring, ranks and rpc, channels, network, host,
runtime.
"""
