"""The protobuf form of the core's records."""
