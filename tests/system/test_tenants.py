"""Users with real, different uids on one daemon."""

import json
import os
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import ranklink
from ranklink.v1 import channel_pb2, job_pb2, node_pb2, node_pb2_grpc
from tests.tools.daemons import cli, eventually
from tests.tools.inside import exchange, raises
from tests.tools.ranks import each
from tests.tools.raw_rank import RawRank

ALICE, BOB, SERVICE = 61001, 61002, 61003


def as_user(uid):
    """The one capability lets it read an interpreter that lies in root's home."""
    return [
        *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"),
        *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    ]


@pytest.fixture
def start(make_daemon, scratch):
    scratch.chmod(0o777)

    def start(*flags, files=4096):
        prefix = ["prlimit", f"--nofile={files}", *as_user(SERVICE)]
        daemon = make_daemon(*flags, prefix=prefix).start()
        daemon.prefix = []
        return daemon

    return start


def steady(flags):
    """A job that holds a channel and a region until told, then proves that it can still work."""

    def rank(group):
        region = group.register(np.zeros(8), "private")
        channel = group.create_channel(1 - group.rank, "hidden-tag", memory=[region])
        flags.set(f"up-{group.rank}")
        flags.wait("go")
        exchange(channel)
        exchange(group.create_channel(1 - group.rank, "later"))
        return not region.array().any()

    return rank


def test_a_user_cannot_see_or_touch_another_s_job(start, launch, flags):
    daemon = start()
    run_dir = daemon.run_dir
    job = launch.start(steady(flags), on=[daemon], job="training", prefix=as_user(ALICE))
    job.wait_for(flags, *each("up", range(2)))
    (generation,) = {channel["generation"] for channel in daemon.channels()}
    ids = [channel["id"] for channel in daemon.channels()]

    def bob():
        for command in ("status", "channels"):
            shown = cli(command, "--json").stdout
            assert json.loads(shown)
            assert not any(word in shown for word in ("training", "hidden-tag", generation))
        assert "there is none" in cli("why", "training").stderr
        with raises(ranklink.Timeout, cause="never_joined"):
            ranklink.init(job="training", rank=1, world_size=2, timeout=0.2)
        with RawRank(run_dir) as raw:
            raw.attach()
            raw.join("training", 0, 1)
            destroy = channel_pb2.DestroyChannelsRequest(lease=raw.lease, channel_ids=ids)
            raw.channels.DestroyChannels(destroy, metadata=raw.metadata)
            listing = channel_pb2.ListChannelsRequest(job="training")
            assert not raw.channels.ListChannels(listing, metadata=raw.metadata).channels
            update = channel_pb2.UpdateMemoryRequest(
                lease=raw.lease, updates=[{"channel_id": ids[0], "remove": ["private"]}]
            )
            with raises(grpc.RpcError, "has no channel"):
                raw.channels.UpdateMemory(update, metadata=raw.metadata)
            raw.jobs.Leave(job_pb2.LeaveRequest(lease=generation))

    launch(bob, on=[daemon], ranks=[0], prefix=as_user(BOB))
    listed = daemon.channels()
    assert [channel["id"] for channel in listed] == ids
    with RawRank(run_dir) as root:
        root.attach()
        answer = root.channels.ListChannels(
            channel_pb2.ListChannelsRequest(), metadata=root.metadata
        )
    regions = [r for c in answer.channels for r in (*c.local_regions, *c.remote_regions)]
    assert [(r.name, r.token, r.opaque) for r in regions] == [("private", 0, b"")] * 4
    flags.set("go")
    assert job.results() == [True, True]


