"""Creating and destroying channels."""

import time
from collections.abc import Iterable, Sequence

from ranklink import _checks, _faults, _memory, endpoint
from ranklink._daemon import daemon_down
from ranklink._end import End, Registration
from ranklink._member import Member
from ranklink._steps import Steps, poll
from ranklink.errors import Error, InvalidArgument, StaleHandle, Unavailable
from ranklink.region import open_registrations
from ranklink.spec import ChannelSpec
from ranklink.v1 import channel_pb2 as pb
from ranklink.v1 import types_pb2

_OPERATION = "create_channel"
_LONGEST_TAG = 191
_HIGHEST_INDEX = 2**32 - 1
_DRIVEN = ("cpu", "cpu_ts")
_ENGINES = (*_DRIVEN, "cuda", "aicpu", "aicpu_ts", "aiv", "ccu")
# A channel's descriptors are sent before the answer that names it.
_ARRIVAL_GRACE = 1.0


def create(
    member: Member, specs: Iterable[ChannelSpec], timeout: float | None
) -> Steps[list[tuple[End, bool]]]:
    """Returns each channel's end, and whether this rank held it already."""
    member.check(_OPERATION)
    deadline = member.setup_deadline(_OPERATION, timeout)
    if not isinstance(specs, Iterable):
        raise InvalidArgument.of(_OPERATION, "specs", specs, "a list of ChannelSpec")
    asks = [_check(member, spec) for spec in specs]
    with member.lock:
        _attach_regions(member, asks)
        member.creating += 1
    try:
        request = pb.CreateChannelsRequest(lease=member.lease, channels=[wire for wire, _ in asks])
        response = yield from member.command(
            _OPERATION, request, pb.CreateChannelsResponse, deadline
        )
        ids = [created.channel.id for created in response.channels]
        ends = yield from _arrivals(member, ids, deadline)
        claimed = yield from _claim(member, ends, asks, deadline)
    finally:
        with member.lock:
            member.creating -= 1
            member.drop_unclaimed()
    for end, (_, regions) in zip(ends, asks, strict=True):
        if lacking := [r for r in regions if end.published.get(r.name) is not r]:
            yield from _memory.update(member, end, lacking, (), deadline)
    return claimed


def _check(member: Member, spec: object) -> tuple[pb.ChannelSpec, list[Registration]]:
    if not isinstance(spec, ChannelSpec):
        raise InvalidArgument.of(_OPERATION, "an entry of specs", spec, "a ChannelSpec")
    engine = _checks.choice(_OPERATION, "engine", spec.engine, _ENGINES)
    if engine not in _DRIVEN:
        raise Unavailable(
            f"{_OPERATION}: this library cannot drive the {engine} engine; use cpu or cpu_ts, or "
            "ask the daemon over gRPC from a client that can"
        )
    wire = pb.ChannelSpec(
        peer=_checks.integer(_OPERATION, "peer", spec.peer, 0, member.size - 1),
        tag=_checks.text(_OPERATION, "tag", spec.tag, _LONGEST_TAG),
        reuse_index=_checks.integer(_OPERATION, "reuse_index", spec.reuse_index, 0, _HIGHEST_INDEX),
        engine=engine,
        transport=_checks.transport(_OPERATION, "transport", spec.transport),
        local=endpoint.to_wire(_OPERATION, "local", spec.local),
        remote=endpoint.to_wire(_OPERATION, "remote", spec.remote),
    )
    return wire, open_registrations(member, _OPERATION, "memory", spec.memory)


def _attach_regions(member: Member, asks: list[tuple[pb.ChannelSpec, list[Registration]]]) -> None:
    """Fills in what applies only to a new channel.

    On a channel that is open, a region must be granted before the peer hears of it, and only the
    daemon's answer says which channel that is. So such regions are published afterwards.
    """
    held = {_likeness(end.info) for end in member.ends.values() if end.is_open and not end.error}
    for wire, regions in asks:
        if _likeness(wire) not in held:
            wire.memory.extend(region.describe() for region in regions)
            wire.transport = wire.transport or member.options.transport


def _likeness(channel: pb.ChannelSpec | types_pb2.Channel) -> tuple[object, ...]:
    return channel.peer, channel.engine, channel.tag, channel.reuse_index, channel.automatic


def _arrivals(member: Member, ids: list[str], deadline: float) -> Steps[list[End]]:
    def have_arrived() -> bool:
        return member.is_closed or all(id_ in member.ends for id_ in ids)

    yield from member.changes.until(have_arrived, deadline + _ARRIVAL_GRACE)
    with member.lock:
        member.check(_OPERATION)
        if not have_arrived():
            raise daemon_down(member.daemon.place, "did not hand over the channel")
        return [member.ends[id_] for id_ in ids]


def _claim(
    member: Member,
    ends: list[End],
    asks: list[tuple[pb.ChannelSpec, list[Registration]]],
    deadline: float,
) -> Steps[list[tuple[End, bool]]]:
    with member.lock:
        made = list(dict.fromkeys(end for end in ends if not end.is_open))
        for end, (wire, regions) in zip(ends, asks, strict=True):
            for region in regions if wire.memory else ():
                end.grant(region)
        try:
            claimed = []
            for end in ends:
                claimed.append((end, end.is_open))
                if not end.is_open:
                    member.open(end)
            return claimed
        except Error as error:
            failure = error
    yield from destroy(member, made, deadline, failure)
    raise member.failed(failure.reworded(f"{_OPERATION}: {failure}"))


def destroy(
    member: Member, ends: Sequence[End], deadline: float, reason: Error | None = None
) -> Steps[None]:
    yield from poll(lambda: not any(end.native.is_sending() for end in ends), deadline)
    with member.lock:
        for end in ends:
            message = f"channel {end.info.name!r} was destroyed by rank {member.rank}"
            end.error = end.error or reason or StaleHandle(message, ranks=[member.rank])
            end.native.close(_faults.pack(end.error))
    try:
        # The daemon hears only once the peer has all that was sent.
        for end in ends:
            yield from member.release(end, deadline)
        if not member.is_closed:
            yield from member.command(
                "destroy", _destroying(member, ends), pb.DestroyChannelsResponse, deadline
            )
    except BaseException:
        # These ends are dead, and the daemon must not go on offering them for reuse.
        member.background.start(_destroy_later(member, ends))
        raise


def _destroying(member: Member, ends: Sequence[End]) -> pb.DestroyChannelsRequest:
    return pb.DestroyChannelsRequest(lease=member.lease, channel_ids=[end.info.id for end in ends])


def _destroy_later(member: Member, ends: Sequence[End]) -> Steps[None]:
    deadline = time.monotonic() + member.options.setup_timeout
    for end in ends:
        yield from member.release(end, deadline)
    yield from member.call(_destroying(member, ends), pb.DestroyChannelsResponse, deadline)
