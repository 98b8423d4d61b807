"""Device bytes cross the NIC, and registrations follow the allocator."""

import os
import socket
import sys
from types import SimpleNamespace

import pytest
import torch

import ranklink
from ranklink._lifecycle import leave
from tests.devices import accelerator
from tests.devices.ascend.cann import count, device_of, fail, nic_bytes, staged_bytes
from tests.tools.daemons import eventually
from tests.tools.inside import connections, freeze, peer_pid, raises, thaw
from tests.tools.rail_tables import note_of

MIB = 1 << 20


def filled(seed, nbytes, device):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=generator).to(device)


def holds(tensor, seed):
    return torch.equal(tensor.cpu(), filled(seed, len(tensor), "cpu"))


def swap(channel, rank, seed, nbytes=MIB):
    """Each end sends the other a new tensor."""
    data = filled(seed + rank, nbytes, device_of(rank))
    inbox = torch.empty_like(data)
    sending = channel.send(data, async_op=True)
    channel.recv(inbox)
    sending.wait()
    assert holds(inbox, seed + 1 - rank)


@pytest.mark.parametrize("hosts", [(), (0,), (1,), (0, 1)], ids=str)
def test_every_transfer_with_a_device_end_crosses_the_nic(launch, hosts):
    """More than the staging block holds, and more pieces than a batch."""
    size, pieces = 9 * MIB + 3, 2500

    def rank(group):
        device = "cpu" if group.rank in hosts else device_of(group.rank)
        own, other = filled(group.rank, size, device), filled(2, size, device)
        region = group.register(own, "r")
        channel = group.create_channel(1 - group.rank, "t", memory=[region])
        assert (channel.transport, channel.device_path, note_of(channel)) == (
            "ascend",
            "direct",
            "",
        )
        moved = []

        def measured(call, *arguments, **options):
            before = nic_bytes(), staged_bytes()
            call(*arguments, **options)
            assert staged_bytes() == before[1]
            moved.append(nic_bytes() - before[0])

        if group.rank == 1:
            channel.wait(0)
            assert holds(own, 2)
            measured(channel.send, own)
            channel.wait(1)
            return holds(own, 0)
        remote, back = channel.remote("r"), torch.empty_like(own)
        measured(channel.get, back, remote)
        assert holds(back, 1)
        measured(channel.put, other, remote, notify=0)
        measured(channel.recv, back)
        assert holds(back, 2)
        edges = torch.linspace(0, size, pieces + 1, dtype=torch.float64).long().numpy()
        batch = edges[-2::-1].copy(), edges[-2::-1].copy(), (edges[1:] - edges[:-1])[::-1].copy()
        measured(channel.put_batch, region, remote, *batch)
        measured(channel.get_batch, group.register(back, "back"), remote, *batch)
        assert holds(back, 0)
        channel.notify(1)
        return moved

    assert launch(rank) == [[0 if len(hosts) == 2 else size] * 5, True]


def test_the_nic_waits_for_the_stream_that_writes_the_buffer(launch):
    def rank(group):
        data = torch.zeros(MIB, dtype=torch.uint8, device=device_of(group.rank))
        torch.accelerator.set_device_index(data.device.index)
        channel = group.create_channel(1 - group.rank, "t")
        swap(channel, group.rank, 0)
        if group.rank == 0:
            accelerator.delay(0.1)
            return channel.send(data.fill_(5))
        channel.recv(data)
        return data.cpu().unique().tolist(), nic_bytes()

    assert launch(rank)[1] == ([5], 2 * MIB)


