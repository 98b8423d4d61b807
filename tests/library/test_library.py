"""The Python API, apart from what tests/contract covers for each transport."""

import array
import logging
import os
import pickle

import numpy as np
import pytest

import ranklink
from tests.tools.daemons import eventually, free_port
from tests.tools.inside import die, raises


class OnlyDlpack:
    """Stands for a torch tensor, which has no buffer protocol."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_the_design_s_example(launch):
    def rank(group):
        peer = 1 - group.rank
        inbox = np.zeros(1024, np.float32)
        region = group.register(inbox, name="inbox")
        channel = group.create_channel(peer, tag="weights", memory=[region])
        channel.put(np.ones(1024, np.float32), channel.remote("inbox"), notify=0)
        channel.wait(0)
        assert ranklink.get_group(group.name) is group
        return inbox.sum(), channel.name, channel.role, channel.transport, channel.peer

    assert launch(rank) == [
        (1024, "weights_0_1", "server", "shm", 1),
        (1024, "weights_0_1", "client", "shm", 0),
    ]


def test_any_contiguous_buffer_will_do(launch):
    def rank(group):
        record = np.zeros(2, [("Offset", "i4"), ("b", "f8")])
        sent = [
            np.arange(6.0).reshape(2, 3),
            array.array("q", [1, 2]),
            b"abc",
            OnlyDlpack(np.arange(4, dtype=np.float16)),
            np.array(True),
            np.ones(2, np.complex64),
            record,
        ]
        halves = np.zeros(4, np.float16)
        inboxes = [np.zeros(6), np.zeros(2, np.int64), bytearray(3), OnlyDlpack(halves)]
        inboxes += [np.zeros(1, bool), np.zeros(2, np.complex64), np.ones(2, record.dtype)]
        for data, inbox in zip(sent, inboxes, strict=True):
            group.send(data, 1) if group.rank == 0 else group.recv(inbox, 0)
        return [np.asarray(inbox).tolist() for inbox in (*inboxes[:3], halves, *inboxes[4:])]

    assert launch(rank)[1] == [
        *([0, 1, 2, 3, 4, 5], [1, 2], [97, 98, 99], [0, 1, 2, 3]),
        *([True], [1, 1], [(0, 0), (0, 0)]),
    ]


def test_bad_arguments_name_the_call_the_value_and_the_fix(launch):
    def rank(group):
        peer, good, empty = 1 - group.rank, np.zeros(4), np.zeros(0)
        region = group.allocate(32, "r")
        channel = group.create_channel(peer, "t", memory=[region])
        remote = channel.remote("r")
        frozen = np.zeros(4)
        frozen.flags.writeable = False
        # Before 2.1, NumPy cannot export a read-only array through DLPack.
        if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            frozen = OnlyDlpack(frozen)
        cases = {
            "send: buffer is a list; expected an object with": lambda: group.send([1], peer),
            "buffer is a NoneType": lambda: group.isend(None, peer),
            "C-contiguous": lambda: group.send(np.zeros(8)[::2], peer),
            "never copied": lambda: group.recv(OnlyDlpack(np.zeros((2, 3)).T), peer),
            "not Python objects": lambda: group.send(np.array([None]), peer),
            "recv: buffer is a bytes; expected writable": lambda: group.recv(b"", peer),
            "this is read-only": lambda: channel.get(frozen, remote),
            "send: dst is 2; expected a rank from 0 to 1": lambda: group.send(empty, 2),
            "src is -1": lambda: group.recv(empty, -1),
            "dst is True": lambda: group.send(good, True),
            "other than the caller's own": lambda: group.send(empty, group.rank),
            "tag is 'x'": lambda: group.send(empty, peer, "x"),
            "tag is -1": lambda: group.irecv(empty, peer, -1),
            "timeout is nan": lambda: group.recv(good, peer, timeout=float("nan")),
            "barrier: timeout is -1": lambda: group.barrier(timeout=-1),
            "slot is 64": lambda: channel.notify(64),
            "notify is 64": lambda: channel.put(good, remote, notify=64),
            "32 bytes; expected at most 31, for offset 1": lambda: channel.put(good, remote, 1),
            "offset is -1": lambda: channel.get(good, remote, -1),
            "remote is 'r'": lambda: channel.put(good, "r"),
            "remote_offsets[1] is 30": lambda: channel.put_batch(
                region, remote, [0, 0], [0, 30], [4, 4]
            ),
            "lengths is [1.5]": lambda: channel.get_batch(region, remote, [0], [0], [1.5]),
            "length of lengths is 2": lambda: channel.put_batch(region, remote, [0], [0], [1, 1]),
            "region is <class": lambda: channel.put_batch(good, remote, [0], [0], [1]),
            "name is 'r'; expected a name that no open region": lambda: group.register(good, "r"),
            "nbytes is -1": lambda: group.allocate(-1, "n"),
            "dtype is 'nothing'": lambda: region.array("nothing"),
            "tag is ''": lambda: group.create_channel(peer, ""),
            "1 to 191 bytes": lambda: group.create_channel(peer, "é" * 96),
            "lone surrogate": lambda: group.create_channel(peer, "\ud800"),
            "engine is 'gpu'": lambda: group.create_channel(peer, "t", engine="gpu"),
            "already has": lambda: group.create_channel(peer, "t", transport="tcp"),
            "local is 'nowhere'": lambda: group.create_channel(peer, "t", local="nowhere"),
            "an entry of memory": lambda: group.create_channel(peer, "t", memory=[good]),
            "get_group: name is 'nope'": lambda: ranklink.get_group("nope"),
        }
        for phrase, call in cases.items():
            with raises(ValueError, phrase, cause="invalid"):
                call()
        for phrase, call in {
            "cannot drive the aiv engine": lambda: group.create_channel(peer, "t", engine="aiv"),
            "no active RDMA port": lambda: group.create_channel(peer, "u", transport="rdma"),
            "this machine has": lambda: group.allocate(1 << 50, "huge"),
        }.items():
            with raises(ranklink.Unavailable, phrase):
                call()
        group.isend(empty, peer)
        return group.recv(empty, peer)

    assert launch(rank) == [1, 0]


def test_a_tag_may_hold_any_text_and_is_never_cut(launch):
    tags = ["x" * 190 + "a", "x" * 190 + "b", "a\0b", "a\0c", " 标签 %s {}\n\x1b[2J"]

    def rank(group):
        channels = group.create_channels(ranklink.ChannelSpec(1 - group.rank, tag) for tag in tags)
        for number, channel in enumerate(channels):
            inbox = bytearray(1)
            channel.send(bytes([number]))
            channel.recv(inbox)
            assert inbox[0] == number
        return [channel.name for channel in channels]

    assert launch(rank)[0] == [f"{tag}_0_1" for tag in tags]


def test_reuse_returns_the_channel_and_publishes_what_it_lacks(launch):
    def rank(group):
        x, y = group.allocate(8, "x"), group.allocate(8, "y")
        first = group.create_channel(1 - group.rank, "t", memory=[x])
        old = first.remote("x")
        second = group.create_channel(1 - group.rank, "t", memory=[x, y])
        for remote in (old, second.remote("y")):
            first.put(b"\1", remote, notify=0)
            second.wait(0)
        assert first == second
        group.barrier()
        first.destroy()
        first.destroy()
        with raises(ranklink.StaleHandle, "destroyed"):
            second.notify(0)
        third = group.create_channel(1 - group.rank, "t", memory=[x])
        with raises(ranklink.StaleHandle):
            third.put(b"\1", old)
        group.barrier()
        return first.reused, second.reused, third.reused, third.id != first.id, y.array()[0]

    assert launch(rank) == [(False, True, False, True, 1)] * 2


def test_update_mem_is_one_sided_and_idempotent(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 0:
            regions = [group.register(bytearray(1), f"r{n}") for n in range(1500)]
            channel.update_mem(add=regions)
            channel.update_mem(add=regions[:2], remove=["r2", regions[3], "unknown"])
            group.barrier()
            group.barrier()
            return regions[1499].array()[0]
        group.barrier()
        with raises(ranklink.Timeout, "has not published 'r2'", ranks=[0]):
            channel.remote("r2", timeout=0.05)
        channel.put(b"\7", channel.remote("r1499"))
        return group.barrier()

    assert launch(rank) == [7, None]


def test_endpoint_pairs_keep_their_channels_by_engine_and_close_them(launch):
    port = free_port()

    def rank(group):
        peer, side = 1 - group.rank, "remote" if group.rank else "local"
        group.barrier()
        plain = group.create_channel(peer, "t")
        threaded = group.create_channel(peer, "t", engine="cpu_ts")
        other = group.create_channel(peer, "t", transport="tcp", **{side: f"127.0.0.1:{port}"})
        usual, named = group.endpoint_pairs()
        assert (usual.local, usual.remote) == (*group.endpoints(group.rank), *group.endpoints(peer))
        assert usual.channels == {"cpu": [plain], "cpu_ts": [threaded]}
        assert (getattr(named, side).port, named.channels) == (port, {"cpu": [other]})
        group.barrier()
        if group.rank == 0:
            usual.close()
        group.barrier()
        with raises(ranklink.StaleHandle):
            threaded.wait(0)
        eventually(lambda: len(group.endpoint_pairs()) == 1)
        other.notify(0)
        other.wait(0)
        return group.barrier()

    assert launch(rank) == [None, None]


@pytest.mark.parametrize("size", [1, 3, 5])
def test_nobody_passes_a_barrier_before_everybody_has_come(launch, flags, size):
    def rank(group):
        for turn in range(20):
            flags.set(f"{turn}-{group.rank}")
            group.barrier() if turn % 2 else group.barrier(async_op=True).wait()
            assert all(flags.is_set(f"{turn}-{other}") for other in range(size))
        return group.rank

    assert launch(rank, size) == list(range(size))


def test_a_death_fails_barriers_but_not_the_survivors_messages(launch, daemon, flags):
    def rank(group):
        group.barrier()
        if group.rank == 2:
            die()
        for _ in range(2):
            with raises(ranklink.PeerLost, cause="died", ranks=[2]):
                group.barrier()
        peer = {0: 3, 3: 0, 1: 4, 4: 1}[group.rank]
        group.isend(b"x", peer)
        return group.recv(bytearray(1), peer)

    assert launch(rank, 5) == [3, 4, "killed", 0, 1]
    eventually(lambda: daemon.status()["totals"] == {"jobs": 0, "ranks": 0, "channel_ends": 0})


def test_a_rank_that_leaves_early_fails_the_barrier_everywhere(launch, flags):
    def rank(group):
        if group.rank == 1:
            return flags.wait(0, 2, 3)
        work = group.barrier(async_op=True)
        flags.set(group.rank)
        with raises(ranklink.PeerLost, cause="left", ranks=[1]):
            work.wait()
        flags.set(f"failed-{group.rank}")
        return flags.wait("failed-0", "failed-2", "failed-3")

    assert launch(rank, 4) == [None] * 4


def test_a_closed_group_s_handles_are_stale(launch):
    def rank():
        with ranklink.init() as group:
            region = group.allocate(8, "r")
            kept = region.array()
            channel = group.create_channel(1 - group.rank, "t", memory=[region])
            work = channel.wait(0, async_op=True) if group.rank == 0 else None
            group.barrier()
            if group.rank == 1:
                with raises(ranklink.PeerLost):
                    channel.wait(0)
                return True
        group.close()
        region.close()
        channel.destroy()
        for call in (
            work.wait,
            group.barrier,
            region.array,
            lambda: group.send(b"", 1),
            lambda: group.recv(bytearray()),
            lambda: channel.notify(0),
            lambda: group.create_channel(1, "t"),
        ):
            with raises(ranklink.StaleHandle, "closed"):
                call()
        kept[:] = 1
        return bool(kept.all())

    assert launch(rank) == [True, True]


def test_a_forked_child_gets_stale_handles_and_hides_no_death(launch, flags):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 1:
            with raises(ranklink.PeerLost, cause="died"):
                channel.wait(0)
            flags.set("noticed")
            return flags.wait("child ended")
        if os.fork() == 0:
            for call in (group.barrier, lambda: channel.notify(0), lambda: group.send(b"", 1)):
                with raises(ranklink.StaleHandle, "forked"):
                    call()
            group.close()
            flags.set("child checked")
            flags.wait("noticed")
            flags.set("child ended")
            os._exit(0)
        flags.wait("child checked")
        return die()

    assert launch(rank) == ["killed", None]


def test_a_rank_that_exits_without_closing_still_leaves_cleanly(launch):
    def rank():
        group = ranklink.init()
        if group.rank == 0:
            group.isend(np.ones(1 << 20), 1)
            return None
        inbox = np.zeros(1 << 20)
        group.recv(inbox, 0)
        with raises(ranklink.PeerLost, cause="left"):
            group.recv(inbox, 0)
        return inbox.sum()

    assert launch(rank) == [None, 1 << 20]


@pytest.mark.parametrize("setting", ["1", ""])
def test_the_entry_log(launch, setting):
    def rank():
        records = []
        handler = logging.Handler()
        handler.emit = records.append
        logging.getLogger().addHandler(handler)
        with ranklink.init(job="logged") as group:
            data = np.zeros(3, np.float32)
            group.isend(data, dst=1).wait() if group.rank == 0 else group.recv(data)
            group.barrier()
            channel = group.create_channel(1 - group.rank, "t")
            channel.notify(0)
            channel.wait(0)
            is_wrapped = "send" in vars(group)
        assert all(r.duration > 0 and r.label in r.getMessage() for r in records)
        return is_wrapped, [(r.operation, r.label, r.count, r.dtype, r.peer) for r in records]

    results = launch(rank, RANKLINK_ENTRY_LOG=setting)
    label = "SendRecv_logged_0_1"
    for n, operation in enumerate(["isend", "recv"]):
        logged = [
            (operation, label, 3, "float32", 1 - n),
            ("barrier", "Barrier_logged", None, None, None),
            ("notify", "t_0_1", None, None, 1 - n),
            ("wait", "t_0_1", None, None, 1 - n),
        ]
        assert results[n] == ((True, logged) if setting else (False, []))


@pytest.mark.parametrize(
    ("arguments", "environment", "phrase"),
    [
        ({}, {"RANK": "x", "WORLD_SIZE": "2"}, "RANK is 'x'; expected an integer from 0 to 1"),
        ({}, {"WORLD_SIZE": "2"}, "RANK or RANK_ID"),
        ({"rank": 0}, {}, "WORLD_SIZE or a rank table"),
        ({"rank": 2, "world_size": 2}, {}, "rank is 2"),
        ({}, {"RANKLINK_TIMEOUT": "soon"}, "RANKLINK_TIMEOUT is 'soon'"),
        ({"transport": "udp"}, {}, "one of shm, tcp, rdma"),
        ({"rank": 0, "rank_table": "/no/such.json"}, {}, "No such file"),
        ({"secret": 12345}, {}, "the secret is not valid; expected text of 1 to 4096 bytes$"),
        ({"run_dir": "/" + "d" * 200}, {}, "short enough"),
    ],
)
def test_init_checks_what_it_is_told(monkeypatch, arguments, environment, phrase):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ranklink.InvalidArgument, match=phrase):
        ranklink.init(**arguments)


@pytest.mark.parametrize("kind", ranklink.Error.__subclasses__())
def test_errors_keep_their_fields_through_pickle(kind):
    error = kind("text", cause="frozen", ranks=[2], node="n", pid=3, details={"tag": 1})
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (kind, "text", vars(error))
