"""Paths that fail under checked traffic."""

import errno
import json
import signal
import time

import numpy as np
import psutil
import pytest

import ranklink
from tests.rdma import shim
from tests.tools.daemons import eventually, watching
from tests.tools.inside import exchange, pattern, raises
from tests.tools.mixed_traffic import MixedTraffic
from tests.tools.patience import JOB_PATIENCE
from tests.tools.rail_tables import note_of
from tests.tools.ranks import start_each
from tests.tools.soft_roce import cut_tcp, sent_by, sent_over_tcp

# About a second to give up. Much less would take a busy guest for a dead path.
QUICK = {"RANKLINK_RDMA_TIMEOUT": 16, "RANKLINK_RDMA_RETRY_COUNT": 3}
# Less than one round of MixedTraffic sends from each end.
ROUND_BYTES = 500_000


@pytest.fixture
def with_backup(rail_nodes, cables, scratch):
    """Cable 1, with cable 2 as its backup."""
    servers = [
        {
            "server_id": f"server{n}",
            "device": [
                {
                    "device_id": "0",
                    "rank_id": str(n),
                    "device_ip": cables[1].addresses[n],
                    "backup_device_ip": cables[2].addresses[n],
                }
            ],
        }
        for n in (0, 1)
    ]
    table = scratch / "table.json"
    table.write_text(json.dumps({"version": "1.0", "status": "completed", "server_list": servers}))
    return {"on": rail_nodes, "RANK_TABLE_FILE": table}


def bytes_of_a_round(traffic, counter):
    before = counter()
    traffic.wait_for_a_round()
    return counter() - before


def assert_listed(node, job, note, lost):
    def find():
        ends = (c for c in node.channels() if c["job"] == job.name and c["tag"] == "mixed")
        return next((end for end in ends if note in end["note"]), None)

    assert [path["is_lost"] for path in eventually(find)["paths"]] == lost


@pytest.mark.parametrize("fault", ["down", pytest.param("muted", marks=pytest.mark.soak)])
def test_a_channel_moves_to_the_backup_nic_and_then_to_tcp(
    launch, flags, cables, with_backup, fault
):
    traffic = MixedTraffic(launch, flags, **with_backup, **QUICK)
    assert bytes_of_a_round(traffic, lambda: cables[2].sent(0)) < 10_000
    with getattr(cables[1], fault)(1):
        traffic.wait_for_a_round()
        assert bytes_of_a_round(traffic, lambda: cables[2].sent(0)) > ROUND_BYTES
        for node, note in zip(with_backup["on"], ("rxe2 to rxe4", "rxe3 to rxe5"), strict=True):
            assert_listed(node, traffic.job, f"moved from {note}", [True, False, False])
        with getattr(cables[2], fault)(0):
            traffic.wait_for_a_round()
            assert bytes_of_a_round(traffic, lambda: sent_by("lo")) > 2 * ROUND_BYTES
            traffic.finish()


def test_status_and_events_show_a_move(launch, flags, cables, over, rail_nodes, scratch):
    traffic = MixedTraffic(launch, flags, **over((cables[1], 1)), **QUICK, job=scratch.name)
    with watching(rail_nodes[0], "--job", scratch.name) as reader, cables[1].muted(1):
        event = next(line for line in reader.stdout if "path_lost" in line)
        assert "moved from rxe2 to TCP: RDMA on rxe2 port 1 failed" in event
        (job,) = (each for each in rail_nodes[0].status()["jobs"] if each["name"] == scratch.name)
        assert any("moved from rxe2 to TCP" in note for note in job["ranks"][0]["notes"])
        traffic.finish()


@pytest.mark.soak
def test_a_move_while_the_daemon_is_down_is_listed_once_it_is_back(
    launch, flags, cables, with_backup
):
    traffic, node = MixedTraffic(launch, flags, **with_backup, **QUICK), with_backup["on"][0]
    node.stop(signal.SIGKILL)
    with cables[1].muted(1):
        try:
            traffic.wait_for_a_round()
        finally:
            node.start()
        assert_listed(node, traffic.job, "moved from rxe2 to rxe4", [True, False, False])
        traffic.finish()


def test_a_port_that_goes_down_is_left_even_if_no_completion_says_so(launch, flags, cables, over):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        flags.set(group.rank)
        flags.wait("muted")
        if group.rank == 0:
            channel.notify(0)
            channel.wait(0)
        else:
            channel.wait(0)
            flags.set("arrived")
            channel.notify(0)
        exchange(channel)
        return eventually(lambda: note_of(channel))

    # The NIC would wait for hours before it tried again.
    job = launch.start(rank, **over((cables[1], 1)), RANKLINK_RDMA_TIMEOUT=31)
    job.wait_for(flags, 0, 1)
    with cables[1].muted(1):
        flags.set("muted")
        job.wait_for(flags, "arrived")
        with cables[1].down(0):
            assert "port 1 failed: it is down" in " ".join(job.results())


