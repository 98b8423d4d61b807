"""The simulated accelerator must punish the mistakes that a real one does."""

import copy
import ctypes
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.devices import accelerator


@pytest.fixture
def run(launch):
    return lambda function: launch(function, 1)


def full(value, count=1024):
    return torch.full((count,), value, dtype=torch.int32, device="sim")


def pinned(count=1024):
    return torch.zeros(count, dtype=torch.int32, pin_memory=True)


@pytest.mark.parametrize("access", [ctypes.string_at, lambda at, n: ctypes.memset(at, 0, n)])
def test_host_code_that_touches_device_memory_crashes(launch, access):
    def main():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        tensor = full(1)
        access(tensor.data_ptr(), 4)

    assert launch.start(main, 1).ranks[0].process.wait() == -signal.SIGSEGV


def test_a_missing_wait_gives_stale_bytes(run):
    def main():
        tensor, early, late = full(1), pinned(), pinned()
        current, hasty, patient = torch.sim.current_stream(), torch.Stream(), torch.Stream()
        current.synchronize()
        with accelerator.held():
            tensor.add_(1).mul_(3)
            ready = current.record_event()
            patient.wait_event(ready)
            for stream, out in ((hasty, early), (patient, late)):
                with stream:
                    out.copy_(tensor, non_blocking=True)
            hasty.synchronize()
            assert [ready.query(), current.query(), patient.query()] == [False] * 3
            assert set(late.tolist()) == {0}
        patient.synchronize()
        assert ready.query()
        assert (set(early.tolist()), set(late.tolist())) == ({1}, {6})
        assert [accelerator.copies_on(each) for each in (current, hasty, patient)] == [0, 1, 1]
        assert accelerator.counters().device_synchronizations == 0

    run(main)


def test_a_copy_with_pageable_memory_waits_for_its_stream_without_the_gil(run):
    def main():
        tensor, out = full(1), torch.zeros(1024, dtype=torch.int32)
        assert (out.is_pinned(), pinned()[3:].is_pinned()) == (False, True)
        with ThreadPoolExecutor(1) as pool:
            with accelerator.held():
                tensor.fill_(2)
                copying = pool.submit(out.copy_, tensor, non_blocking=True)
                with pytest.raises(TimeoutError):
                    copying.result(0.02)
            assert set(copying.result().tolist()) == {2}

    run(main)


@pytest.mark.parametrize(("recorded", "seen"), [(False, 2), (True, 1)])
def test_freed_memory_is_reused_at_once_unless_its_stream_was_recorded(run, recorded, seen):
    def main():
        tensor, out, side = full(1), pinned(), torch.Stream()
        address = tensor.data_ptr()
        side.wait_stream(torch.sim.current_stream())
        with side:
            release = accelerator.hold()
            out.copy_(tensor, non_blocking=True)
        if recorded:
            tensor.record_stream(side)
        del tensor
        other = full(2)
        torch.sim.current_stream().synchronize()
        release()
        side.synchronize()
        assert set(out.tolist()) == {seen}
        del other
        assert full(3).data_ptr() == address
        assert accelerator.counters().record_stream_calls == recorded

    run(main)


def test_each_thread_has_its_own_device_and_streams(run):
    def main():
        def where():
            return full(0).device.index, torch.accelerator.current_stream().stream_id

        first = full(7)
        torch.accelerator.set_stream(torch.Stream("sim:1"))
        assert where() == (1, 1)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(where).result() == (0, 0)
        assert set(first.to("sim:1").tolist()) == {7}
        with pytest.raises(RuntimeError, match="same device"):
            first + full(1)

    run(main)


def test_slices_share_segments_which_outlive_them(run):
    def main():
        tensors = [full(n) for n in range(3)]
        (segment,) = torch.sim.memory_snapshot()
        assert segment["total_size"] == 2 << 20
        assert [t.data_ptr() - segment["address"] for t in tensors] == [0, 4096, 8192]
        tensors[1].untyped_storage().resize_(0)
        assert torch.accelerator.memory_allocated() == 8192
        tensors[1].untyped_storage().resize_(4096)
        assert set(tensors[1].fill_(5).tolist()) == {5}
        tensors.clear()
        assert torch.sim.memory_snapshot() == [segment]
        torch.accelerator.empty_cache()
        assert torch.sim.memory_snapshot() == []

    run(main)


def test_a_throttled_engine_serves_all_streams_in_turn(run):
    def main():
        tensor, outs, streams = full(1), [pinned(), pinned()], [torch.Stream(), torch.Stream()]
        accelerator.throttle(4096 / 0.02)
        start = time.monotonic()
        for stream, out in zip(streams, outs, strict=True):
            with stream:
                out.copy_(tensor, non_blocking=True)
        torch.accelerator.synchronize()
        assert time.monotonic() - start >= 0.039
        counted = accelerator.counters()
        assert (counted.bytes_to_host, counted.pinned_bytes) == (8192, 8192)
        assert counted.device_synchronizations == 1

    run(main)


def test_injected_failures(run):
    def main():
        tensor = full(1)
        accelerator.limit_memory(device=4096, pinned=0)
        with pytest.raises(torch.OutOfMemoryError):
            full(1)
        with pytest.raises(torch.AcceleratorError, match="out of memory"):
            pinned()
        accelerator.limit_memory()
        accelerator.fail_copy("to_host", after=1)
        tensor.cpu()
        with pytest.raises(torch.AcceleratorError, match="a copy failed"):
            tensor.cpu()
        accelerator.fail_copy("to_device", sticky=True)
        with accelerator.held():
            tensor.copy_(pinned(), non_blocking=True)
            done = torch.sim.current_stream().record_event()
            assert not done.query()
        for call in (done.synchronize, done.query, tensor.cpu, tensor.zero_):
            with pytest.raises(torch.AcceleratorError, match="a copy failed"):
                call()
        assert torch.ones(2, device="sim:1").tolist() == [1, 1]

    run(main)


def test_a_model_trains_as_on_the_cpu(run):
    def main():
        accelerator.lag(0.001)
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(
            nn.Embedding(9, 8),
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
            nn.Conv1d(5, 5, 3),
            nn.BatchNorm1d(5),
            nn.Flatten(),
            nn.Linear(30, 9),
        )
        tokens, labels = torch.randint(9, (4, 5)), torch.randint(9, (4,))

        def train(model, device):
            optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1, momentum=0.9)
            for _ in range(2):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(tokens.to(device)), labels.to(device)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            return {name: value.cpu() for name, value in model.state_dict().items()}

        torch.testing.assert_close(train(copy.deepcopy(model), "sim"), train(model, "cpu"))

    run(main)
