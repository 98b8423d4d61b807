"""The bounds on what a caller may ask for. docs/reference/settings.md states the same numbers."""

from dataclasses import dataclass

from ranklink.errors import Error, InvalidArgument, Unavailable

JOB_NAME_BYTES = 255
# The limit for the id of a lease, generation, channel or node, or a word such as a protocol.
ID_BYTES = 512
# The limit for any other text in a request.
TEXT_BYTES = 64 << 10
WORLD_SIZE = 1 << 20
# These two are HCCL's.
TAG_BYTES = 191
REGION_NAME_BYTES = 254
OPAQUE_BYTES = 256
REGIONS_PER_END = 1 << 16
NOTE_CHARACTERS = 512
ROSTER_BYTES = 1 << 30
# A roster as a link carries it must fit in one frame, with room for other messages.
ROSTER_LINK_BYTES = 63 << 20
# What max_bytes_per_user counts for a region, a rank or any other item, besides its text.
ITEM_BYTES = 256


@dataclass(frozen=True, slots=True)
class Limits:
    """The limits that an operator can change. Each field is a setting."""

    max_ranks_per_job: int = WORLD_SIZE
    max_channels_per_rank: int = 1 << 17
    max_regions_per_rank: int = 1 << 19
    max_ranks_per_user: int = 4096
    max_channels_per_user: int = 1 << 18
    max_regions_per_user: int = 1 << 20
    max_listeners_per_user: int = 256
    max_descriptors_per_user: int = 1 << 16
    max_pending_per_user: int = 1 << 14
    max_bytes_per_user: int = 1 << 30
    max_batch: int = 1 << 16
    # A rank table of 256 MiB, with room to spare.
    max_message_bytes: int = 272 << 20
    max_unauthenticated: int = 1024
    handshake_timeout: float = 5.0

    def check_size(self, setting: str, operation: str, parameter: str, size: int) -> None:
        """For a request that is too large by itself."""
        if size > (limit := getattr(self, setting)):
            expected = f"at most {limit}, which is the daemon's {setting}"
            raise InvalidArgument.of(operation, parameter, size, expected)

    def check_quota(self, setting: str, operation: str, total: int, what: str) -> None:
        """For a request that would fit if its caller held less."""
        if total > (limit := getattr(self, setting)):
            raise over_quota(setting, limit, operation, f"that makes {total} {what}")


def check_text(operation: str, parameter: str, text: str, limit: int) -> None:
    if not 0 < (size := len(text.encode())) <= limit:
        expected = f"text of 1 to {limit} bytes, not {size}"
        raise InvalidArgument.of(operation, parameter, text, expected)


def over_quota(setting: str, limit: int, operation: str, state: str) -> Error:
    return Unavailable(
        f"{operation}: {state}, and the daemon's {setting} allows {limit}; "
        "release some, or ask the operator to raise that setting"
    )
