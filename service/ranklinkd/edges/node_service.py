"""NodeService. Its reference is the comments in protos/ranklink/v1/node.proto."""

# ruff: noqa: N802

import os
from collections.abc import AsyncIterator
from importlib.metadata import version

import grpc

from ranklink.errors import Error
from ranklink.v1 import (
    node_pb2,
    node_pb2_grpc,
)
from ranklinkd import codec
from ranklinkd.core import events, views
from ranklinkd.edges import page, requests
from ranklinkd.edges.attach import Attach
from ranklinkd.edges.driver import Driver
from ranklinkd.edges.rpc import Context, Service, abort, rpc
from ranklinkd.edges.watchers import Watchers

_VERSION = version("ranklink")


class NodeService(Service, node_pb2_grpc.NodeServiceServicer):
    def __init__(self, driver: Driver, attach: Attach) -> None:
        super().__init__(driver, attach)
        self._watchers = Watchers(driver)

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
            await abort(context, error)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the daemon is stopping")

    @rpc
    async def GetStatus(
        self, request: node_pb2.GetStatusRequest, context: Context
    ) -> node_pb2.GetStatusResponse:
        status = views.status(self._driver.node, self._viewer(context, request.lease))
        return node_pb2.GetStatusResponse(version=_VERSION, pid=os.getpid(), **codec.encode(status))
