"""The staged path: its stream order, its pool and its arguments."""

import time
from functools import partial

import pytest
import torch

import ranklink
from ranklink import InvalidArgument
from tests.devices import accelerator
from tests.devices.tensors import holds, late, on_device, on_host
from tests.tools.daemons import eventually
from tests.tools.inside import raises

SIZES = (8, 100_000, (3 << 20) + 1)


@pytest.fixture(params=["shm", "tcp"])
def run(request, launch):
    return partial(launch, RANKLINK_TRANSPORT=request.param)


def late_send(group):
    if group.rank == 0:
        source, tensor = on_device(8), torch.zeros(8, dtype=torch.uint8, device="sim")
        torch.accelerator.current_stream().synchronize()
        with accelerator.held():
            sending = group.isend(tensor.copy_(source), 1)
            # A stream that is busy holds up no other group, and no collective.
            group.barrier()
            time.sleep(0.1)
        return sending.wait()
    inbox = on_host(8, 1)
    group.barrier()
    group.recv(inbox, 0)
    return holds(inbox, 8)


def test_a_send_follows_its_stream_and_the_test_fails_without_that(launch):
    def without_waits(group):
        group._member.stager.follow_streams([])
        group._member.stager.follow_streams = lambda devices: None
        return late_send(group)

    assert launch(late_send) == [None, True]
    assert launch(without_waits) == [None, False]


def test_every_transfer_follows_the_current_stream(run):
    def main(group):
        peer = 1 - group.rank
        with torch.Stream("sim:1"):
            for size in SIZES:
                target = late(on_host(size, 1))
                region = group.register(target, f"target{size}")
                channel = group.create_channel(peer, "c", memory=[region])
                remote = channel.remote(region.name)
                # What was queued earlier must not overwrite the result.
                inbox = late(on_host(size, 9))
                channel.get(inbox, remote)
                assert holds(inbox, size, 1)
                group.barrier()
                channel.put(late(on_host(size, 2)), remote, notify=0)
                channel.wait(0)
                assert holds(target, size, 2)
                inbox = late(on_host(size, 9), 0.05)
                receiving = group.irecv(inbox, peer)
                group.send(late(on_host(size, 3)), peer)
                receiving.wait()
                assert holds(inbox, size, 3)
        counters = accelerator.counters()
        assert counters.device_synchronizations == 0
        assert counters.record_stream_calls > 0

    run(main)


@pytest.mark.parametrize("signal", ["notify", "barrier", "plan"])
def test_a_signal_follows_the_work_on_a_region(launch, signal):
    def main(group):
        target, source = on_device(4096, 1), on_device(4096, 2)
        channel = group.create_channel(1 - group.rank, "c", memory=[group.register(target, "r")])
        with group.capture() as plan:
            group.barrier()
        if group.rank == 0:
            accelerator.delay(0.1)
            target.copy_(source)
        if signal == "barrier":
            group.barrier()
        elif signal == "plan":
            plan.run()
        else:
            (channel.notify, channel.wait)[group.rank](0)
        if group.rank == 1:
            inbox = on_host(4096)
            channel.get(inbox, channel.remote("r"))
            assert holds(inbox, 4096, 2)
        group.barrier()

    launch(main)


def test_a_put_lands_while_its_owner_is_busy_and_notifies_afterwards(run, flags):
    size = 5 << 20

    def main(group):
        target = on_device(size, 1)
        region = group.register(target, "r")
        assert region.location == "device"
        channel = group.create_channel(1 - group.rank, "c", memory=[region])
        if group.rank == 1:
            flags.wait("busy")
            channel.put(on_host(size, 2), channel.remote("r"))
            flags.set("landed")
            return channel.put(on_device(size, 3), channel.remote("r"), notify=0)
        accelerator.throttle(100e6, ["to_device"])
        with accelerator.held():
            flags.set("busy")
            flags.wait("landed")
            channel.wait(0)
            with torch.Stream():
                assert holds(target, size, 3)
        return None

    run(main)


