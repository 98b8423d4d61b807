"""The work that every library does."""

from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
BLOCKS, BLOCK_BYTES = 4096, 4 * KIB


class Cell(NamedTuple):
    transport: str
    ranks: int
    work: str
    nbytes: int
    memory: str = ""
    """Of a put's target: "allocated" by the library, or "registered" with it."""

    @property
    def family(self):
        return f"{self.transport} {'all_reduce' if self.work == 'all_reduce' else 'point-to-point'}"

    def __str__(self):
        unit, factor = next(
            u for u in (("MiB", MIB), ("KiB", KIB), ("B", 1)) if self.nbytes >= u[1]
        )
        size = f"{self.nbytes // factor} {unit}"
        if self.work == "scatter":
            size = f"{BLOCKS} x {size}"
        detail = f"{self.ranks} ranks" if self.work == "all_reduce" else self.memory
        return ", ".join(filter(None, [f"{self.transport} {self.work}", size, detail]))


def every_cell():
    for transport in ("shm", "tcp"):
        yield from (Cell(transport, 2, "ping-pong", n) for n in (8, 4 * KIB, MIB, 64 * MIB))
        # Open MPI keeps an allocated window in shared memory, whatever it is told.
        for memory in ("allocated", "registered") if transport == "shm" else ("registered",):
            yield from (Cell(transport, 2, "put", n, memory) for n in (8, MIB, 64 * MIB))
            yield Cell(transport, 2, "scatter", BLOCK_BYTES, memory)
        for ranks in (2, 4, 8):
            sizes = (8, 64 * KIB, 4 * MIB, 64 * MIB)
            yield from (Cell(transport, ranks, "all_reduce", n) for n in sizes)
