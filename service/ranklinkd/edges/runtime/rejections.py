"""The reasons for refusing a connection, as the log and the metrics name them."""

from enum import StrEnum


class Rejection(StrEnum):
    NETWORK = "network"
    """It came from outside allowed_networks."""
    MALFORMED = "malformed"
    """It spoke another protocol, or closed before it had said who it was."""
    SILENT = "silent"
    KEY = "key"
    TICKET = "ticket"
    LIMIT = "limit"