@pytest.mark.parametrize("mib", [1, 64])
def test_the_pool_is_bounded_and_taken_once(launch, mib):
    size = 24 << 20

    def main(group):
        peers = [peer for peer in range(3) if peer != group.rank]
        inboxes = {peer: torch.empty(size, dtype=torch.uint8, device="sim") for peer in peers}
        data = on_device(size, group.rank)
        works = [group.irecv(inboxes[peer], peer) for peer in peers]
        works += [group.isend(data, peer) for peer in peers]
        total = torch.full((size // 4,), group.rank + 1.0, device="sim")
        group.all_reduce(total)
        for work in works:
            work.wait()
        assert all(holds(inboxes[peer], size, peer) for peer in peers)
        assert total.cpu().unique().tolist() == [6]
        counters = accelerator.counters()
        return counters.peak_pinned_bytes >> 20, counters.pinned_allocations

    options = {} if mib == 64 else {"RANKLINK_STAGING_MIB": mib}
    assert launch(main, 3, **options) == [(mib, 1)] * 3


def test_a_collective_copies_each_byte_once_each_way(launch):
    def main(group):
        tensor = torch.ones(3_000_001, device="sim")
        group.all_reduce(torch.ones(1, device="sim"))
        torch.accelerator.current_stream().synchronize()
        before = accelerator.counters()
        group.all_reduce(tensor, "avg")
        after = accelerator.counters()
        assert after.bytes_to_host - before.bytes_to_host == tensor.nbytes
        assert after.bytes_to_device - before.bytes_to_device == tensor.nbytes
        assert tensor.cpu().unique().tolist() == [1]

    launch(main)


def test_collectives_run_step_by_step_when_no_mirror_suits(launch):
    """A channel that is not yet connected might have a NIC that reaches the device."""
    count = 700_001

    def main(group):
        values = torch.arange(3 * count, dtype=torch.float64) + group.rank
        whole, part = late(values), torch.empty(count, dtype=torch.float64, device="sim")
        group.reduce_scatter(part, whole, "avg")
        assert torch.equal(part.cpu(), (values - group.rank + 1).chunk(3)[group.rank])
        out = torch.empty_like(whole)
        group.all_to_all(out, whole)
        own = (values - group.rank).chunk(3)[group.rank]
        assert torch.equal(out.cpu(), torch.cat([own, own + 1, own + 2]))

    launch(main, 3)


def test_a_dropped_tensor_is_kept_until_it_is_sent(launch):
    size = 2 << 20

    def main(group):
        if group.rank == 0:
            group.isend(on_device(size, 1), 1)
            others = [on_device(size, 2) for _ in range(3)]
            group.barrier()
            return len(others)
        inbox = on_device(size)
        group.barrier()
        group.recv(inbox, 0)
        return holds(inbox, size, 1)

    assert launch(main) == [3, True]


def test_a_message_survives_its_senders_close(run, flags):
    def main():
        with ranklink.init() as group:
            if group.rank == 0:
                for size in SIZES:
                    group.isend(late(on_host(size)), 1)
                return
            accelerator.throttle(20e6, ["to_device"])
            inboxes = [on_device(size, 1) for size in SIZES]
            with accelerator.held():
                works = [group.irecv(inbox, 0) for inbox in inboxes]
            eventually(lambda: 0 in group._member.job.gone)
            for work, inbox, size in zip(works, inboxes, SIZES, strict=True):
                work.wait()
                assert holds(inbox, size)

    run(main)


def test_tensors_as_training_and_inference_make_them(launch):
    def main(group):
        weight = torch.nn.Parameter(torch.ones(3, 5, device="sim"))
        version = weight._version
        group.all_reduce(weight)
        assert (weight.detach().cpu().unique().tolist(), weight._version) == ([2], version)
        with torch.inference_mode():
            cache = torch.ones(50_000, dtype=torch.bfloat16, device="sim")[7:]
            group.all_reduce(cache)
        group.all_reduce(cache[:5])
        assert cache.cpu()[4:6].tolist() == [4, 2]
        for tensor in (torch.ones((), device="sim"), torch.ones(0, device="sim")):
            group.all_reduce(tensor)
            assert tensor.cpu().sum() == 2 * tensor.numel()

    launch(main)


def test_a_rank_makes_no_context_on_another_device(launch):
    def main(group):
        torch.accelerator.set_device_index(1)
        # The thread's first job is to watch a stream, and no copy comes until it has done so.
        region = group.register(late(on_host(8)), "r")
        group.create_channel(1 - group.rank, "c", memory=[region])
        group.all_reduce(late(on_host(8)))
        return accelerator.contexts()

    assert launch(main) == [{1}, {1}]


def test_a_device_needs_only_events_and_the_streams_of_its_module(launch, flags):
    def main(group):
        accelerator.make_minimal()
        for size in SIZES:
            tensor = late(on_host(size, group.rank))
            group.broadcast(tensor, 1)
            assert holds(tensor, size, 1)
        if group.rank == 1:
            accelerator.fail_copy("to_host")
        with raises(ranklink.Unavailable, "rank 1 (node", ranks=[1]) as caught:
            group.all_reduce(tensor)
        assert "support" not in str(caught.error)
        flags.meet("failed", group.rank, range(2))

    launch(main)


def test_what_cannot_be_a_buffer_is_refused(launch):
    def main(group):
        with raises(InvalidArgument, "all_reduce: buffer", "sim:0", "Tensor.contiguous"):
            group.all_reduce(torch.ones(3, 3, device="sim").t())
        with raises(InvalidArgument, "tensor on meta", "which is sim"):
            group.all_reduce(torch.ones(3, device="meta"))
        with raises(InvalidArgument, "resolve_conj"):
            group.all_reduce(torch.ones(3, dtype=torch.complex64, device="sim").conj())
        with raises(InvalidArgument, "'r' is on sim:0"):
            group.register(torch.ones(3, device="sim"), "r").array()
        assert group.register(torch.ones(3), "h").location == "host"

    launch(main, 1)
