"""The state that all parts of a rank share: its job, its runtime and its open groups."""
