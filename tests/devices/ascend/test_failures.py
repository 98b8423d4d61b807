"""Lost NICs, dead peers, and CANN's errors."""

import json
import os
import signal

import pytest
import torch

import ranklink
from tests.devices.ascend.cann import count, cut, device_of, fail, nic_bytes, nic_of
from tests.devices.ascend.test_transfers import MIB, filled, holds, swap
from tests.tools.daemons import cli, eventually, watching
from tests.tools.inside import freeze, peer_pid, raises, thaw
from tests.tools.patience import SLOWNESS
from tests.tools.rail_tables import note_of
from tests.tools.ranks import KILLED


@pytest.mark.parametrize("waits", [False, True], ids=["fails", "waits"])
def test_a_lost_nic_gives_way_to_the_backup_and_that_to_staging(launch, nodes, flags, waits):
    def rank(group):
        layers = [filled(seed, MIB, device_of(group.rank)) for seed in range(9)]
        target = torch.zeros_like(layers[0])
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(target, "r")])
        seen = []
        for stage, lost in enumerate((None, nic_of(1), nic_of(0, backup=True))):
            if lost:
                cut(lost, waits=waits)
            before = nic_bytes()
            for layer in layers[3 * stage : 3 * stage + 3]:
                channel.put(layer, channel.remote("r"), async_op=True)
            channel.notify(0)
            channel.wait(0)
            assert holds(target, 3 * stage + 2)
            swap(channel, group.rank, stage)
            eventually(lambda stage=stage: note_of(channel).count("moved from") == stage)
            seen.append((nic_bytes() - before, channel.device_path))
            group.barrier()
        flags.set(group.rank)
        flags.wait("seen")
        return seen, note_of(channel)

    limit = 0.5 * SLOWNESS if waits else 30
    with watching(nodes[0], "--json") as reader:
        job = launch.start(rank, table={"backups": True}, RANKLINK_ASCEND_TIMEOUT=limit)
        job.wait_for(flags, 0, 1)
        events = map(json.loads, reader.stdout)
        lost = (e["message"] for e in events if (e["job"], e["kind"]) == (job.name, "path_lost"))
        assert f"to the NICs {nic_of(0, backup=True)} and" in next(lost)
        assert "to the staged path" in next(lost)
    assert "tcp(was ascend)" in cli("channels", "--run-dir", nodes[0].run_dir).stdout
    flags.set("seen")
    for seen, note in job.results():
        assert seen == [(4 * MIB, "direct"), (4 * MIB, "direct"), (0, "staged")]
        assert ("that a transfer is waiting" if waits else "PutAsync has failed") in note


CALLS = [
    *("aclrtSetDevice", "aclrtMallocHost", "HixlCSServerCreate", "HixlCSServerListen"),
    *("HixlCSClientCreate", "HixlCSClientConnect", "HixlCSClientGetRemoteMem"),
    *("HixlCSClientBatchGetAsync", "HixlCSClientQueryCompleteStatus"),
]


def test_an_error_of_any_call_is_named_at_both_ends_and_loses_no_byte(launch):
    def rank(group):
        for call in CALLS:
            with group.create_channel(1 - group.rank, call) as channel:
                fail(call, 103901 * group.rank)
                swap(channel, group.rank, 0)
                eventually(lambda: channel.device_path == "staged")
                assert f"{call} failed with 103901 (a time-out)" in note_of(channel)
                fail(call, 0)
                group.barrier()
        eventually(lambda: not count("objects"))

    launch(rank)


def test_a_channel_without_its_control_connections_is_staged(launch):
    def rank(group):
        real = ranklink._native.open_ascend
        ranklink._native.open_ascend = lambda settings, fds, claims: real(settings, fds[:2], claims)
        channel = group.create_channel(1 - group.rank, "t")
        eventually(lambda: channel.device_path == "staged")
        assert "lacks a control connection" in note_of(channel)
        group.barrier()
        swap(channel, group.rank, 0)

    launch(rank)


@pytest.mark.parametrize("shows_as", ["failed", "waiting"])
@pytest.mark.parametrize("victim", [0, 1], ids=["initiator", "target"])
def test_a_death_in_mid_transfer_is_blamed_on_the_peer_and_not_the_nic(launch, victim, shows_as):
    def rank(group):
        data = filled(0, 8 * MIB, device_of(group.rank))
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(data, "r")])
        with raises(ranklink.PeerLost, cause="died", ranks=[victim]):
            if group.rank == 0:
                remote = channel.remote("r")
                channel.put(data, remote, notify=0)
                while True:
                    putting = channel.put(data, remote, async_op=True)
                    if victim == 0:
                        eventually(lambda: nic_bytes() > 8 * MIB)
                        os.kill(os.getpid(), signal.SIGKILL)
                    putting.wait()
            channel.wait(0)
            if victim == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            channel.wait(1)
        eventually(lambda: not count("objects"))
        return note_of(channel)

    results = launch(rank, STAND_IN_DEAD_PEER=shows_as)
    assert (results[victim], results[1 - victim]) == (KILLED, "")


def test_a_send_that_was_given_up_is_not_read_from_its_buffer(launch, flags):
    """The block stays registered, so the NIC would read whatever the buffer holds by then."""

    def rank(group):
        pair, device = group.new_group([0, 1]), device_of(group.rank)
        pid, data = peer_pid(group), filled(0, MIB, device)
        pair.send(data, 1) if group.rank == 0 else pair.recv(data, 0)
        if group.rank == 1:
            receiving = pair.irecv(data.zero_(), 0)
            group.barrier()
            try:
                receiving.wait()
            except ranklink.Timeout:
                return True
            finally:
                flags.set("ended")
            return holds(data, 0)
        group.barrier()
        freeze(pid)
        with raises(ranklink.Timeout):
            pair.send(data, 1, timeout=0.1)
        assert data.fill_(0xCA).cpu().all()
        thaw(pid)
        return flags.wait("ended")

    assert launch(rank)[1]


def test_a_channel_is_destroyed_under_a_frozen_writer(launch):
    def rank(group):
        pid, data = peer_pid(group), filled(0, MIB, device_of(group.rank))
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(data, "r")])
        if group.rank == 0:
            remote = channel.remote("r")
            with raises(ranklink.StaleHandle):
                while True:
                    channel.put(data, remote, notify=0)
            return group.barrier()
        channel.wait(0)
        freeze(pid)
        channel.destroy()
        assert count("registrations") == 0
        data.zero_().cpu()
        thaw(pid)
        group.barrier()
        return bool(data.cpu().any())

    assert launch(rank) == [None, False]
