"""What someone on the path between two hosts can see, and what altering it achieves."""

import numpy as np
import pytest

import ranklink
from tests.tools.inside import exchange, pattern, raises
from tests.tools.mixed_traffic import allocate_regions, one_round
from tests.tools.patience import SLOWNESS
from tests.tools.reference import check
from tests.tools.relay import FAULTS, give_orders, relaying

MARK, JOB = b"these are the weights ", "a-job-with-a-telling-name"


@pytest.mark.parametrize(
    ("flag", "variable", "seen"),
    [
        ("--no-encrypt", 0, {"payload", "name"}),
        ("--no-encrypt", 1, {"name"}),
        ("--encrypt", 0, set()),
    ],
    ids=["clear", "by the ranks", "by the daemons"],
)
def test_what_a_capture_holds(start_hosts, launch, flag, variable, seen):
    def rank(group):
        peer, inbox = 1 - group.rank, bytearray(len(MARK) * 50_000)
        channel = group.create_channel(peer, "t", memory=[group.register(inbox, "inbox")])
        for count in (1, 50_000):
            data = bytearray(MARK * count)
            channel.put(data, channel.remote("inbox"))
            channel.get(bytearray(len(data)), channel.remote("inbox"))
            group.broadcast(data, 0)
        group.barrier()
        assert inbox == MARK * 50_000
        return channel._end._key

    hosts = start_hosts(2, flag)
    with hosts[0].host.capture() as packets:
        key, _ = launch(rank, on=hosts, job=JOB, RANKLINK_ENCRYPT=variable)
        hosts[0].report("status", "--peer", hosts[1].address)
    assert len(packets) > 5 * len(MARK) * 50_000
    signs = {"payload": MARK, "name": JOB.encode(), "key": key}
    assert {what for what, sign in signs.items() if sign and sign in packets} == seen


@pytest.fixture
def orders(scratch):
    return scratch / "orders"


@pytest.fixture
def hosts(start_hosts):
    return start_hosts(2, "--encrypt", f"--node-timeout={2 * SLOWNESS}")


@pytest.mark.parametrize("fault", FAULTS)
def test_altered_bytes_are_never_delivered(hosts, launch, orders, fault, repeats):
    rounds = repeats(5, 200)

    def rank(group):
        region, local = allocate_regions(group)
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        for number in range(rounds):
            group.barrier()
            if group.rank == 0:
                give_orders(orders, "data", fault, "once 0.1")
            one_round(channel, group.rank, number, region, local)
            exchange(channel, number, 1 << 20)
            check(group, "all_reduce", 50_000)
        if group.rank == 0:
            give_orders(orders)
        group.barrier()

    with relaying(hosts[0].host, orders) as faults:
        launch(rank, on=hosts)
    assert len(faults) >= rounds // 2


@pytest.mark.parametrize("fault", ["drop all", "drop end"])
def test_a_channel_heals_when_its_last_bytes_vanish(hosts, launch, orders, flags, fault):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        flags.meet("ready", group.rank, range(2))
        if group.rank == 0:
            give_orders(orders, "data", fault, "once 1")
            channel.send(b"the last words")
        else:
            channel.recv(words := bytearray(14))
            assert words == b"the last words"
        flags.meet("done", group.rank, range(2))
        return channel._end.connection

    with relaying(hosts[0].host, orders) as faults:
        assert all(launch(rank, on=hosts))
    assert faults == [fault]


def test_a_handshake_that_loses_bytes_is_tried_again(hosts, launch, orders):
    def rank(group):
        exchange(channel := group.create_channel(1 - group.rank, "t"))
        return channel._end.connection

    with relaying(hosts[0].host, orders) as faults:
        give_orders(orders, "data", "drop end", "once 1")
        assert all(launch(rank, on=hosts))
    assert faults == ["drop end"]


def test_a_put_that_is_always_altered_fails_and_leaves_no_wrong_byte(hosts, launch, orders, flags):
    def rank(group):
        inbox, data = np.zeros(4 << 20, np.uint8), pattern(4 << 20)
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(inbox, "inbox")])
        remote = channel.remote("inbox")
        flags.meet("ready", group.rank, range(2))
        with raises(ranklink.PeerLost, cause="link_down") as caught:
            if group.rank == 0:
                channel.wait(0)
            else:
                give_orders(orders, "data", "flip", "1")
                channel.put(data, remote, notify=0)
        flags.meet("failed", group.rank, range(2))
        assert np.all((inbox == 0) | (inbox == data))
        return str(caught.error)

    with relaying(hosts[0].host, orders):
        said = launch(rank, on=hosts)
    assert any("altered on the way" in text for text in said), said


def test_an_altered_link_is_made_again(hosts, launch, orders):
    def rank(group):
        for number in range(6):
            group.barrier()
            if group.rank == 0 and number < len(FAULTS):
                give_orders(orders, "link", FAULTS[number], "once 1")
            exchange(group.create_channel(1 - group.rank, f"t{number}"))

    # Either daemon may dial the next link.
    with relaying(hosts[0].host, orders) as faults, relaying(hosts[1].host, orders) as others:
        launch(rank, on=hosts)
    assert {*faults, *others} == set(FAULTS)
    assert "altered on the way" in hosts[0].log() + hosts[1].log()
