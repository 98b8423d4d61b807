"""The commands that need no running job: `table` and `explain`."""