def test_a_user_cannot_take_another_s_job_name_or_watch_it(start, launch, flags):
    def bob():
        with RawRank(os.environ["RANKLINK_RUN_DIR"]) as raw:
            raw.attach()
            events = node_pb2_grpc.NodeServiceStub(raw.api).WatchEvents(
                node_pb2.WatchEventsRequest(), metadata=raw.metadata
            )
            next(events)
            flags.set("watching")
            with ranklink.init(job="training", rank=0, world_size=2) as group:
                group.barrier()
            return next(events).events[0].kind

    def alice(group):
        exchange(group.create_channel(1 - group.rank, "t"))
        return os.getuid()

    daemon = start()
    squatter = launch.start(bob, on=[daemon], ranks=[0], prefix=as_user(BOB))
    squatter.wait_for(flags, "watching")
    eventually(lambda: daemon.held() == {0: ("joining", 0)})
    assert launch(alice, on=[daemon], job="training", prefix=as_user(ALICE)) == [ALICE] * 2
    assert daemon.held() == {0: ("joining", 0)}
    launch(lambda g: g.barrier(), on=[daemon], job="training", ranks=[1], prefix=as_user(BOB))
    assert squatter.results() == ["joined"]


def test_a_user_at_every_quota_blocks_nobody_else(start, launch, flags):
    def bob():
        run_dir = Path(os.environ["RANKLINK_RUN_DIR"])
        groups = [ranklink.init(job=f"j{n}", rank=0, world_size=1) for n in range(3)]
        with raises(ranklink.Unavailable, "max_ranks_per_user allows 3"):
            ranklink.init(job="more", rank=0, world_size=1)
        raws = [RawRank(run_dir) for _ in range(40)]
        refusals = [raw.attach().refused.message for raw in raws]
        assert not refusals[0]
        assert "max_descriptors_per_user allows 128" in refusals[-1]
        with raises(ranklink.Unavailable, "max_descriptors_per_user"):
            ranklink.init(job="more", rank=0, world_size=1)
        flags.set("full")
        flags.wait("done")
        for group in groups:
            group.close()

    daemon = start("--max-ranks-per-user=3", files=256)
    hog = launch.start(bob, on=[daemon], ranks=[0], prefix=as_user(BOB))
    hog.wait_for(flags, "full")
    flags.set("go")
    assert launch(steady(flags), on=[daemon], prefix=as_user(ALICE)) == [True, True]
    flags.set("done")
    hog.results()


def test_a_user_who_hoards_grpc_connections_loses_them(start, launch, flags):
    def bob():
        own = [("grpc.use_local_subchannel_pool", 1)]
        target = f"unix:{os.environ['RANKLINK_RUN_DIR']}/api.sock"
        channels = [grpc.insecure_channel(target, own) for _ in range(150)]
        for channel in channels:
            call = node_pb2_grpc.NodeServiceStub(channel).GetStatus.future(
                node_pb2.GetStatusRequest(), wait_for_ready=True
            )
            # The daemon may hang up on one while its call is in flight.
            assert call.code().name in ("OK", "UNAVAILABLE"), call.details()
        flags.set("full")
        flags.wait("done")

    daemon = start(files=256)
    hog = launch.start(bob, on=[daemon], ranks=[0], prefix=as_user(BOB))
    hog.wait_for(flags, "full")
    eventually(lambda: len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir())) < 80)
    assert "max_descriptors_per_user" in daemon.log()
    flags.set("go")
    assert launch(steady(flags), on=[daemon], prefix=as_user(ALICE)) == [True, True]
    flags.set("done")
    hog.results(quiet=False)


def test_a_rank_that_stops_reading_is_cut_off_and_harms_nobody(start, launch, flags):
    def deaf():
        rank = int(os.environ["RANK"])
        with RawRank(os.environ["RANKLINK_RUN_DIR"]) as raw:
            raw.attach()
            raw.join("deaf", rank, 2)
            specs = [{"peer": 1 - rank, "tag": "t", "reuse_index": n} for n in range(2000)]
            request = channel_pb2.CreateChannelsRequest(lease=raw.lease, channels=specs)
            with raises(grpc.RpcError, "stopped reading", "max_descriptors_per_user"):
                raw.channels.CreateChannels(request)
            flags.set(f"cut-{rank}")
            while not flags.is_set("done"):
                time.sleep(0.05)

    daemon = start(files=1024)
    job = launch.start(steady(flags), on=[daemon], prefix=as_user(ALICE))
    job.wait_for(flags, *each("up", range(2)))
    stalled = launch.start(deaf, on=[daemon], prefix=as_user(BOB))
    stalled.wait_for(flags, *each("cut", range(2)))
    flags.set("go")
    assert job.results() == [True, True]
    flags.set("done")
    stalled.results()
