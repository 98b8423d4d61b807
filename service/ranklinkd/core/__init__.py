"""Everything that the daemon decides, with no I/O. Start at `node.Node.handle`."""
