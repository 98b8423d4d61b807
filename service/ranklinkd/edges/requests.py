"""Turns the loosely typed parts of API requests into the core's values."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, Protocol, TypeVar

from ranklink.errors import InvalidArgument
from ranklink.v1 import channel_pb2, types_pb2
from ranklinkd import codec
from ranklinkd.addresses import canonical_ip
from ranklinkd.core.values import ChannelSpec, Endpoint, Engine, Region, Transport

Choice = TypeVar("Choice", bound=StrEnum)

_DEFAULT_TIMEOUT = 120.0
_LONGEST_TIMEOUT = 365 * 24 * 3600.0
_HIGHEST_PORT = 65535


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


def _choice(parameter: str, kind: type[Choice], text: str) -> Choice | None:
    try:
        return kind(text.strip().lower()) if text else None
    except ValueError:
        expected = f"one of {', '.join(kind)}"
        raise InvalidArgument.of("create_channel", parameter, text, expected) from None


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


def regions(given: Iterable[types_pb2.Region]) -> tuple[Region, ...]:
    return tuple(codec.decode(Region, region) for region in given)


def spec(given: channel_pb2.ChannelSpec) -> ChannelSpec:
    local, remote = endpoint_pair("create_channel", given)
    return ChannelSpec(
        peer=given.peer,
        tag=given.tag,
        reuse_index=given.reuse_index,
        engine=_choice("engine", Engine, given.engine) or Engine.CPU,
        memory=regions(given.memory),
        transport=_choice("transport", Transport, given.transport),
        local=local,
        remote=remote,
        automatic=given.automatic,
    )
