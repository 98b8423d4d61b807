"""Turns the loosely typed parts of API requests into the core's values."""

from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Literal, Protocol, TypeVar

from ranklink.errors import Error, InvalidArgument
from ranklink.v1 import channel_pb2, job_pb2, types_pb2
from ranklinkd import codec
from ranklinkd.addresses import canonical_ip
from ranklinkd.core.events import HeldChannel
from ranklinkd.core.limits import NOTE_CHARACTERS
from ranklinkd.core.rdma_routes import MOST_PATHS
from ranklinkd.core.values import (
    ChannelSpec,
    Endpoint,
    Engine,
    Narrowing,
    Path,
    Queues,
    Region,
    Roster,
    Transport,
)
from ranklinkd.core.wording import MOST_RANKS

Choice = TypeVar("Choice", bound=StrEnum)

_DEFAULT_TIMEOUT = 120.0
_LONGEST_TIMEOUT = 365 * 24 * 3600.0
_DEFAULT_LEASE_TTL = 60.0
_LONGEST_LEASE_TTL = 3600
_HIGHEST_PORT = 65535
_GID_BYTES = 16
_MOST_QUEUE_PAIRS = 32


class Timed(Protocol):
    timeout: float

    def HasField(self, field_name: Literal["timeout"]) -> bool: ...  # noqa: N802


def timeout(operation: str, request: Timed) -> float:
    if not request.HasField("timeout"):
        return _DEFAULT_TIMEOUT
    if not request.timeout >= 0:
        expected = "a number of seconds, 0 or more"
        raise InvalidArgument.of(operation, "timeout", request.timeout, expected)
    return min(request.timeout, _LONGEST_TIMEOUT)


def lease_ttl(operation: str, request: job_pb2.JoinRequest | job_pb2.RestoreRequest) -> float:
    if not request.HasField("lease_ttl"):
        return _DEFAULT_LEASE_TTL
    if not 1 <= request.lease_ttl <= _LONGEST_LEASE_TTL:
        expected = f"1 to {_LONGEST_LEASE_TTL} seconds"
        raise InvalidArgument.of(operation, "lease_ttl", request.lease_ttl, expected)
    return request.lease_ttl


def fault(given: types_pb2.Fault) -> Error:
    del given.ranks[MOST_RANKS:]
    return Error.from_fault(given)


def roster(given: types_pb2.Roster) -> Roster:
    for site in given.sites:
        for each in site.endpoints:
            endpoint("restore", "an endpoint", each)
    for member in given.members:
        if member.host_port > _HIGHEST_PORT:
            raise InvalidArgument.of("restore", "host_port", member.host_port, "a port")
        for interface in member.interfaces:
            if not interface.is_absent:
                endpoint("restore", "an endpoint", interface.endpoint)
    return codec.decode(Roster, given)


def narrowing(request: job_pb2.JoinRequest) -> Narrowing:
    text = request.host_address.strip()
    address = canonical_ip(text) if text else ""
    if address is None:
        raise InvalidArgument.of("join", "host_address", request.host_address, "an IP address")
    return Narrowing(
        address.partition("%")[0], request.interfaces.strip(), request.family.strip().lower()
    )


def _held_endpoint(parameter: str, given: types_pb2.Endpoint) -> Endpoint:
    return endpoint("restore", parameter, given)._replace(die=given.die, bandwidth=given.bandwidth)


def held_channel(given: types_pb2.Channel) -> HeldChannel:
    engine = choice("create_channel", "engine", Engine, given.engine) or Engine.CPU
    memory = regions(given.local_regions)
    return HeldChannel(
        id=given.id,
        spec=ChannelSpec(
            given.peer, given.tag, given.reuse_index, engine, memory, automatic=given.automatic
        ),
        transport=choice("create_channel", "transport", Transport, given.transport)
        or Transport.TCP,
        local=_held_endpoint("local", given.local),
        remote=_held_endpoint("remote", given.remote),
        local_version=given.local_version,
        remote_regions=regions(given.remote_regions),
        data_path=given.data_path,
        note=given.note[:NOTE_CHARACTERS],
        paths=tuple(codec.decode(Path, path) for path in given.paths[: MOST_PATHS + 1]),
    )


def queues(given: Sequence[types_pb2.Queues]) -> tuple[Queues, ...]:
    """What a peer's rank could not take becomes a refusal."""
    return tuple(map(_queues, given[:MOST_PATHS]))


def _queues(given: types_pb2.Queues) -> Queues:
    if given.refusal:
        return Queues(refusal=given.refusal[:NOTE_CHARACTERS])
    is_sound = (
        len(given.gid) == _GID_BYTES
        and 0 < len(given.numbers) <= _MOST_QUEUE_PAIRS
        and max(given.lid, given.mtu, given.reads) < 1 << 16
    )
    return codec.decode(Queues, given) if is_sound else Queues(refusal="its answer is malformed")


def choice(operation: str, parameter: str, kind: type[Choice], text: str) -> Choice | None:
    try:
        return kind(text.strip().lower()) if text else None
    except ValueError:
        expected = f"one of {', '.join(kind)}"
        raise InvalidArgument.of(operation, parameter, text, expected) from None


def endpoint(operation: str, parameter: str, given: types_pb2.Endpoint) -> Endpoint:
    address = canonical_ip(given.address.strip())
    if address is None:
        raise InvalidArgument.of(operation, parameter, given.address, "an IP address")
    if given.port > _HIGHEST_PORT:
        expected = f"at most {_HIGHEST_PORT}"
        raise InvalidArgument.of(operation, f"the port of {parameter}", given.port, expected)
    return Endpoint(
        address, given.port, given.protocol.lower() or "tcp", given.location.lower() or "host"
    )


def endpoint_pair(
    operation: str, request: channel_pb2.ChannelSpec | channel_pb2.CloseEndpointPairRequest
) -> tuple[Endpoint | None, Endpoint | None]:
    return (
        endpoint(operation, "local", request.local) if request.HasField("local") else None,
        endpoint(operation, "remote", request.remote) if request.HasField("remote") else None,
    )


def regions(given: Sequence[types_pb2.Region]) -> tuple[Region, ...]:
    return tuple(codec.decode(Region, region) for region in given) if given else ()


def spec(given: channel_pb2.ChannelSpec) -> ChannelSpec:
    engine, transport = _choices(given.engine, given.transport)
    local, remote = endpoint_pair("create_channel", given)
    names = given.peer, given.tag, given.reuse_index, engine
    return ChannelSpec(*names, regions(given.memory), transport, local, remote, given.automatic)


# The specs of a batch mostly make the same ones.
@lru_cache(1)
def _choices(engine: str, transport: str) -> tuple[Engine, Transport | None]:
    return (
        choice("create_channel", "engine", Engine, engine) or Engine.CPU,
        choice("create_channel", "transport", Transport, transport),
    )
