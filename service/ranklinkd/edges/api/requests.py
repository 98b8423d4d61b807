"""Turns the loosely typed parts of API requests into the core's values."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Literal, Protocol

from google.protobuf.message import Message

from ranklink import nic_filter
from ranklink.errors import Error, InvalidArgument
from ranklink.v1 import channel_pb2, job_pb2, types_pb2
from ranklinkd.addresses import MAX_PORT, canonical_ip
from ranklinkd.core.limits import ID_BYTES, ITEM_BYTES, NOTE_CHARACTERS
from ranklinkd.core.records.events import CastVote, HeldChannel, MemoryUpdate, Restore
from ranklinkd.core.records.values import (
    AddressFilter,
    Caller,
    ChannelSpec,
    Endpoint,
    Engine,
    Path,
    RdmaOptions,
    Region,
    Roster,
)
from ranklinkd.core.records.votes import Proposal
from ranklinkd.core.routing.rdma_ports import MAX_PATHS
from ranklinkd.core.transports.registry import DRIVERS
from ranklinkd.core.wording import MAX_RANKS
from ranklinkd.core.work import Steps, chunks
from ranklinkd.wire import codec

_DEVICE_NAME_LENGTH = 64
_DEFAULT_TIMEOUT = 120.0
_MAX_TIMEOUT = 365 * 24 * 3600.0
_DEFAULT_LEASE_TTL = 60.0
_MAX_LEASE_TTL = 3600
_SPECS_PER_STEP = 16


class Timed(Protocol):
    timeout: float

    def HasField(self, field_name: Literal["timeout"]) -> bool: ...  # noqa: N802


def timeout(operation: str, request: Timed) -> float:
    if not request.HasField("timeout"):
        return _DEFAULT_TIMEOUT
    if not request.timeout >= 0:
        expected = "a number of seconds, 0 or more"
        raise InvalidArgument.of(operation, "timeout", request.timeout, expected)
    return min(request.timeout, _MAX_TIMEOUT)


def lease_ttl(operation: str, request: job_pb2.JoinRequest | job_pb2.RestoreRequest) -> float:
    if not request.HasField("lease_ttl"):
        return _DEFAULT_LEASE_TTL
    if not 1 <= request.lease_ttl <= _MAX_LEASE_TTL:
        expected = f"1 to {_MAX_LEASE_TTL} seconds"
        raise InvalidArgument.of(operation, "lease_ttl", request.lease_ttl, expected)
    return request.lease_ttl


def fault(given: types_pb2.Fault) -> Error:
    del given.ranks[MAX_RANKS:]
    return Error.from_fault(given)


def vote(request: job_pb2.VoteRequest) -> CastVote:
    if not (proposal := _choice("vote", "proposal", list(Proposal), request.proposal)):
        raise InvalidArgument.of("vote", "proposal", "", f"one of {', '.join(Proposal)}")
    return CastVote(
        request.lease,
        request.round,
        request.decision[:ID_BYTES],
        Proposal(proposal),
        timeout(proposal, request),
        request.flag,
        *(tuple(ranks[:]) for ranks in (request.exclude, request.absent, request.broken)),
    )


def restore(
    request: job_pb2.RestoreRequest, caller: Caller | None, max_node_ranks: int
) -> Steps[Restore]:
    ttl = lease_ttl("restore", request)
    roster = yield from codec.unpack(Roster, request.roster)
    nbytes = yield from _check_roster(roster, max_node_ranks)
    # The roster's text is held twice: as values, and serialized for other nodes.
    nbytes += 2 * (yield from _size(request.roster.sites))
    nbytes += 2 * (yield from _size(request.roster.members))
    channels, departures = [], []
    for channel in request.channels:
        channels.append((yield from _held_channel(channel)))
        yield
    for gone in request.departures:
        departures.append((gone.rank, fault(gone.fault)))
        yield
    names = request.lease, roster, request.rank, request.secret
    return Restore(caller, *names, tuple(channels), tuple(departures), ttl, nbytes)


def _size(messages: Sequence[Message]) -> Steps[int]:
    size = 0
    for chunk in chunks(messages):
        size += sum(message.ByteSize() for message in chunk)
        yield
    return size


def _check_roster(roster: Roster, max_node_ranks: int) -> Steps[int]:
    """Returns the memory that its items take. It is checked because other nodes will trust it."""
    items, per_site = 0, Counter[int]()
    for site in roster.sites:
        items += 1 + len(site.endpoints) + len(site.subnets) + len(site.rdma)
        for each in site.endpoints:
            _address("restore", "an endpoint", each)
            yield
        yield
    for member in roster.members:
        items += 1 + len(member.hosts)
        per_site[member.site] += 1
        if per_site[member.site] > max_node_ranks:
            expected = f"at most {max_node_ranks}, which is the daemon's max_ranks_per_user"
            raise InvalidArgument.of("restore", "a node's ranks", per_site[member.site], expected)
        if member.host_port > MAX_PORT:
            raise InvalidArgument.of("restore", "host_port", member.host_port, "a port")
        for interface in member.interfaces:
            items += 2 + len(interface.backups)
            if not interface.is_absent:
                _address("restore", "an endpoint", interface.endpoint)
            yield
        yield
    return items * ITEM_BYTES


def address_filter(request: job_pb2.JoinRequest) -> AddressFilter:
    text = request.host_address.strip()
    address = canonical_ip(text) if text else ""
    if address is None:
        raise InvalidArgument.of("join", "host_address", request.host_address, "an IP address")
    names = request.interfaces.strip(), request.family.strip().lower()
    nccl = request.nccl_interfaces.strip()
    if len(nccl) > nic_filter.MAX_LENGTH:
        expected = f"up to {nic_filter.MAX_LENGTH} characters"
        raise InvalidArgument.of("join", "nccl_interfaces", nccl, expected)
    return AddressFilter(address.partition("%")[0], *names, nccl)


def rdma_options(request: job_pb2.JoinRequest) -> RdmaOptions | None:
    if not request.HasField("rdma"):
        return None
    devices, nearest = request.rdma.devices, request.rdma.nearest
    if len(nearest) > nic_filter.MAX_NEAREST or any(len(n) > _DEVICE_NAME_LENGTH for n in nearest):
        expected = f"up to {nic_filter.MAX_NEAREST} device names"
        raise InvalidArgument.of(
            "join", "rdma.nearest", nearest[: nic_filter.MAX_NEAREST + 1], expected
        )
    is_taken_as_it_is = request.rdma.devices_from_nccl and len(devices) <= nic_filter.MAX_LENGTH
    if devices and not is_taken_as_it_is:
        try:
            devices = str(nic_filter.NicFilter.parse(devices))
        except ValueError:
            raise InvalidArgument.of("join", "rdma.devices", devices, nic_filter.EXPECTED) from None
    return replace(codec.decode(RdmaOptions, request.rdma), devices=devices)


def _held_endpoint(parameter: str, given: types_pb2.Endpoint) -> Endpoint:
    return endpoint("restore", parameter, given)._replace(die=given.die, bandwidth=given.bandwidth)


def _held_channel(given: types_pb2.Channel) -> Steps[HeldChannel]:
    engine, transport = _choices(given.engine, given.transport)
    memory = yield from codec.unpack_all(Region, given.local_regions)
    remote_regions = yield from codec.unpack_all(Region, given.remote_regions)
    paths = given.paths[: MAX_PATHS + 1]
    if (size := max((path.ByteSize() for path in paths), default=0)) > ID_BYTES:
        raise InvalidArgument.of("restore", "a path's size", size, f"at most {ID_BYTES} bytes")
    held_paths = [codec.decode(Path, path) for path in paths]
    heals = given.heals and bool(paths)
    # These are dialled and listened on.
    for index, path in enumerate(paths if heals else ()):
        local, remote = _held_endpoint("local", path.local), _held_endpoint("remote", path.remote)
        held_paths[index] = held_paths[index]._replace(local=local, remote=remote)
    return HeldChannel(
        id=given.id,
        spec=ChannelSpec(
            given.peer, given.tag, given.reuse_index, engine, memory, automatic=given.automatic
        ),
        transport=transport or "tcp",
        local=_held_endpoint("local", given.local),
        remote=_held_endpoint("remote", given.remote),
        local_version=given.local_version,
        remote_regions=remote_regions,
        data_path=given.data_path,
        note=given.note[:NOTE_CHARACTERS],
        paths=tuple(held_paths),
        heals=heals,
        encrypted=given.encrypted,
    )


def engine_of(operation: str, text: str) -> Engine:
    return Engine(_choice(operation, "engine", list(Engine), text) or Engine.CPU)


def _choice(operation: str, parameter: str, choices: Collection[str], text: str) -> str | None:
    if text and text.strip().lower() not in choices:
        raise InvalidArgument.of(operation, parameter, text, f"one of {', '.join(choices)}")
    return text.strip().lower() or None


def endpoint(operation: str, parameter: str, given: types_pb2.Endpoint) -> Endpoint:
    protocol, location = given.protocol.lower() or "tcp", given.location.lower() or "host"
    return Endpoint(_address(operation, parameter, given), given.port, protocol, location)


def _address(operation: str, parameter: str, given: types_pb2.Endpoint | Endpoint) -> str:
    """Checks the whole endpoint, and returns its address in canonical form."""
    if (size := len(given.address) + len(given.protocol) + len(given.location)) > ID_BYTES:
        expected = f"at most {ID_BYTES} bytes"
        raise InvalidArgument.of(operation, f"the size of {parameter}", size, expected)
    address = _canonical_ip(given.address.strip())
    if address is None:
        raise InvalidArgument.of(operation, parameter, given.address, "an IP address")
    if given.port > MAX_PORT:
        expected = f"at most {MAX_PORT}"
        raise InvalidArgument.of(operation, f"the port of {parameter}", given.port, expected)
    return address


# A rank's channels mostly repeat a few addresses.
_canonical_ip = lru_cache(64)(canonical_ip)


def endpoint_pair(
    operation: str, request: channel_pb2.ChannelSpec | channel_pb2.CloseEndpointPairRequest
) -> tuple[Endpoint | None, Endpoint | None]:
    return (
        endpoint(operation, "local", request.local) if request.HasField("local") else None,
        endpoint(operation, "remote", request.remote) if request.HasField("remote") else None,
    )


def specs(batch: Sequence[channel_pb2.ChannelSpec]) -> Steps[tuple[ChannelSpec, ...]]:
    made = []
    for chunk in chunks(batch, _SPECS_PER_STEP):
        for given in chunk:
            engine, transport = _choices(given.engine, given.transport)
            local, remote = endpoint_pair("create_channel", given)
            memory = (yield from codec.unpack_all(Region, given.memory)) if given.memory else ()
            names = given.peer, given.tag, given.reuse_index, engine
            made.append(ChannelSpec(*names, memory, transport, local, remote, given.automatic))
        yield
    return tuple(made)


def updates(batch: Sequence[channel_pb2.MemoryUpdate]) -> Steps[tuple[MemoryUpdate, ...]]:
    made = []
    for given in batch:
        made.append((yield from codec.unpack(MemoryUpdate, given)))
        yield
    return tuple(made)


# The specs of a batch mostly name the same engine and transport.
@lru_cache(1)
def _choices(engine: str, transport: str) -> tuple[Engine, str | None]:
    operation = "create_channel"
    return engine_of(operation, engine), _choice(operation, "transport", DRIVERS, transport)
