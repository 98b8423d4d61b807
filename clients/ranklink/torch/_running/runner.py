"""Starts a process group's collectives and messages, and makes the Work for each."""

import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist

from ranklink._async.steps import poll, run
from ranklink.group import Group
from ranklink.torch import _errors
from ranklink.torch._calls import debugging, dispatcher
from ranklink.torch._calls.collectives import Call, Step, only
from ranklink.torch._calls.operations import Operation
from ranklink.torch._calls.streams import Streams
from ranklink.torch._calls.tensors import Tensors, bump_versions
from ranklink.torch._compiler import untraced
from ranklink.torch._running import futures
from ranklink.torch._running.loopback import Loopback
from ranklink.torch._running.queued import Queued
from ranklink.torch._running.work import AsyncWork, Work

_C = torch._C._distributed_c10d


@untraced
class Runner:
    def __init__(self, group: Group, seconds: float, *, has_first_release: bool) -> None:
        self.group = group
        self.seconds = seconds
        self.sequence_number = 0
        self._has_first_release = has_first_release
        self._callbacks = futures.CallbackThread()
        self._loopback = Loopback(group.rank)
        self._coalescing: list[Work] | None = None
        self._writing_back: dict[Work, None] = {}
        self._monitored_barriers = count()
        is_debugging = dist.get_debug_level() == dist.DebugLevel.DETAIL
        self._compares_calls = is_debugging and not has_first_release

    # Collectives.

    def start(self, operation: Operation, options: Any, *operands: Any) -> Work:
        if self._compares_calls:
            self._compare(operation, options, operands)
        self.sequence_number += 1
        call = Call(self.group, options, self._has_first_release)
        with _errors.translated:
            steps = list(operation.collective(call, *operands))
            if not operation.arity:
                # As on Gloo, the results of earlier collectives are in place after a barrier.
                for earlier in list(self._writing_back):
                    call.on_success(earlier.exception)
            if operation.version_bumps != "never":
                times = self.group.size if operation.version_bumps == "per rank" else 1
                call.on_success(partial(bump_versions, call.results * times))
            # Before PyTorch 2.7, most options do not say, and the caller waits for the Work.
            is_async = getattr(options, "asyncOp", True)
            if not (is_async and call.writes_back):
                return self._run(steps, call, is_async)
            return self._run_and_remember(steps, call)

    def _run_and_remember(self, steps: list[Step], call: Call) -> Work:
        """Keeps the Work until it has written its results back, in case nobody waits for it."""
        for earlier in list(islice(self._writing_back, 2)):
            if earlier.is_completed():
                self._writing_back.pop(earlier, None)
        work = self._run(steps, call, is_async=True)
        self._writing_back[work] = None
        call.on_success(partial(self._writing_back.pop, work, None))
        return work

    def _compare(self, operation: Operation, options: Any, operands: Sequence[Any]) -> None:
        description = operation.collective.__name__
        if operation.arity == 1:
            tensors = dispatcher.tensors_in(operands)
            description += f" on {[(list(each.shape), each.dtype) for each in tensors]}"
        call = Call(self.group, options, self._has_first_release)
        with _errors.translated:
            self._run(list(debugging.compare_calls(call, description)), call, is_async=False)

    def _run(self, steps: list[Step], call: Call, is_async: bool) -> Work:
        # PyTorch's "unset" is negative.
        seconds = call.options.timeout.total_seconds()
        seconds = seconds if seconds > 0 else self.seconds
        is_queued = not self._callbacks.is_idle() or (is_async and call.has_blocking_step)
        if is_queued:
            transfers = [self._queue(step, call.streams, seconds) for step in steps]
        else:
            works = [start(*rest, timeout=seconds, async_op=is_async) for start, *rest in steps]
            transfers = [work._operation for work in works if work]
        work = (AsyncWork if is_async else Work)(transfers, [call], seconds, self._callbacks.submit)
        if is_async:
            return self._track(work)
        work.wait() if is_queued else call.finish()
        return work

    def _queue(self, step: Step, streams: Streams, seconds: float) -> Queued:
        start = partial(step[0], *step[1:], timeout=seconds, async_op=True)
        queued = Queued(self.group._communicator, lambda: start()._operation, streams)
        self._callbacks.submit(queued.start)
        return queued

    def _track(self, work: Work) -> Work:
        if self._coalescing is not None:
            self._coalescing.append(work)
        if _C._allow_inflight_collective_as_graph_input():
            work.register()
        return work

    def monitored_barrier(self, timeout: timedelta | None, *, wait_all_ranks: bool) -> None:
        seconds = timeout.total_seconds() if timeout else self.seconds
        number = next(self._monitored_barriers)
        with _errors.translated:
            debugging.monitored_barrier(
                self.group, number, seconds, self.seconds, wait_all_ranks=wait_all_ranks
            )

    def start_coalescing(self) -> None:
        self._coalescing = []

    def end_coalescing(self) -> Work:
        works, self._coalescing = self._coalescing or [], None
        return Work.of_all(works, self.seconds, self._callbacks.submit)

    # Messages.

    def send(self, tensors: Any, peer: int, tag: int) -> Work:
        tensor, lent = only("send", tensors), Tensors()
        lent.add_result(tensor)
        if peer == self.group.rank:
            self._loopback.send(tensor, lent.streams, tag)
            return self._message_work([], lent)
        return self._message_work([self.group.isend(lent.read(tensor), peer, tag)._operation], lent)

    def recv(self, tensors: Any, peer: int | None, tag: int) -> Work:
        tensor, lent = only("recv", tensors), Tensors()
        if peer == self.group.rank:
            lent.add_result(tensor)
            return self._message_work([self._loopback.receive(tensor, lent.streams, tag)], lent)
        receive = self.group.irecv(lent.write(tensor), peer, tag)
        return self._message_work([receive._operation], lent)

    def _message_work(self, transfers: list[Any], tensors: Tensors) -> Work:
        # Messages end in any order, so each future has a thread.
        return self._track(AsyncWork(transfers, [tensors], self.seconds, futures.start))

    # Ending.

    def start_queued(self) -> None:
        run(poll(self._callbacks.is_idle, time.monotonic() + self.seconds))

    def close(self) -> None:
        while self._writing_back:
            self._writing_back.popitem()[0].exception()
        self._loopback.close()
        self._callbacks.close()
