"""This node's listeners and NICs, and its links to other daemons."""