def test_a_training_loop_connects_only_while_the_allocator_grows(launch, daemon):
    def rank(group):
        device, connects, moved = device_of(group.rank), [], []
        for step in range(12):
            gradients = [torch.full((n * MIB // 4,), step + 0.0, device=device) for n in (3, 6)]
            for gradient in gradients:
                group.all_reduce(gradient, algorithm="ring")
                assert gradient.cpu().unique().tolist() == [3 * step]
            connects.append(count("HixlCSClientConnect"))
            moved.append(nic_bytes())
        return connects[3], connects[-1], moved[-1] - moved[3]

    for early, late, moved in launch(rank, 3, on=[daemon]):
        assert 0 < early == late
        # Each rank receives two thirds of each gradient in each of the two phases.
        assert moved == 8 * 9 * MIB * 4 // 3


def received_from_daemons_connections(port):
    """The bytes that have come on the channels' TCP connections."""
    total = 0
    for connection in connections():
        if port in (connection.laddr.port, connection.raddr.port):
            with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += int.from_bytes(info[128:], sys.byteorder)
    return total


def test_large_collectives_across_nodes_leave_only_their_frames_to_tcp(launch, nodes):
    port = int(nodes[0].address.partition(":")[2])

    def rank(group):
        whole, other = torch.ones(2, 4 * MIB, device=device_of(group.rank))
        part, by_tcp = other[:MIB], {}
        calls = {
            "all_reduce": (whole,),
            "broadcast": (whole, 1),
            "reduce": (whole, 2),
            "all_gather": (whole, part),
            "reduce_scatter": (part, whole),
            "all_to_all": (other, whole),
            "gather": (whole, part, 3),
            "scatter": (part, whole, 0),
        }
        group.all_to_all(other, whole)
        for name, arguments in calls.items():
            before = received_from_daemons_connections(port)
            group.barrier()
            getattr(group, name)(*arguments)
            group.barrier()
            by_tcp[name] = received_from_daemons_connections(port) - before
        group.barrier()
        return {name: size for name, size in by_tcp.items() if size > 100_000}

    assert launch(rank, 4) == [{}] * 4


def test_a_block_is_unregistered_before_it_is_freed_and_its_address_may_return(launch):
    """The stand-in aborts if registered memory is freed."""

    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        for seed in range(4):
            swap(channel, group.rank, 2 * seed, 12 * MIB)
            assert count("registered_device_bytes") >= 24 * MIB
            group.barrier()
            torch.accelerator.empty_cache()
            assert count("registered_device_bytes") == 0
        return nic_bytes(), channel.device_path, note_of(channel)

    assert launch(rank) == [(48 * MIB, "direct", "")] * 2


def test_a_frozen_peer_only_delays_the_allocator(launch):
    def rank(group):
        pid, channel = peer_pid(group), group.create_channel(1 - group.rank, "t")
        swap(channel, group.rank, 0)
        group.barrier()
        if group.rank == 0:
            freeze(pid)
            torch.accelerator.empty_cache()
            assert count("registered_device_bytes") == 0
            thaw(pid)
        group.barrier()
        swap(channel, group.rank, 2)
        return nic_bytes(), note_of(channel)

    assert launch(rank) == [(2 * MIB, "")] * 2


def test_regions_come_and_go_on_a_connected_channel(launch):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        for seed in range(3):
            tensor = filled(seed + 10 * group.rank, 12 * MIB, device_of(group.rank))
            if group.rank == 0:
                channel.put(tensor, channel.remote(f"r{seed}"), notify=0)
                continue
            region = group.register(tensor, f"r{seed}")
            channel.update_mem(add=[region])
            channel.wait(0)
            assert holds(tensor, seed)
            assert count("registered_device_bytes") >= 12 * MIB
            channel.update_mem(remove=[region])
            eventually(lambda: count("registered_device_bytes") == 0)
        group.barrier()
        channel.destroy()
        eventually(lambda: not any(map(count, ("objects", "registrations", "pinned_blocks"))))
        return nic_bytes()

    assert launch(rank) == [36 * MIB, 0]


@pytest.mark.parametrize("call", ["HixlCSServerRegMem", "HixlCSClientRegMem"])
def test_memory_that_cannot_be_registered_is_staged_in_order_with_a_note(launch, call):
    def rank(group):
        fail(call, 203900)
        layers = [filled(seed, MIB, device_of(group.rank)) for seed in range(4)]
        target = torch.zeros_like(layers[0])
        channel = group.create_channel(1 - group.rank, "t", memory=[group.register(target, "r")])
        for layer in layers:
            channel.put(layer, channel.remote("r"), async_op=True)
        channel.notify(0)
        channel.wait(0)
        assert holds(target, 3)
        swap(channel, group.rank, 0)
        return nic_bytes(), eventually(lambda: note_of(channel))

    for moved, note in launch(rank):
        assert moved == 0
        assert f"staged, as the NIC cannot use it: {call} failed with 203900" in note


# The last needs a new interpreter, which must import PyTorch.
@pytest.mark.parametrize(
    "cause",
    ["expandable segment", "on NPU 1", pytest.param("no libtorch_npu.so", marks=pytest.mark.soak)],
)
def test_memory_that_must_not_be_registered_is_staged_with_a_note(launch, cause):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if cause == "expandable segment":
            snapshot = torch.npu.memory_snapshot
            torch.npu.memory_snapshot = lambda: [s | {"is_expandable": True} for s in snapshot()]
        if cause == "on NPU 1":
            swap(channel, group.rank, 0)
        before, data = nic_bytes(), filled(group.rank, MIB, "npu:1")
        if group.rank == 0:
            channel.send(data)
            return eventually(lambda: note_of(channel))
        channel.recv(data)
        return holds(data, 0), nic_bytes() - before

    options = {"prefix": ["env"], "LD_PRELOAD": ""} if cause.startswith("no") else {}
    note, received = launch(rank, **options)
    assert cause in note
    assert received == (True, 0)


def test_ranks_that_exit_without_closing_leave_cann_in_order(launch):
    def rank():
        leave_all = leave.leave_all
        leave.leave_all = lambda: (leave_all(), count("objects") and os._exit(1))
        group = ranklink.init()
        swap(group.create_channel(1 - group.rank, "t"), group.rank, 0)

    launch(rank, teardown=True)


def test_a_tiled_tensor_is_refused(launch):
    def rank(group):
        plain, tiled = torch.zeros(8, device="npu"), torch.zeros(16, device="npu")
        formats = {8: 2, 16: 29}
        sys.modules["torch_npu"] = SimpleNamespace(get_npu_format=lambda t: formats[len(t)])
        with raises(ranklink.InvalidArgument, "NPU format 29; use torch_npu.npu_format_cast"):
            group.all_reduce(tiled)
        group.all_reduce(plain)

    launch(rank)
