"""Planning Ascend channels, in a simulated cluster. Nothing is dialled."""

import pytest

from ranklink import errors
from ranklinkd.core.records.values import ChannelSpec, Endpoint, Interface, Placement
from tests.tools.simulation import Cluster, Rank

WITH_CANN = ("rdma", "ascend")


def nic(address, *, port=0, die=0, width=1, plane="", backups=(), protocol="tcp"):
    return Interface(
        Endpoint(address, port, protocol, "device", die, width), 1, "all", plane, backups
    )


def join(cluster, nics, transports=(WITH_CANN, WITH_CANN), job="job"):
    processes = [cluster.hosts[n].attach(transports=own) for n, own in enumerate(transports)]
    joins = [
        cluster.join(process, rank, 2, job=job, placement=Placement(tuple(nics[rank])))
        for rank, process in enumerate(processes)
    ]
    cluster.run()
    return [Rank(process, rank, joins[rank].result()) for rank, process in enumerate(processes)]


def create(cluster, ranks, **options):
    calls = [each.create(ChannelSpec(1 - each.rank, "t", **options), timeout=1) for each in ranks]
    cluster.run(3)
    return [call.result()[0].channel for call in calls]


def plain(port=0):
    return [[nic(f"198.51.100.{rank + 1}", port=port)] for rank in range(2)]


def test_the_widest_link_leads_and_the_other_links_and_the_backups_follow():
    cluster = Cluster(2)
    nics = [
        [
            nic(f"198.51.100.{10 * rank + 1}", plane="a", backups=("198.51.100.9",) * rank),
            nic(f"198.51.100.{10 * rank + 2}", plane="b", die=1, width=2, port=16666),
        ]
        for rank in range(2)
    ]
    server, client = create(cluster, join(cluster, nics))
    assert (server.transport, server.role, server.note, client.note) == ("ascend", "server", "", "")
    *pairs, _, _, _ = client.paths
    assert [(p.local.address, p.local.die, p.weight) for p in pairs] == [
        ("198.51.100.12", 1, 1),
        ("198.51.100.11", 0, 0),
        ("198.51.100.9", 0, 0),
    ]
    port = pairs[0].listener.port
    assert [p.listener[1:3] for p in pairs] == [(port, 16666), (port, port), (port, port)]
    assert [p.reversed()[:2] for p in server.paths] == [p[:2] for p in client.paths]
    assert not any(path.listener for path in client.paths[3:])


def test_two_jobs_on_one_nic_get_different_ports_until_one_ends():
    cluster = Cluster(2)
    jobs = [join(cluster, plain(16666), job=name) for name in "abc"]
    first, second = (create(cluster, ranks)[0] for ranks in jobs[:2])
    a, b = first.paths[0].listener, second.paths[0].listener
    assert (a.nic_port, b.nic_port, b.port) == (16666, a.port - 1, a.port - 1)
    jobs[0][0].destroy(first.id)
    cluster.run(1)
    assert create(cluster, jobs[2])[0].paths[0].listener == a


@pytest.mark.parametrize(
    ("nics", "problem"),
    [
        ([[], []], "rank 0 has no Ascend NIC in a rank table"),
        ([[nic(f"{n}" * 32, protocol="ub")] for n in range(2)], "rank 1 has no Ascend NIC"),
    ],
)
def test_ranks_without_such_nics_get_another_transport_unless_they_ask(nics, problem):
    cluster = Cluster(2)
    ranks = join(cluster, nics)
    assert [(c.transport, "Ascend" in c.note) for c in create(cluster, ranks)] == [
        ("tcp", False)
    ] * 2
    with pytest.raises(errors.Unavailable, match=problem):
        create(cluster, ranks, transport="ascend", reuse_index=1)


@pytest.mark.parametrize("first", [WITH_CANN, ("rdma",)])
def test_a_rank_of_an_earlier_release_gets_tcp_with_a_note_only_beside_one_with_cann(first):
    cluster = Cluster(2)
    for channel in create(cluster, join(cluster, plain(), (first, ("rdma",)))):
        assert channel.transport == "tcp"
        assert ("rank 1's client does not drive Ascend" in channel.note) == (first == WITH_CANN)


def test_a_restarted_daemon_learns_the_ports_from_its_ranks():
    cluster = Cluster(2)
    ranks = join(cluster, plain(16666))
    before = create(cluster, ranks)[0].paths[0].listener
    cluster.hosts[0].kill()
    cluster.hosts[0].start()
    ranks[0].restore()
    cluster.run(3)
    after = create(cluster, join(cluster, plain(16666), job="later"))[0].paths[0].listener
    assert (after.port, after.nic_port) == (before.port - 1, before.port - 1)


def test_when_the_ports_run_out_channels_take_tcp_and_say_why():
    cluster = Cluster(2)
    ranks = join(cluster, plain())
    channels = [create(cluster, ranks, reuse_index=index)[0] for index in range(100)]
    assert [channel.transport for channel in channels] == ["ascend"] * 99 + ["tcp"]
    assert "every port in its daemon's port_range is taken" in channels[-1].note
