"""Everything that the daemon decides. It does no I/O: see `node.Node.handle`."""
