"""Watches a running job, for `ranklink top` and `ranklink trace`."""
