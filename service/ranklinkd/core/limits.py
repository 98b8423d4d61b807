"""The bounds on what a caller may ask for. The API comments in protos/ state the same numbers."""

from ranklink.errors import InvalidArgument

JOB_NAME_BYTES = 255
WORLD_SIZE = 1 << 20
# These two are HCCL's.
TAG_BYTES = 191
REGION_NAME_BYTES = 254
OPAQUE_BYTES = 256
REGIONS_PER_END = 1 << 16
NOTE_CHARACTERS = 512
BATCH = 1 << 16


def check_batch(operation: str, size: int) -> None:
    if size > BATCH:
        raise InvalidArgument.of(operation, "the batch's size", size, f"at most {BATCH}")
