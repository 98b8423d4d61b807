"""One rank of `ranklink bench`. As a program, it takes the settings and a file for the results."""

import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

import ranklink
from ranklink._base.environment import variable
from ranklink._config import options
from ranklink.cli.bench.memory import DeviceMemory, HostMemory, Memory
from ranklink.cli.bench.settings import Settings, check_size
from ranklink.cli.bench.transfers import Transfers
from ranklink.cli.output import printable

Result = dict[str, Any]

_BATCHES = 5


def measure(
    settings: Settings, rank_table: str | None = None, run_dir: str | None = None
) -> list[Result] | None:
    """Joins the launcher's job. Returns every pair's results at rank 0, and None elsewhere."""
    rank = options.resolve(rank_table=rank_table).rank
    memory = _memory(settings, rank)
    results: list[Result] = []
    for transport in settings.transports:
        with ranklink.init(transport=transport, rank_table=rank_table, run_dir=run_dir) as group:
            devices = _agree(group, settings, memory)
            found = [
                result
                for nbytes in settings.sizes
                for result in _results(group, Transfers(group, memory, nbytes), settings, devices)
            ]
            results += [result for each in _all_gather(group, found) for result in each]
    return None if rank else results


def _memory(settings: Settings, rank: int) -> Memory:
    if settings.device is None:
        return HostMemory()
    local_rank = int(local) if (local := variable("LOCAL_RANK")).isdecimal() else rank
    in_table = settings.table_devices[rank] if rank < len(settings.table_devices) else []
    return DeviceMemory(settings.device, local_rank, in_table)


def _agree(group: ranklink.Group, settings: Settings, memory: Memory) -> list[str]:
    """Returns the name of each rank's memory, which is all that ranks may differ in."""
    check_size(group.size)
    own = asdict(replace(settings, device=None, table_devices=[]))
    everyone = _all_gather(group, [own, memory.name])
    for rank, (theirs, _) in enumerate(everyone):
        if key := next((key for key in own if own[key] != theirs[key]), None):
            raise ranklink.Mismatch(
                f"bench: rank {group.rank} has the {key} {own[key]}, but rank {rank} has "
                f"{theirs[key]}; give every rank the same flags",
                ranks=sorted([group.rank, rank]),
            )
    return [name for _, name in everyone]


def _all_gather(group: ranklink.Group, value: object) -> list[Any]:
    text = json.dumps(value).encode()
    group.all_reduce(longest := np.array([len(text)]), "max")
    texts = np.empty((group.size, longest[0]), np.uint8)
    group.all_gather(texts, text.ljust(longest[0]))
    return [json.loads(bytes(each)) for each in texts]


def _results(
    group: ranklink.Group, transfers: Transfers, settings: Settings, devices: list[str]
) -> Iterator[Result]:
    """A pair's results come from its lower rank, and the whole group's from rank 0."""
    channel = transfers.channel
    for operation in settings.operations:
        seconds = _time(group, transfers, operation, settings.seconds)
        if None not in settings.transports:
            _require_every_path(group)
        ranks = [*range(group.size)] if operation == "all-reduce" else [group.rank, channel.peer]
        if group.rank == min(ranks):
            used = [devices[rank] for rank in ranks]
            yield {
                "transport": channel.transport,
                "nics": [
                    p.nic.device for p in channel._end.info.paths if p.nic.device and p.weight
                ],
                "device_path": None if set(used) == {HostMemory.name} else channel.device_path,
                "operation": operation,
                "ranks": ranks,
                "devices": used,
                "bytes": transfers.nbytes,
                "microseconds": seconds * 1e6,
                "gb_per_second": transfers.nbytes / seconds / 1e9,
            }
    transfers.close()


def _require_every_path(group: ranklink.Group) -> None:
    """Failover would hide a faulty NIC, and might pass TCP's figures off as its own."""
    member = group._member
    with member.runtime.lock:
        ends = list(member.channels.ends())
    for end in ends:
        info = end.info
        if end.has_lost_a_path:
            raise ranklink.Unavailable(
                f"bench: rank {group.rank} has lost a path to rank {info.peer}: {info.note}",
                ranks=sorted([group.rank, info.peer]),
            )


def _time(group: ranklink.Group, transfers: Transfers, operation: str, seconds: float) -> float:
    """The median, over several batches, of the mean time of one transfer."""

    def is_long_enough(repeats: int) -> bool:
        # Every rank must choose the same number of repeats.
        elapsed = np.array([transfers.run(operation, repeats) * repeats])
        group.all_reduce(elapsed, "max")
        return bool(elapsed[0] >= seconds / _BATCHES / 2)

    transfers.run(operation, 1)
    repeats = 1
    while not is_long_enough(repeats):
        repeats *= 2
    return statistics.median(transfers.run(operation, repeats) for _ in range(_BATCHES))


if __name__ == "__main__":
    try:
        if measured := measure(Settings(**json.loads(sys.argv[1]))):
            Path(sys.argv[2]).write_text(json.dumps(measured))
    except ranklink.Error as error:
        print(printable(error), file=sys.stderr)
        sys.exit(2 if isinstance(error, ranklink.InvalidArgument) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