@pytest.mark.parametrize(
    ("fault", "lost"), [("down", 1), pytest.param("muted", 1, marks=pytest.mark.soak), ("muted", 2)]
)
def test_a_channel_goes_on_over_the_other_rail(launch, flags, cables, over, fault, lost):
    options = over((cables[1], 2), (cables[2], 1))
    traffic = MixedTraffic(launch, flags, **options, **QUICK, RANKLINK_RDMA_QUEUE_PAIRS=2)
    with getattr(cables[lost], fault)(0):
        traffic.wait_for_a_round()
        assert bytes_of_a_round(traffic, lambda: cables[3 - lost].sent(0)) > 2 * ROUND_BYTES
        traffic.finish()


@pytest.mark.parametrize("to", ["backup", "tcp"])
def test_what_arrived_unacknowledged_is_sent_again_but_not_delivered_again(
    launch, flags, cables, with_backup, over, to
):
    def rank(group):
        region = group.allocate(8, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote = channel.remote("r")
        # The second exchange acknowledges the first, which must not be sent again.
        exchange(channel, nbytes=30_000)
        exchange(channel, nbytes=8)
        group.barrier()
        flags.set(group.rank)
        flags.wait("muted")
        result = send(channel, remote) if group.rank == 0 else receive(channel, region)
        group.barrier()
        return result

    def sent():
        moved = shim.count("sent_bytes", "rxe4") if to == "backup" else sent_over_tcp()
        return np.array([shim.count("sent_bytes", "rxe2"), moved])

    def send(channel, remote):
        before = sent()
        for number in range(200):
            channel.send(pattern(3000, number), async_op=True)
            if number == 10:
                channel.notify(0, async_op=True)
        channel.put(np.array([7]), remote, notify=1)
        flags.wait("received")
        return sent() - before

    def receive(channel, region):
        inbox = np.zeros(3000, np.uint8)
        for number in range(200):
            channel.recv(inbox)
            assert np.array_equal(inbox, pattern(3000, number))
            if number == 10:
                channel.wait(0)
                early = moved()
        channel.wait(1)
        for call in (lambda: channel.wait(0, timeout=0), lambda: channel.recv(inbox, timeout=0)):
            with raises(ranklink.Timeout):
                call()
        flags.set("received")
        return int(region.array(np.int64)[0]), early

    def moved():
        return cables[2].sent(0) if to == "backup" else sent_by("lo")

    options = with_backup if to == "backup" else over((cables[1], 1))
    # Only the sender gives up, so it has heard nothing by the time that it sends again.
    own = [QUICK | shim.environment(), {"RANKLINK_RDMA_TIMEOUT": 31}]
    job = start_each(launch, rank, own, **options)
    job.wait_for(flags, 0, 1)
    with cables[1].muted(1):
        before = moved()
        flags.set("muted")
        (old, new), (value, early) = job.results()
    assert value == 7
    assert early - before < 11 * 3000, "the first messages came by the old path"
    # One window of packets went on the old path. The new one carried that and the rest, once.
    assert 11 * 3000 < old <= 32 * 4096
    assert 200 * 3000 < new < 200 * 3100


def test_with_no_path_left_the_error_is_link_down(launch, flags, cables, over):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        with raises(ranklink.PeerLost, cause="link_down", ranks=[1 - group.rank]) as caught:
            while True:
                exchange(channel, nbytes=100_000)
                flags.set(group.rank)
        flags.meet("failed", group.rank, (0, 1))
        return str(caught.error)

    job = launch.start(rank, **over((cables[1], 1)), **QUICK)
    job.wait_for(flags, 0, 1)
    sockets = [c for each in job.ranks for c in psutil.Process(each.pid).net_connections("tcp")]
    with cut_tcp([(c.laddr.port, c.raddr.port) for c in sockets]), cables[1].muted(1):
        texts = job.results()
    assert "rxe2" in texts[0] or "rxe3" in texts[0]
    assert "retry counter exceeded" in " ".join(texts)


def lost_paths(channel):
    return [path.is_lost for path in channel._end.info.paths]


@pytest.mark.parametrize(
    "event",
    [None, *(pytest.param(n, marks=pytest.mark.soak) for n in (shim.DEVICE_FATAL, shim.PORT_ERR))],
)
def test_an_idle_channel_leaves_a_dead_nic_without_spinning_and_returns(launch, flags, event):
    def rank(group):
        channel, device = group.create_channel(1 - group.rank, "t"), f"rxe{group.rank}"
        assert channel.transport == "rdma"
        exchange(channel)
        flags.meet("idle", group.rank, (0, 1))
        if group.rank == 0:
            shim.kill(device, event)
        eventually(lambda: f"moved from {device} to TCP" in note_of(channel))
        region = group.allocate(100_000, "r")
        channel.update_mem(add=[region])
        remote = channel.remote("r")
        exchange(channel, 1, 100_000)
        start = time.process_time()
        time.sleep(1)
        assert time.process_time() - start < 0.3
        flags.meet("rested", group.rank, (0, 1))
        if group.rank == 0:
            shim.revive(device)
        eventually(lambda: note_of(channel).startswith(f"regained {device}"), JOB_PATIENCE)
        assert not any(lost_paths(channel))
        before = sent_over_tcp(), shim.count("sent_bytes")
        channel.put(pattern(100_000), remote, notify=0)
        channel.wait(0)
        assert np.array_equal(region.array(), pattern(100_000))
        assert sent_over_tcp() - before[0] < 10_000
        assert shim.count("sent_bytes") - before[1] < 10_000, "the put was not an RDMA write"
        group.barrier()

    launch(rank, **shim.environment(events=1))


def test_an_idle_backup_is_probed_and_regained(launch, flags, cables, with_backup, scratch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        flags.set(group.rank)
        eventually(lambda: note_of(channel).startswith("lost the backup"))
        assert lost_paths(channel) == [False, True, False]
        flags.set(f"lost-{group.rank}")
        flags.wait("regained")
        eventually(lambda: not any(lost_paths(channel)), JOB_PATIENCE)
        exchange(channel)
        group.barrier()

    job = launch.start(rank, **with_backup, **QUICK, job=scratch.name)
    job.wait_for(flags, 0, 1)
    with watching(with_backup["on"][0], "--job", scratch.name) as reader:
        with cables[2].muted(1):
            job.wait_for(flags, "lost-0", "lost-1")
        assert "regained rxe4" in next(line for line in reader.stdout if "path_regained" in line)
    flags.set("regained")
    job.results()


@pytest.mark.soak
@pytest.mark.parametrize("profile", ["hns", "mlx5"])
@pytest.mark.parametrize("rails", [1, 2])
def test_traffic_stays_whole_while_a_path_comes_and_goes(
    launch, flags, cables, over, rails, profile
):
    options = over(*((cables[n + 1], 1) for n in range(rails)))
    settings = shim.environment(shim.PROFILES[profile])
    traffic = MixedTraffic(launch, flags, **options, **QUICK, **settings)
    for end in (0, 1):
        with cables[1].muted(end):
            traffic.wait_for_a_round()
        eventually(
            lambda: bytes_of_a_round(traffic, lambda: cables[1].sent(0)) > ROUND_BYTES, JOB_PATIENCE
        )
    traffic.finish()


@pytest.mark.soak
def test_a_path_that_stays_dead_is_tried_less_and_less_often(launch):
    def rank(group):
        group.barrier()
        if group.rank == 0:
            shim.fail("rtr", errno.ENETUNREACH, times=shim.ALWAYS)
            shim.fail("ibv_post_send")
        group.barrier()
        times = []
        for _ in range(3):
            trials = shim.count("ibv_create_qp")
            eventually(lambda trials=trials: shim.count("ibv_create_qp") > trials)
            times.append(time.monotonic())
        group.barrier()
        return np.diff(times)

    first, second = launch(rank, **shim.environment())[0]
    assert first > 1.5
    assert second > 3.5


def test_a_failed_read_is_done_again_and_the_note_says_where_to_look(launch, flags):
    def rank(group):
        region = group.register(pattern(100_000), "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        remote, note = channel.remote("r"), None
        exchange(channel)
        flags.meet("quiet", group.rank, (0, 1))
        if group.rank == 0:
            channel.get(np.zeros(100_000, np.uint8), remote)
            assert shim.count("empty_writes") == 1, "a chain of reads ends with one"
            shim.fail("completion", shim.RETRY_EXCEEDED)
            channel.get(back := np.zeros(100_000, np.uint8), remote)
            assert np.array_equal(back, pattern(100_000))
            note = eventually(lambda: note_of(channel))
        flags.meet("done", group.rank, (0, 1))
        group.barrier()
        return note

    assert (
        "RDMA on rxe0 port 1 failed: transport retry counter exceeded (status 12, vendor_err "
        "0x81), from GID ::ffff:192.0.2.1 to ::ffff:192.0.2.2 on node node1"
    ) in launch(rank, **shim.environment(shim.MLX5))[0]
