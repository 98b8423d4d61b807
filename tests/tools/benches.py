"""Runs `ranklink bench` inside a rank, as a launcher would."""

import io
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import ranklink
from ranklink.cli.main import main

QUICK = ("--seconds=0.001", "--size=70001")
# For each operation: the rank that is given a wrong byte, and the call that gives it.
CALLS = {
    "ping-pong": (1, ranklink.Channel, "recv"),
    "put": (1, ranklink.Channel, "wait"),
    "get": (0, ranklink.Channel, "get"),
    "put-batch": (1, ranklink.Channel, "wait"),
    "get-batch": (0, ranklink.Channel, "get_batch"),
    "all-reduce": (1, ranklink.Group, "all_reduce"),
}


def bench(*flags):
    """Returns its status, output and errors."""
    command = patch("sys.argv", ["ranklink", "bench", *map(str, flags)])
    out, errors = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with command, redirect_stdout(out), redirect_stderr(errors):
        status = main()
    return status, out.buffer.getvalue().decode(), errors.buffer.getvalue().decode()


def bench_with_a_wrong_byte(rank, operation, *flags):
    """Flips a bit in the last byte of the receive buffer, after each call that fills it."""
    victim, owner, name = CALLS[operation]
    register, call, buffers = ranklink.Group.register, getattr(owner, name), {}

    def remember(group, buffer, name):
        buffers[name] = buffer
        return register(group, buffer, name)

    def spoil(*arguments):
        call(*arguments)
        if rank == victim and "inbox" in buffers:
            buffers["inbox"][-1:] ^= 4

    with patch.object(ranklink.Group, "register", remember), patch.object(owner, name, spoil):
        return bench(*QUICK, "--operation", operation, *flags)


def check_wrong_bytes(outcomes, memory):
    """`outcomes` has, for each rank, those of `bench_with_a_wrong_byte` for each operation."""
    for number, (operation, (victim, *_)) in enumerate(CALLS.items()):
        assert [each[number][:2] for each in outcomes] == [(1, "")] * 2
        said = outcomes[victim][number][2]
        assert f"{operation} of 70001 bytes over shm delivered wrong data" in said
        assert f"to rank {victim} ({memory(victim)}): 1 wrong, and byte 70000 is " in said
