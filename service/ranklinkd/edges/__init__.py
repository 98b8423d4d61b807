"""Sockets and gRPC. Each edge turns what it hears into events, and carries out effects."""
