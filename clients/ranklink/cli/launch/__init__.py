"""Starting ranks on this node: the command `run`, and the launcher that `bench` shares."""
