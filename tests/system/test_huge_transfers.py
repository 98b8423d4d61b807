"""Sizes that overflow 32-bit integers. Two ranks hold 4 GiB each, and hash every byte."""

import zlib

import numpy as np
import pytest

from tests.tools.inside import pattern, resident_mib

OPERATIONS = ("send", "put", "get", "broadcast", "all_to_all")


@pytest.mark.xdist_group("gibibytes")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", ["shm", pytest.param("shm-ring", marks=pytest.mark.soak), "tcp"])
def test_transfers_past_four_gibibytes(launch, path, repeats):
    sizes = repeats([0, 1, 2**32 + 1], [0, 1, 2**31 + 1, 2**32 + 1])

    def rank(group):
        memory = np.empty(sizes[-1], np.uint8)
        # A prime length, so that a piece which lands in the wrong place changes the checksum.
        block = pattern(1_000_003, group.rank)
        for at in range(0, memory.size, block.size):
            memory[at : at + block.size] = block[: memory.size - at]
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(memory, "r")])
        before, checksums = resident_mib(), []
        for size in sizes:
            part = memory[:size]
            for operation in OPERATIONS:
                if group.rank == 1:
                    part[:] = 0
                group.barrier()
                if operation == "send":
                    channel.recv(part) if group.rank else channel.send(part)
                elif operation == "broadcast":
                    group.broadcast(part, 0)
                elif operation == "all_to_all" and group.rank == 0:
                    group.all_to_all(part[:0], part, [0, 0], [0, size])
                elif operation == "all_to_all":
                    group.all_to_all(part, part[:0], [size, 0], [0, 0])
                elif operation == "get":
                    channel.get(part, channel.remote("r")) if group.rank else None
                elif group.rank == 0:
                    channel.put(part, channel.remote("r"), notify=0)
                else:
                    channel.wait(0)
                # The sender's bytes are the same each time.
                if group.rank == 1 or operation == OPERATIONS[0]:
                    checksum = zlib.crc32(part)
                checksums.append(checksum)
        assert resident_mib() - before < 64
        return checksums

    forbid = "1" * (path == "shm-ring")
    job = launch.start(rank, RANKLINK_TRANSPORT=path[:3], TEST_FORBID_PTRACE=forbid)
    sent, received = job.results(patience=500)
    assert sent == received
    assert len(set(sent)) == len(sizes)
