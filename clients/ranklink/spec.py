"""The arguments that describe a channel, and their checks."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from ranklink import endpoint
from ranklink._base import checks
from ranklink._channels import drivers
from ranklink._channels.create_or_reuse import OPERATION, Wanted
from ranklink._lifecycle.member import Member
from ranklink.endpoint import Endpoint
from ranklink.errors import InvalidArgument, Unavailable
from ranklink.region import BaseRegion, open_registrations
from ranklink.v1 import channel_pb2

_MAX_TAG_BYTES = 191
_MAX_REUSE_INDEX = 2**32 - 1
_SUPPORTED_ENGINES = ("cpu", "cpu_ts")
_ENGINES = (*_SUPPORTED_ENGINES, "cuda", "aicpu", "aicpu_ts", "aiv", "ccu")


@dataclass(frozen=True)
class ChannelSpec:
    """One channel in `Group.create_channels`. The fields are the arguments of `create_channel`."""

    peer: int
    tag: str
    _: KW_ONLY
    reuse_index: int = 0
    engine: str = "cpu"
    memory: Iterable[BaseRegion] = ()
    transport: str | None = None
    local: Endpoint | str | None = None
    remote: Endpoint | str | None = None


def checked(member: Member, spec: object) -> Wanted:
    if not isinstance(spec, ChannelSpec):
        raise InvalidArgument.of(OPERATION, "an entry of specs", spec, "a ChannelSpec")
    engine = checks.choice(OPERATION, "engine", spec.engine, _ENGINES)
    if engine not in _SUPPORTED_ENGINES:
        raise Unavailable(
            f"{OPERATION}: this library cannot drive the {engine} engine; use cpu or cpu_ts, or "
            "ask the daemon over gRPC from a client that can"
        )
    wire = channel_pb2.ChannelSpec(
        peer=checks.integer(OPERATION, "peer", spec.peer, 0, member.job.size - 1),
        tag=checks.text(OPERATION, "tag", spec.tag, _MAX_TAG_BYTES),
        reuse_index=checks.integer(OPERATION, "reuse_index", spec.reuse_index, 0, _MAX_REUSE_INDEX),
        engine=engine,
        transport=drivers.check_name(OPERATION, "transport", spec.transport),
        local=endpoint.to_wire(OPERATION, "local", spec.local),
        remote=endpoint.to_wire(OPERATION, "remote", spec.remote),
    )
    return Wanted(wire, open_registrations(member, OPERATION, "memory", spec.memory))
