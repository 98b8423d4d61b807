"""Each limit refuses at once and by name, and a reload changes it."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import ranklink
from ranklink.cli.keygen import write_key
from ranklink.v1 import job_pb2, node_pb2, node_pb2_grpc
from tests.tools.daemons import eventually, free_port
from tests.tools.inside import exchange, raises
from tests.tools.raw_rank import RawRank


@pytest.fixture
def configured(make_daemon, scratch):
    """A daemon, and a function that rewrites its config file and reloads it."""
    config = scratch / "ranklinkd.toml"

    def start(text, *flags, **options):
        config.write_text(text)
        daemon = make_daemon(f"--config={config}", *flags, **options).start()
        return daemon, lambda text: (config.write_text(text), daemon.reload())[1]

    return start


def specs(group, count, tag, **options):
    return [
        ranklink.ChannelSpec(1 - group.rank, tag, reuse_index=n, **options) for n in range(count)
    ]


def test_a_rank_s_limits_are_named_and_refusals_cost_it_nothing(configured, launch):
    ports = [free_port() for _ in range(2)]

    def rank(group):
        with raises(ranklink.InvalidArgument, "size is 9", "max_batch"):
            group.create_channels(specs(group, 9, "t"))
        channels = group.create_channels(specs(group, 3, "t"))
        with raises(ranklink.Unavailable, "6 channels", "max_channels_per_rank allows 5"):
            group.create_channels(specs(group, 3, "u"))
        assert all(channel.reused for channel in group.create_channels(specs(group, 3, "t")))

        regions = [group.register(np.zeros(1), f"r{n}") for n in range(3)]
        channels[0].update_mem(add=regions)
        with raises(ranklink.Unavailable, "6 regions", "max_regions_per_rank allows 4"):
            channels[1].update_mem(add=regions)
        with raises(ranklink.Unavailable, "max_regions_per_rank"):
            group.create_channel(1 - group.rank, "v", memory=regions)
        channels[0].update_mem(remove=regions)
        channels[1].update_mem(add=regions)

        many = [group.register(np.zeros(1), f"{n:0200}") for n in range(100)]
        with raises(ranklink.InvalidArgument, "max_message_bytes"):
            channels[2].update_mem(add=many)
        named = [f"127.0.0.1:{port}" for port in ports]
        with raises(ranklink.Unavailable, "max_listeners_per_user allows 1"):
            group.create_channels(ranklink.ChannelSpec(1 - group.rank, "p", local=e) for e in named)
        with raises(ranklink.InvalidArgument, "world_size is 3", "max_ranks_per_job"):
            ranklink.init(job="large", rank=0, world_size=3)
        exchange(channels[2])

    limits = {
        "max_batch": 8,
        "max_channels_per_rank": 5,
        "max_regions_per_rank": 4,
        "max_message_bytes": 10_000,
        "max_listeners_per_user": 1,
        "max_ranks_per_job": 2,
    }
    daemon, _ = configured("\n".join(f"{name} = {value}" for name, value in limits.items()))
    launch(rank, on=[daemon])


def test_a_user_s_quotas_cover_all_its_ranks_and_a_reload_raises_them(configured, launch, flags):
    def rank(group):
        regions = [group.register(np.zeros(1), f"r{n}") for n in range(2)]
        channel = group.create_channel(1 - group.rank, "t", memory=regions[:1])
        flags.meet("made", group.rank, range(2))
        with raises(ranklink.Unavailable, "max_channels_per_user allows 2"):
            group.create_channel(1 - group.rank, "u")
        with raises(ranklink.Unavailable, "max_regions_per_user allows 2"):
            channel.update_mem(add=regions)
        flags.set(f"refused-{group.rank}")
        flags.wait("raised")
        exchange(group.create_channel(1 - group.rank, "u", memory=regions))

    daemon, reload = configured("max_channels_per_user = 2\nmax_regions_per_user = 2")
    job = launch.start(rank, on=[daemon])
    job.wait_for(flags, "refused-0", "refused-1")
    assert reload("")
    flags.set("raised")
    job.results()


def test_callers_with_no_token_share_one_quota_of_calls(configured):
    daemon, _ = configured("max_pending_per_user = 2")
    status = node_pb2.GetStatusRequest()
    with RawRank(daemon.run_dir) as bare, RawRank(daemon.run_dir) as known:
        known.attach()
        node = node_pb2_grpc.NodeServiceStub(bare.api)
        bare.join("alone", 0, 1, secret="s")
        watches = [node.WatchEvents(node_pb2.WatchEventsRequest()) for _ in range(2)]
        list(map(next, watches))
        with raises(grpc.RpcError, "max_pending_per_user allows 2"):
            node.GetStatus(status)
        assert bare.jobs.Renew(job_pb2.RenewRequest(lease=bare.lease)).lease_ttl
        assert node.GetStatus(status, metadata=known.metadata).totals.ranks == 1
        for watch in watches:
            watch.cancel()

        def has_room():
            error = node.GetStatus.future(status).exception()
            assert error is None or "max_pending_per_user" in error.details()
            return error is None

        eventually(has_room)


def joins(root, member):
    """The error of a join across two nodes, or None."""
    job = secrets.token_hex(4)

    def join(rank, daemon):
        with RawRank(daemon.run_dir) as raw:
            raw.join(job, rank, 2, secret="s", root=root.address, timeout=1)
            raw.jobs.Leave(job_pb2.LeaveRequest(lease=raw.lease))

    with ThreadPoolExecutor() as pool:
        outcomes = [pool.submit(join, *each) for each in enumerate((root, member))]
    at_root, at_member = (outcome.exception() for outcome in outcomes)
    assert "rank 1 of job" in at_root.details() if at_member else at_root is None
    return at_member


def test_a_bad_file_leaves_the_old_settings_in_force(configured, scratch):
    key = scratch / "key"
    write_key(key)
    daemon, reload = configured("max_ranks_per_job = 1", f"--key-file={key}")

    def is_limited():
        with RawRank(daemon.run_dir) as raw, raises(grpc.RpcError) as caught:
            raw.join("j", 0, 2, secret="s", timeout=0)
        return "max_ranks_per_job" in caught.error.details()

    assert not reload("max_ranks_per_job = 5\nmax_bacth = 3")
    assert "did you mean max_batch" in daemon.log()
    key.chmod(0o644)
    assert not reload("max_ranks_per_job = 5")
    assert is_limited()
    key.chmod(0o600)
    assert reload("max_ranks_per_job = 5\nport_range = '20000-20001'")
    assert not is_limited()
    assert "change only at a restart" in daemon.log()


def test_a_second_key_is_accepted_and_a_removed_one_cuts_its_links(make_daemon, scratch):
    for name in ("old", "new", "root"):
        write_key(scratch / name)
    old, new = ((scratch / name).read_text() for name in ("old", "new"))
    (scratch / "root").write_text(new + old)
    port = free_port()
    root, member = (
        make_daemon(f"--key-file={scratch / name}", listen=[f"127.0.0.{n}:{port}"]).start()
        for n, name in ((2, "root"), (3, "old"))
    )
    assert joins(root, member) is None
    (scratch / "root").write_text(new)
    assert root.reload()
    eventually(lambda: "link down" in member.log())
    assert "different cluster keys" in joins(root, member).details()
    (scratch / "old").write_text(new)
    assert member.reload()
    assert joins(root, member) is None
