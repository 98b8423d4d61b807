"""NodeService. Its reference is the comments in protos/ranklink/v1/node.proto."""

# ruff: noqa: N802

import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from ranklink.errors import PermissionDenied
from ranklink.v1 import node_pb2, timeline_pb2
from ranklinkd.core import views
from ranklinkd.core.records import events
from ranklinkd.core.records.values import Address, Caller, Viewer
from ranklinkd.core.timelines import sampler
from ranklinkd.edges.api import host_description, requests, responses
from ranklinkd.edges.api.event_watchers import Watchers
from ranklinkd.edges.api.service import Service
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.network.peer_checks import PeerChecks
from ranklinkd.edges.ranks import page
from ranklinkd.edges.ranks.attach import Attach
from ranklinkd.edges.rpc.calls import Call, Calls
from ranklinkd.edges.runtime.runner import Stopping
from ranklinkd.peers.handshake import RELEASE
from ranklinkd.wire import codec, pieces

_CHECK_SECONDS = 5.0
_MAX_CHECK_SECONDS = 30.0


class NodeService(Service):
    def __init__(self, calls: Calls, attach: Attach, checks: PeerChecks, nics: RdmaNics) -> None:
        super().__init__(calls, attach)
        self._watchers = Watchers(calls.runner, nics)
        self._nics = nics
        self._checks = checks
        self._started = time.monotonic()

    async def Diagnose(self, request: node_pb2.DiagnoseRequest, call: Call) -> list[bytes]:
        diagnose = events.Diagnose(
            viewer=self._viewer(call, request.lease),
            lease=request.lease,
            job=request.job,
            wait=page.sanitize(request.wait) if request.HasField("wait") else None,
            history=request.history,
            timeout=requests.timeout("diagnose", request),
        )
        diagnosis = await self._runner.start_call(diagnose)
        return responses.charge(
            call, await call.run(codec.pack(node_pb2.DiagnoseResponse, diagnosis))
        )

    async def MeasureJob(self, request: timeline_pb2.MeasureJobRequest, call: Call) -> list[bytes]:
        return await self._sample(request, call, timeline_pb2.MeasureJobResponse)

    async def TraceJob(self, request: timeline_pb2.TraceJobRequest, call: Call) -> list[bytes]:
        return await self._sample(request, call, timeline_pb2.TraceJobResponse)

    async def _sample(
        self,
        request: timeline_pb2.MeasureJobRequest | timeline_pb2.TraceJobRequest,
        call: Call,
        response: type[timeline_pb2.MeasureJobResponse | timeline_pb2.TraceJobResponse],
    ) -> list[bytes]:
        viewer = self._viewer(call, request.lease)
        call.hold(sampler.MEMORY_BYTES)
        is_trace = response is timeline_pb2.TraceJobResponse
        command = events.SampleJob(viewer, request.job, request.seconds, is_trace)
        sample = await self._runner.start_call(command)
        return responses.charge(call, await call.run(codec.pack(response, sample)))

    async def WatchEvents(
        self,
        request: node_pb2.WatchEventsRequest,
        call: Call,
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        with self._watchers.watch(self._viewer(call, request.lease), request.job) as watcher:
            await write(b"")
            while await watcher.wait():
                response = await call.run(watcher.take())
                await write(response)
        raise Stopping

    async def GetStatus(self, request: node_pb2.GetStatusRequest, call: Call) -> list[bytes]:
        return await call.run(self._status(call, self._viewer(call, request.lease)))

    def _status(self, call: Call, viewer: Viewer) -> responses.Answer:
        status = yield from views.status(self._runner.node, viewer)
        fields = codec.encode(replace(status, jobs=()))
        if viewer.uid is not None:
            inventory = self._nics.inventory
            fields.update(nics=map(codec.encode, inventory.nics), nic_absence=inventory.absence)
        uptime = time.monotonic() - self._started
        head = node_pb2.GetStatusResponse(version=RELEASE, pid=os.getpid(), uptime=uptime, **fields)
        made = [head.SerializeToString()]
        for job in status.jobs:
            listed = node_pb2.JobStatus(**codec.encode(replace(job, ranks=())))
            for rank in map(codec.encode, job.ranks):
                listed.ranks.add(age=_age(rank.pop("started")), **rank)
                yield
            made += pieces.enclose(head.JOBS_FIELD_NUMBER, [listed.SerializeToString()])
        return responses.charge(call, made)

    async def DescribeHost(
        self, request: node_pb2.DescribeHostRequest, call: Call
    ) -> node_pb2.DescribeHostResponse:
        self._attached("describe", call)
        return host_description.describe(
            self._runner.node.name, self._served(), has_key=self._checks.has_key
        )

    async def CheckPeers(
        self, request: node_pb2.CheckPeersRequest, call: Call
    ) -> node_pb2.CheckPeersResponse:
        uid = self._attached("check", call).uid
        timeout = _CHECK_SECONDS
        if request.HasField("timeout"):
            timeout = min(requests.timeout("check", request), _MAX_CHECK_SECONDS)
        viewer = self._viewer(call, "") if request.summaries else None
        checks = await self._checks.run(uid, request.peers, self._served()[0].port, timeout, viewer)
        return node_pb2.CheckPeersResponse(checks=checks)

    def _attached(self, operation: str, call: Call) -> Caller:
        if caller := self._caller(call):
            return caller
        raise PermissionDenied(f"{operation}: this call needs a token; get one from attach.sock")

    def _served(self) -> list[Address]:
        listeners = self._runner.node.listeners.report()
        return [Address(each.address, each.port) for each in listeners if not each.on_demand]


def _age(started: int) -> float | None:
    if not started:
        return None
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK"), 0)
