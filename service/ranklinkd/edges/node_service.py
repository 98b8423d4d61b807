"""NodeService. Its reference is the comments in protos/ranklink/v1/node.proto."""

# ruff: noqa: N802

import os
import time
from collections.abc import AsyncIterator

import grpc

from ranklink.errors import Error, PermissionDenied
from ranklink.v1 import (
    node_pb2,
    node_pb2_grpc,
)
from ranklinkd import codec
from ranklinkd.core import events, views
from ranklinkd.core.values import Address, Caller
from ranklinkd.edges import host, page, requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.nics import Nics
from ranklinkd.edges.peer_checks import PeerChecks
from ranklinkd.edges.rpc import Context, Service, rpc
from ranklinkd.edges.watchers import Watchers
from ranklinkd.peers.handshake import RELEASE

_CHECK_SECONDS = 5.0
_LONGEST_CHECK_SECONDS = 30.0


class NodeService(Service, node_pb2_grpc.NodeServiceServicer):
    def __init__(self, driver: Driver, attach: Attach, checks: PeerChecks, nics: Nics) -> None:
        super().__init__(driver, attach)
        self._watchers = Watchers(driver, nics)
        self._nics = nics
        self._checks = checks
        self._started = time.monotonic()

    @rpc
    async def Diagnose(
        self, request: node_pb2.DiagnoseRequest, context: Context
    ) -> node_pb2.DiagnoseResponse:
        diagnose = events.Diagnose(
            viewer=self._viewer(context, request.lease),
            lease=request.lease,
            job=request.job,
            wait=page.tidy(request.wait) if request.HasField("wait") else None,
            history=request.history,
            timeout=requests.timeout("diagnose", request),
        )
        return node_pb2.DiagnoseResponse(**codec.encode(await self._driver.start_call(diagnose)))

    async def WatchEvents(
        self, request: node_pb2.WatchEventsRequest, context: Context
    ) -> AsyncIterator[node_pb2.WatchEventsResponse]:
        try:
            viewer = self._viewer(context, request.lease)
            with (
                self._pending("events", request, context),
                self._watchers.watch(viewer, request.job) as watcher,
            ):
                yield node_pb2.WatchEventsResponse()
                while response := await watcher.next():
                    yield response
        except Error as error:
            await self.abort(context, error)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")

    @rpc
    async def GetStatus(
        self, request: node_pb2.GetStatusRequest, context: Context
    ) -> node_pb2.GetStatusResponse:
        viewer = self._viewer(context, request.lease)
        fields = codec.encode(views.status(self._driver.node, viewer))
        if viewer.uid is not None:
            inventory = self._nics.inventory
            fields.update(nics=map(codec.encode, inventory.nics), nic_absence=inventory.absence)
        for rank in (rank for job in fields["jobs"] or () for rank in job["ranks"] or ()):
            rank["age"] = _age(rank.pop("started"))
        uptime = time.monotonic() - self._started
        return node_pb2.GetStatusResponse(version=RELEASE, pid=os.getpid(), uptime=uptime, **fields)

    @rpc
    async def DescribeHost(
        self, request: node_pb2.DescribeHostRequest, context: Context
    ) -> node_pb2.DescribeHostResponse:
        self._attached("describe", context)
        return host.describe(self._driver.node.name, self._served(), has_key=self._checks.has_key)

    @rpc
    async def CheckPeers(
        self, request: node_pb2.CheckPeersRequest, context: Context
    ) -> node_pb2.CheckPeersResponse:
        uid = self._attached("check", context).uid
        timeout = _CHECK_SECONDS
        if request.HasField("timeout"):
            timeout = min(requests.timeout("check", request), _LONGEST_CHECK_SECONDS)
        checks = await self._checks.run(uid, request.peers, self._served()[0].port, timeout)
        return node_pb2.CheckPeersResponse(checks=checks)

    def _attached(self, operation: str, context: Context) -> Caller:
        if caller := self._caller(context):
            return caller
        raise PermissionDenied(f"{operation}: this call needs a token; get one from attach.sock")

    def _served(self) -> list[Address]:
        listeners = self._driver.node.listeners.report()
        return [Address(each.address, each.port) for each in listeners if not each.on_demand]


def _age(started: int) -> float | None:
    if not started:
        return None
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK"), 0)
