"""ranklinkd: the daemon that connects the ranks on this host to their peers."""
