"""The staged path when a device fails or stalls, and when a call is given up."""

import signal
import threading
from functools import partial
from unittest.mock import patch

import pytest
import torch

import ranklink
from ranklink import Timeout, Unavailable
from tests.devices import accelerator
from tests.devices.tensors import holds, on_device, on_host
from tests.tools.daemons import eventually
from tests.tools.inside import raises

LARGE = 6 << 20
FAULTS = {
    "broken": (accelerator.break_device, "illegal memory access"),
    "breaks later": (partial(accelerator.break_device, queued=True), "illegal memory access"),
    "no pinned memory": (partial(accelerator.limit_memory, pinned=1 << 20), "RANKLINK_STAGING_MIB"),
    "copy out": (partial(accelerator.fail_copy, "to_host", 2), "cannot use its device"),
    "copy in": (partial(accelerator.fail_copy, "to_device", 2, sticky=True), "cannot use its"),
}


@pytest.mark.parametrize(
    ("fault", "call"),
    [
        *((fault, "all_reduce") for fault in FAULTS),
        ("broken", "recv"),
        ("copy out", "send"),
        ("copy in", "recv"),
    ],
)
def test_a_device_error_names_its_rank_everywhere(launch, flags, fault, call):
    inject, phrase = FAULTS[fault]

    def main(group):
        tensor = on_device(LARGE)
        group.barrier()
        if group.rank == 1:
            inject()
        with raises(Unavailable, "rank 1 (node", phrase, ranks=[1]):
            if call == "all_reduce":
                # The others may have all that they need by the time that the last copy fails.
                group.all_reduce(tensor)
                group.barrier()
            elif (call == "send") == (group.rank == 1):
                group.send(tensor, 1 - group.rank)
                group.recv(tensor, 1 - group.rank)
            else:
                group.recv(tensor, 1 - group.rank)
        flags.meet("failed", group.rank, range(group.size))

    launch(main, 3 if call == "all_reduce" else 2)


def test_a_put_to_a_failing_device_names_its_owner(launch, flags):
    def main(group):
        region = group.register(on_device(LARGE), "r")
        channel = group.create_channel(1 - group.rank, "c", memory=[region])
        accelerator.fail_copy("to_device", 1)
        group.barrier()
        with raises(Unavailable, "cannot use its device", ranks=[1]):
            if group.rank == 0:
                channel.put(on_host(LARGE), channel.remote("r"), notify=0)
            else:
                channel.wait(0)
        flags.meet("failed", group.rank, range(2))

    launch(main)


def test_a_time_out_blames_the_rank_whose_stream_is_stuck(launch, flags):
    def main(group):
        tensor = on_device(8)
        group.barrier()
        if group.rank == 1:
            flags.wait("stuck")
            with raises(Timeout, ranks=[0], cause="not_calling"):
                group.recv(tensor, 0, timeout=0.4)
            flags.set("blamed")
        else:
            with accelerator.held():
                with raises(Timeout, "device's stream", ranks=[0], cause="not_calling"):
                    group.send(tensor, 1, timeout=0.05)
                sending = group.isend(tensor, 1)
                flags.set("stuck")
                flags.wait("blamed")
            sending.wait()
        if group.rank == 1:
            group.recv(tensor, 0)
        with accelerator.held() if group.rank == 0 else torch.no_grad():
            with raises(Timeout, "device's stream", ranks=[0]):
                group.all_reduce(tensor, timeout=0.2 if group.rank == 0 else None)
            flags.meet("failed", group.rank, range(2))

    launch(main)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_receive_that_is_given_up_leaves_its_message(launch, transport):
    class AlarmError(Exception):
        pass

    def ring(*_):
        raise AlarmError

    # Each size is given up while its stream is busy, and then while it is being copied in.
    cases = [
        (size, is_held, second)
        for size in (20_000, 12 << 20)
        for is_held in (True, False)
        for second in (on_host, on_device)
    ]

    def main(group):
        signal.signal(signal.SIGALRM, ring)
        for seed, (size, is_held, second) in enumerate(cases):
            if group.rank == 0:
                sending = group.isend(on_host(size, seed), 1)
                group.barrier()
                sending.wait()
                continue
            first, inbox = on_device(size, 99), second(size, 99)
            accelerator.throttle(size / 0.15, ["to_device"])
            group.barrier()
            release = accelerator.hold() if is_held else None
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            with raises(AlarmError):
                group.recv(first, 0)
            accelerator.throttle(None)
            if release:
                release()
            first.zero_()
            group.recv(inbox, 0)
            assert holds(inbox, size, seed)
            assert not first.cpu().any()

    launch(main, RANKLINK_TRANSPORT=transport)


def test_nothing_lands_in_a_region_after_its_close(launch):
    def main(group):
        target = on_device(LARGE, 1)
        region = group.register(target, "r")
        channel = group.create_channel(1 - group.rank, "c", memory=[region])
        remote = channel.remote("r")
        accelerator.throttle(30e6, ["to_device"])
        before = accelerator.counters().bytes_to_device
        group.barrier()
        if group.rank == 0:
            putting = channel.put(on_host(LARGE, 2), remote, async_op=True)
            eventually(putting.done)
        else:
            eventually(lambda: accelerator.counters().bytes_to_device > before)
            region.close()
            target.zero_()
        group.barrier()
        return group.rank == 0 or not target.cpu().any()

    assert launch(main) == [True, True]


def test_a_rank_leaves_while_its_stream_is_stuck(launch):
    def main():
        group = ranklink.init()
        with accelerator.held():
            receiving = group.irecv(torch.empty(8, device="sim"), 1 - group.rank)
            group.close()
            assert receiving.done()
        with raises(ranklink.StaleHandle):
            group.all_reduce(on_device(8))

    launch(main, teardown=True)


def test_ctrl_c_as_the_first_call_starts_its_thread_leaves_one_thread_and_one_pool(launch):
    def main(group):
        tensor, start = on_device(8, group.rank), threading.Thread.start

        def start_and_interrupt(thread):
            start(thread)
            raise KeyboardInterrupt

        group.barrier()
        with (
            patch.object(threading.Thread, "start", start_and_interrupt),
            raises(KeyboardInterrupt),
        ):
            group.broadcast(tensor, 0)
        group.broadcast(tensor, 0)
        assert accelerator.counters().pinned_allocations == 1
        eventually(lambda: [t.name for t in threading.enumerate()].count("ranklink-device") == 1)
        return holds(tensor, 8)

    assert launch(main) == [True, True]


def test_nothing_lands_once_a_put_has_been_given_up(launch, flags):
    def main(group):
        tensor = torch.zeros(3 * LARGE, dtype=torch.uint8, device="sim")
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(tensor, "r")])
        remote, ones = channel.remote("r"), torch.ones(3 * LARGE, dtype=torch.uint8)
        accelerator.throttle(30e6, ["to_device"])
        group.barrier()
        if group.rank == 0:
            with raises(Timeout):
                channel.put(ones, remote, timeout=0.01)
            return group.barrier()
        with raises(Timeout, "rank 0"):
            channel.wait(0)
        before = tensor.cpu()
        torch.accelerator.synchronize()
        group.barrier()
        return torch.equal(tensor.cpu(), before)

    assert launch(main)[1]
