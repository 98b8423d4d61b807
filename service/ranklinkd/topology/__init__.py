"""Reads rank tables: which ranks run on which servers, and at what addresses.

Nothing here does I/O, except `__main__`.
"""

from ranklinkd.topology.reader import read_table
from ranklinkd.topology.table import Device, RankTable, Server

__all__ = ["Device", "RankTable", "Server", "read_table"]
