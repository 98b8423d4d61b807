"""Cut cables and killed daemons, on hosts in network namespaces."""

import random
import signal
import time

import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import exchange, freeze, raises, thaw
from tests.tools.ranks import each
from tests.tools.traffic import Traffic

NODE_TIMEOUT = 2


def test_a_rank_whose_link_has_dropped(start_hosts, launch, flags):
    def rank(group):
        group.barrier()
        flags.set(f"joined-{group.rank}")
        flags.wait("cut")
        if group.rank != 2:
            with raises(ranklink.Timeout, "rank 2", cause="link_down", ranks=[2], node="host1"):
                group.barrier(timeout=3)
        flags.set(f"done-{group.rank}")
        flags.wait("mended")

    root, other = start_hosts(2, "--node-timeout=60")
    job = launch.start(rank, 4, on=[root, root, other, root])
    job.wait_for(flags, *each("joined", range(4)))
    other.host.unplug()
    flags.set("cut")
    job.wait_for(flags, *each("done", range(4)))
    other.host.plug_in()
    flags.set("mended")
    job.results()


def test_only_a_lasting_cut_loses_a_node(start_hosts, launch, flags):
    def rank(group):
        peers = sorted({0, 1, 2} - {group.rank})
        channels = group.create_channels(ranklink.ChannelSpec(peer, "t") for peer in peers)
        flags.set(f"ready-{group.rank}")
        flags.wait("disturbed")
        for channel in channels:
            exchange(channel)
        group.barrier()
        flags.set(f"unharmed-{group.rank}")
        with raises(ranklink.PeerLost, "cut off", cause="node_lost") as caught:
            channels[-1].recv(bytearray(1))
        if group.rank != 2:
            exchange(channels[0])
            exchange(group.create_channel(1 - group.rank, "afterwards"))
        flags.set(f"heard-{group.rank}")
        flags.wait("asked")
        return caught.error.ranks, caught.error.node, caught.error.pid

    hosts = start_hosts(3, f"--node-timeout={NODE_TIMEOUT}")
    job, last = launch.start(rank, 3, on=hosts), hosts[2]
    job.wait_for(flags, *each("ready", range(3)))

    freeze(last.process.pid)
    time.sleep(1.5 * NODE_TIMEOUT)
    thaw(last.process.pid)
    eventually(lambda: [link["state"] for link in last.status()["links"]] == ["up", "up"])
    last.host.unplug()
    time.sleep(NODE_TIMEOUT / 4)
    last.host.plug_in()
    time.sleep(NODE_TIMEOUT)
    flags.set("disturbed")
    job.wait_for(flags, *each("unharmed", range(3)))

    last.host.unplug()
    job.wait_for(flags, *each("heard", range(3)))
    culprits = hosts[1].report("why", job.name)["culprits"]
    assert [(culprit["rank"], culprit["cause"]) for culprit in culprits] == [(2, "node_lost")]
    flags.set("asked")
    assert job.results()[:2] == [([2], "host2", job.ranks[2].pid)] * 2


@pytest.mark.timeout(1200)
def test_random_daemon_kills_disturb_no_transfer(start_hosts, launch, flags, repeats):
    chance, hosts = random.Random(0), start_hosts(2)
    traffic = Traffic(launch, flags, hosts)
    kinds = [(host, how) for host in hosts for how in (signal.SIGKILL, signal.SIGTERM)]
    kills = kinds * (repeats(4, 100) // len(kinds))
    chance.shuffle(kills)
    for host, how in kills:
        time.sleep(chance.random() * 0.3)
        host.stop(how)
        time.sleep(chance.random() * 0.2)
        host.start()
        # Otherwise the next kill may come while the ranks are still reconnecting.
        if chance.random() < 0.5:
            traffic.wait_for_progress()
    traffic.wait_for_progress()
    assert traffic.finish() == {"shm", "tcp"}
