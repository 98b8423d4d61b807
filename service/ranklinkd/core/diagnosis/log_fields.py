"""A diagnosis as the fields of one log record."""

from dataclasses import asdict

from ranklinkd.core.records.activity import Culprit
from ranklinkd.core.records.reports import Diagnosis
from ranklinkd.core.state.tables import Generation

# journald splits a line that is longer than 48 KiB.
_MAX_LISTED = 32


def log_fields(
    generation: Generation, culprits: tuple[Culprit, ...], diagnosis: Diagnosis
) -> dict[str, object]:
    return {
        "job": diagnosis.job,
        "generation": diagnosis.generation,
        "ranks": diagnosis.world_size,
        "labels": dict(generation.labels),
        "culprits": [asdict(culprit) for culprit in culprits[:_MAX_LISTED]],
        "cycle": list(diagnosis.cycle[:_MAX_LISTED]),
        "silent_nodes": list(diagnosis.silent_nodes[:_MAX_LISTED]),
    }
