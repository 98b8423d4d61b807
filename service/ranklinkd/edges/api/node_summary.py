"""This node's row in `ranklink status --peer`."""

import hmac
from dataclasses import dataclass, replace
from hashlib import sha256

from ranklink.v1.node_pb2 import JobStatus, NicStatus, NodeSummary, Totals
from ranklinkd.core import views
from ranklinkd.core.records.values import Viewer
from ranklinkd.core.work import Steps
from ranklinkd.edges.api import host_description
from ranklinkd.edges.host.rdma_nics import RdmaNics
from ranklinkd.edges.monitoring.health import Health
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.wire import codec

_MAX_JOBS = 32
_FINGERPRINT_BYTES = 8


@dataclass(eq=False, repr=False)
class NodeSummaries:
    _runner: Runner
    _policy: Policy
    _health: Health
    _nics: RdmaNics

    async def summarize(self, viewer: Viewer) -> NodeSummary:
        return await self._runner.scheduler.start(self, None, self._summary(viewer))

    def _summary(self, viewer: Viewer) -> Steps[NodeSummary]:
        status = yield from views.status(self._runner.node, viewer)
        jobs = sorted(status.jobs, key=lambda job: not job.stalled)[:_MAX_JOBS]
        return NodeSummary(
            key_fingerprints=map(_fingerprint, self._policy.identity.keys),
            problems=self._health.problems,
            warnings=self._health.warnings(),
            totals=Totals(**codec.encode(status.totals)),
            jobs=[JobStatus(**codec.encode(replace(job, ranks=(), notes=()))) for job in jobs],
            nics=[NicStatus(**codec.encode(nic)) for nic in self._nics.inventory.nics],
            interfaces=host_description.interfaces_of(self._policy.served),
        )


def _fingerprint(key: bytes) -> str:
    return hmac.digest(key, b"ranklink key fingerprint", sha256)[:_FINGERPRINT_BYTES].hex()
