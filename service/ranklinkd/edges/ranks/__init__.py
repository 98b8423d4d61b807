"""This node's ranks: the attach socket, their pages, and noticing that one has died."""
