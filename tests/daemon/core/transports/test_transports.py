"""The core pairs channels of a transport that it knows only through the registry."""

import pytest

from ranklink import errors
from ranklinkd.core.records.values import ChannelSpec
from ranklinkd.core.transports.driver import Proposal
from ranklinkd.core.transports.registry import DRIVERS
from tests.tools.simulation import Cluster, Rank
from tests.toy.daemon import Toy


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(DRIVERS, "toy", Toy())


def create(nodes, transports, requested):
    """Rank 0 alone names the transport. The simulated ranks check the data that they get."""
    cluster = Cluster(2)
    processes = [
        cluster.hosts[node].attach(transports=own)
        for node, own in zip(nodes, transports, strict=True)
    ]
    joins = [cluster.join(process, rank, 2) for rank, process in enumerate(processes)]
    cluster.run()
    ranks = [Rank(process, rank, joins[rank].result()) for rank, process in enumerate(processes)]
    calls = [
        ranks[0].create(ChannelSpec(1, "t", transport=requested), timeout=1),
        ranks[1].create(ChannelSpec(0, "t"), timeout=1),
    ]
    cluster.run(3)
    assert not cluster.pipes
    assert not any(process.queues for process in processes)
    return calls


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1)])
def test_a_registered_transport_gets_its_paths_and_one_connection(nodes):
    for call in create(nodes, [("toy",)] * 2, "toy"):
        channel = call.result()[0].channel
        assert (channel.transport, channel.note) == ("toy", "")
        assert [path.weight for path in channel.paths] == [1, 0]


def test_a_driver_that_declines_leaves_the_pair_to_the_next():
    for call in create((0, 1), [("toy",)] * 2, None):
        channel = call.result()[0].channel
        assert (channel.transport, channel.note) == ("tcp", "")


def test_both_ranks_hear_which_one_lacks_the_driver():
    for call in create((0, 1), [("toy",), ()], "toy"):
        with pytest.raises(errors.Unavailable, match="cannot use toy: rank 1's client does not"):
            call.result()


def test_a_transport_that_only_the_other_daemon_knows_fails_the_channel_at_both_ends():
    # It is requested as "toy", and proposed under a name that the registry lacks.
    DRIVERS["toy"].name = "later"
    DRIVERS["toy"].propose = lambda pair: Proposal(True, pair.route.paths)
    for call in create((0, 1), [("later",)] * 2, "toy"):
        with pytest.raises(errors.Unavailable, match="no transport 'later'; upgrade it"):
            call.result()
