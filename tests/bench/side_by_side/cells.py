"""The work that every library does."""

import math
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
BLOCKS, BLOCK_BYTES = 4096, 4 * KIB
SMALLEST, LARGEST = 8, 64 * MIB
IN_PLACE = ("all_reduce", "reduce", "broadcast")
WITH_BLOCKS = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")
ROOTED = ("reduce", "broadcast", "gather", "scatter")
COLLECTIVES = ("barrier", *IN_PLACE, *WITH_BLOCKS)


class Cell(NamedTuple):
    transport: str
    ranks: int
    work: str
    nbytes: int
    """Of a collective's larger buffer."""
    memory: str = ""
    """Of a put's target: "allocated" by the library, or "registered" with it."""

    def __str__(self):
        unit, factor = next(
            u for u in (("MiB", MIB), ("KiB", KIB), ("B", 1)) if self.nbytes >= u[1] or u[1] == 1
        )
        size = f"{self.nbytes / factor:.4g} {unit}"
        if self.work == "put_batch":
            size = f"{BLOCKS} x {size}"
        return ", ".join(
            [f"{self.transport} {self.work}", size, self.memory or f"{self.ranks} ranks"]
        )


def sizes(chance, count, unit):
    """One from each of `count` equal parts of the logarithmic range, in multiples of `unit`."""
    width = math.log(LARGEST / SMALLEST) / count
    drawn = (SMALLEST * math.exp(width * (part + chance.random())) for part in range(count))
    return [max(int(nbytes) // unit, 1) * unit for nbytes in drawn]


def every_cell(chance, count):
    for transport in ("shm", "tcp"):
        # Open MPI keeps an allocated window in shared memory, whatever it is told.
        for memory in ("allocated", "registered") if transport == "shm" else ("registered",):
            yield from (Cell(transport, 2, "put", n, memory) for n in sizes(chance, count, 1))
            yield Cell(transport, 2, "put_batch", BLOCK_BYTES, memory)
        for ranks in (2, 4, 8):
            yield Cell(transport, ranks, "barrier", 0)
            for work in ("ping-pong", *IN_PLACE, *WITH_BLOCKS):
                unit = 4 * (ranks if work in WITH_BLOCKS else 1)
                yield from (Cell(transport, ranks, work, n) for n in sizes(chance, count, unit))
