"""The commands that start ranks on this node: `run` and `bench`."""
