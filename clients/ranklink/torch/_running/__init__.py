"""Starting a call's steps in order, and waiting for them through a Work or a future."""
