"""This node's listeners and NICs, its links to other daemons, and noticing a dead node."""
