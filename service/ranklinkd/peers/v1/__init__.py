"""The messages between daemons, which `make generate` builds from peers.proto."""
