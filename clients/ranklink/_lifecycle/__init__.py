"""A rank's life in a job: joining, handling events, outliving a daemon's restart, and leaving."""
