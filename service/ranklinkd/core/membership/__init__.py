"""Who is in a job: joining, leases, departures, and restoring them after a restart."""
