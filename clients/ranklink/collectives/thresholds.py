"""Sizes at which the schedule changes. Ranks must agree on them, so they are not settings.

tests/bench/thresholds.py measures those that are in bytes.
"""

ONE_SHOT = 32 << 10
"""A mesh all-reduce is one-shot while a rank sends no more than this."""
ONE_SHOT_MEMBERS = 3
"""With more members, a one-shot all-reduce would take too many messages."""
HUB = 32 << 10
"""With more members and up to this size, the first member reduces the whole buffer for all."""
BARRIER_FAN = 8
"""A mesh barrier among more ranks goes through a tree of hubs, each with this many below it."""
TREE_ALL_REDUCE = 64 << 10
"""Up to this size, NHR reduces the whole buffer up a tree and sends it down again."""
TREE_ROOTED = 256 << 10
"""The same for a broadcast or a reduce."""
MESSAGE = 512 << 10
"""A large collective runs in passes, whose messages are about this long and stay in the cache."""
SCRATCH = 16 << 20
"""No pass needs more scratch memory than this."""
UNSLICED_IN_SEGMENT = 8 << 10
"""Up to this size, each member that shares a segment reduces the whole buffer, in one round."""
SCATTER_IN_SEGMENT = 2 << 20
"""A larger whole goes by messages, which the receivers copy in place of the root."""
