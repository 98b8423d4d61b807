"""What a job's roster costs must not be its ranks times its nodes."""

import zlib

import pytest

from ranklink.errors import InvalidArgument
from ranklinkd.core.membership import forming
from ranklinkd.core.records.effects import HangUp
from ranklinkd.core.records.events import LinkDown
from ranklinkd.core.records.messages import Formed
from ranklinkd.core.records.values import Endpoint, Engine, Interface, Member, Roster, Site, Subnet
from ranklinkd.core.routing.routes import Routes
from ranklinkd.core.routing.table_links import representatives
from ranklinkd.core.work import finish
from ranklinkd.peers import frames
from ranklinkd.wire import codec, rosters
from tests.tools.frames import pack, unpack
from tests.tools.simulation import Cluster


def roster(size, one_die=None):
    """Eight ranks a node, each with a link on two dies but for the rank `one_die`."""

    def member(rank):
        interfaces = tuple(
            Interface(Endpoint(f"fd00::{die}:{rank:x}", 1, die=die), 1, "all", str(die))
            for die in range(1 if rank == one_die else 2)
        )
        return Member(rank // 8, 1, "ticket", 1, interfaces)

    sites = (Site(f"n{n}", (Endpoint(f"fd01::{n:x}", 1),), (Subnet(),)) for n in range(size // 8))
    return Roster("generation", "job", "n0", tuple(sites), tuple(map(member, range(size))))


def test_a_few_ranks_stand_for_all_and_an_odd_one_is_among_them():
    odd = roster(512, one_die=509)
    assert representatives(odd.members) == [0, 8, 509]
    assert len(Routes(odd).between(1, 20, Engine.CPU).paths) == 1
    assert len(Routes(roster(512)).between(1, 20, Engine.CPU).paths) == 2


def test_a_roster_is_encoded_once_for_all_links_and_then_forgotten(monkeypatch):
    calls, encode = [], codec.encode
    monkeypatch.setattr(codec, "encode", lambda value: calls.append(1) or encode(value))
    formed = Formed(roster(512), "owner")
    for key in (b"a", b"b", b"c"):
        framer = frames.Framer(sending_key=key, receiving_key=key)
        assert unpack(framer, pack(framer, formed), is_large=True) == (formed,)
    assert len(calls) == 1
    identity = id(formed.roster)
    del formed
    assert identity not in rosters._packed


def test_a_roster_comes_back_from_either_form_and_a_damaged_one_is_refused():
    formed = Formed(roster(2048), "owner", 7, (1, 2))
    framer = frames.Framer(sending_key=b"key", receiving_key=b"key")
    plain, compressed = (pack(framer, formed, compress=each) for each in (False, True))
    assert len(compressed) < len(plain) / 5
    assert unpack(framer, plain) == unpack(framer, compressed) == (formed,)
    blocks = finish(rosters.compress(formed.roster))
    for damaged in (blocks[:-1], blocks[1:], [zlib.compress(b"\xff")]):
        with pytest.raises(ValueError, match="a roster is"):
            finish(rosters.inflate(damaged))


def test_only_a_node_of_the_first_release_needs_the_plain_roster_to_fit_a_link(monkeypatch):
    cluster = Cluster(2)
    plain, _ = finish(rosters.size(cluster.start_job([0] + [1] * 40)[0].joined.roster))
    monkeypatch.setattr(forming, "ROSTER_LINK_BYTES", plain - 100)
    assert Cluster(2).start_job([0] + [1] * 40)
    cluster = Cluster(2)
    cluster.hosts[1].relays = False
    with pytest.raises(InvalidArgument, match=r"upgrade the daemons .* node node1's"):
        cluster.start_job([0] + [1] * 40)


def test_joins_that_are_repeated_or_withdrawn_while_a_large_roster_is_made_change_nothing():
    cluster, size = Cluster(3, latency=0), 600
    processes = [cluster.hosts[min(rank, 2)].attach() for rank in range(size)]
    joins = [cluster.join(processes[rank], rank, size) for rank in range(1, size)]
    cluster.run()
    last, root = cluster.join(processes[0], 0, size), cluster.hosts[0]
    assert not root.node.jobs.running
    joins.pop(0).cancel()
    for number in list(root.connections):
        root._carry_out(HangUp(number))
        root.submit(LinkDown(number))
    cluster.run()
    assert len({id(join.result().roster) for join in (last, *joins)}) == 1
    assert processes[0].gone[1].cause == "left"
    assert not root.node.ranks_gathered


@pytest.mark.parametrize("limit", ["ROSTER_BYTES", "ROSTER_LINK_BYTES"])
def test_a_roster_too_large_for_the_link_fails_each_join_and_says_what_to_do(monkeypatch, limit):
    monkeypatch.setattr(forming, limit, 50)
    cluster = Cluster(2)
    joins = [cluster.join(host.attach(), rank, 2) for rank, host in enumerate(cluster.hosts)]
    cluster.run()
    for join in joins:
        with pytest.raises(InvalidArgument, match=r"takes \d+ bytes for 2 ranks; .* at most 50"):
            join.result()
    assert not any(host.node.jobs.running for host in cluster.hosts)
    assert len(cluster.start_job([0, 0])) == 2, "a job on one node sends no roster"
