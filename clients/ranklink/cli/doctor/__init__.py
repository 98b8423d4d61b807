"""`ranklink doctor`. `command` runs the checks, and each subject has a module."""
