"""Who is in a job: joining, leases, ranks that die or leave, and restoring after a restart."""
