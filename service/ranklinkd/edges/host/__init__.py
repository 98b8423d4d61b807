"""This machine: its addresses, RDMA NICs and processes, and the run directory."""
