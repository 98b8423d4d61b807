"""The gRPC services on api.sock, which turn requests into the core's commands."""
