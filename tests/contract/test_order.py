"""A channel's operations take effect in the order of their calls."""

import numpy as np
import pytest

from tests.tools.inside import pattern

SIZE = 2 << 20


def region_of(group, kind):
    return (
        group.allocate(SIZE, "r") if kind == "allocated" else group.register(bytearray(SIZE), "r")
    )


@pytest.mark.parametrize("kind", ["registered", "allocated"])
def test_a_random_series_of_puts_and_gets_matches_a_model(launch, kind, shrink, repeats):
    count = repeats(240, 5000) // shrink

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t", memory=[region_of(group, kind)])
        if group.rank == 1:
            # While a peer polls, copies go as frames, and otherwise directly.
            while channel.recv(more := bytearray(1)) or more[0]:
                pass
            return []
        remote, random = channel.remote("r"), np.random.default_rng(3)
        source, model, gets, works = pattern(2 * SIZE), np.zeros(SIZE, np.uint8), [], []
        for number in range(count):
            size = int(random.choice([8, 5000, 300_000, SIZE - 64]))
            offset = int(random.integers(64))
            if random.integers(2):
                data = model[offset : offset + size] = source[number : number + size]
                works.append(channel.put(data, remote, offset, async_op=True))
            else:
                gets.append((number, np.empty(size, np.uint8), model[offset:][:size].copy()))
                works.append(channel.get(gets[-1][1], remote, offset, async_op=True))
            if number % 12 == 11 or number == count - 1:
                for work in works:
                    work.wait()
                wrong = [each for each, got, expected in gets if not np.array_equal(got, expected)]
                assert not wrong
                gets, works = [], []
                channel.send(bytes([number < count - 1]))
        return wrong

    assert launch(rank) == [[], []]


@pytest.mark.parametrize("signal", ["notify", "send"])
def test_a_get_has_read_its_bytes_before_the_peer_hears_what_follows(launch, signal, shrink):
    size, rounds = (16 << 20) // shrink, 4

    def rank(group):
        mine = np.zeros(size, np.uint8)
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(mine, "r")])
        remote, seen = channel.remote("r"), []
        for number in range(rounds):
            if group.rank == 0:
                getting = channel.get(mine, remote, async_op=True)
                channel.notify(0) if signal == "notify" else channel.send(b"")
                getting.wait()
                seen.append((mine.min(), mine.max()))
            else:
                channel.wait(0) if signal == "notify" else channel.recv(bytearray())
                mine[-1] = number + 1
                mine[:] = number + 1
            group.barrier()
        return seen

    assert launch(rank)[0] == [(number, number) for number in range(rounds)]
