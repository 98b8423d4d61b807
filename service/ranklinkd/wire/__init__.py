"""Converts the core's records to and from protobuf, in steps when they are large."""
