"""Creating and destroying channels."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ranklink import endpoint
from ranklink._async.steps import Steps, pause, poll
from ranklink._base import checks, faults
from ranklink._channels import publish
from ranklink._channels.end import End, Registration, likeness
from ranklink._diagnosis import explain
from ranklink._native import OperationKind
from ranklink._session.member import Member
from ranklink.errors import Error, InvalidArgument, StaleHandle, Timeout, Unavailable
from ranklink.region import open_registrations
from ranklink.spec import ChannelSpec
from ranklink.v1 import channel_pb2 as pb
from ranklink.v1.diagnosis_pb2 import Wait

_OPERATION = "create_channel"
_LONGEST_TAG = 191
_HIGHEST_INDEX = 2**32 - 1
_DRIVEN = ("cpu", "cpu_ts")
_ENGINES = (*_DRIVEN, "cuda", "aicpu", "aicpu_ts", "aiv", "ccu")
# A channel that was paired in time gets this long to reach both ranks.
_ARRIVAL_GRACE = 0.5
_FIRST_RETRY, _LONGEST_RETRY = 0.001, 0.25
_MOST_PEERS_SHOWN = 128


class _Ask(NamedTuple):
    wire: pb.ChannelSpec
    regions: list[Registration]


def create(
    member: Member, specs: Iterable[ChannelSpec], timeout: float | None
) -> Steps[list[tuple[End, bool]]]:
    """Returns each channel's end, and whether this rank held it already."""
    member.check(_OPERATION)
    started, deadline = time.monotonic(), member.setup_deadline(_OPERATION, timeout)
    if not isinstance(specs, Iterable):
        raise InvalidArgument.of(_OPERATION, "specs", specs, "a list of ChannelSpec")
    asks = [_check(member, spec) for spec in specs]
    with member.recording(
        OperationKind.CREATE_CHANNEL, asks[0].wire.peer if len(asks) == 1 else -1
    ):
        try:
            claimed = yield from _create(member, asks, deadline)
        except Error as error:
            member.check(_OPERATION)
            raise member.in_context(error, _OPERATION, started) from None
    publishing = [(end, ask) for (end, _), ask in zip(claimed, asks, strict=True) if ask.regions]
    keyed = (end for end, ask in publishing if ask.wire.memory)
    rdma = [end for end in dict.fromkeys(keyed) if end.is_rdma]
    yield from publish.publish_keys(member, _OPERATION, rdma, deadline)
    for end, ask in publishing:
        lacking = [region for region in ask.regions if not end.has_announced(region)]
        if lacking and not end.error:
            yield from publish.update(member, end, lacking, (), deadline)
    return claimed


def _check(member: Member, spec: object) -> _Ask:
    if not isinstance(spec, ChannelSpec):
        raise InvalidArgument.of(_OPERATION, "an entry of specs", spec, "a ChannelSpec")
    engine = checks.choice(_OPERATION, "engine", spec.engine, _ENGINES)
    if engine not in _DRIVEN:
        raise Unavailable(
            f"{_OPERATION}: this library cannot drive the {engine} engine; use cpu or cpu_ts, or "
            "ask the daemon over gRPC from a client that can"
        )
    wire = pb.ChannelSpec(
        peer=checks.integer(_OPERATION, "peer", spec.peer, 0, member.size - 1),
        tag=checks.text(_OPERATION, "tag", spec.tag, _LONGEST_TAG),
        reuse_index=checks.integer(_OPERATION, "reuse_index", spec.reuse_index, 0, _HIGHEST_INDEX),
        engine=engine,
        transport=checks.transport(_OPERATION, "transport", spec.transport),
        local=endpoint.to_wire(_OPERATION, "local", spec.local),
        remote=endpoint.to_wire(_OPERATION, "remote", spec.remote),
    )
    return _Ask(wire, open_registrations(member, _OPERATION, "memory", spec.memory))


def _create(member: Member, asks: list[_Ask], deadline: float) -> Steps[list[tuple[End, bool]]]:
    """A region must be granted before the peer can use it, which is when the channel opens.

    So regions go with the request only for a channel that no other call can open first. The rest
    are published afterwards.
    """
    likenesses = [likeness(ask.wire) for ask in asks]
    offered: set[object] = set()

    def is_free() -> bool:
        return not member.offers or not any(like in member.offers for like in likenesses)

    while True:
        if not (yield from member.changes.until(is_free, deadline)):
            message = "another thread is still waiting for the same channel"
            raise Timeout(message, ranks=dict.fromkeys(ask.wire.peer for ask in asks))
        with member.lock:
            if is_free():
                claims = Counter[object](likenesses)
                for like, (wire, regions) in zip(likenesses, asks, strict=True):
                    if member.ends.has_usable(like):
                        continue
                    wire.transport = wire.transport or member.options.transport
                    if regions and like not in member.asking:
                        wire.memory.extend(region.describe() for region in regions)
                        member.offers.setdefault(like, []).append(wire)
                        offered.add(like)
                member.asking.update(claims)
                break
    with _asking(member, claims, offered):
        ends = yield from _obtain(member, [ask.wire for ask in asks], deadline)
        return (yield from _claim(member, ends, asks, deadline))


@contextmanager
def _asking(
    member: Member, claims: Counter[object], offered: Iterable[object] = ()
) -> Iterator[None]:
    try:
        yield
    finally:
        with member.lock:
            for claim, count in claims.items():
                if left := member.asking.pop(claim) - count:
                    member.asking[claim] = left
            for like in offered:
                del member.offers[like]
            member.discard()
        member.changes.announce()


def obtain_lanes(member: Member, peers: list[int], deadline: float) -> Steps[None]:
    transport = member.options.transport
    wires = [pb.ChannelSpec(peer=peer, transport=transport, automatic=True) for peer in peers]
    claims = Counter[object](map(likeness, wires))
    with member.lock:
        member.asking.update(claims)
    with _asking(member, claims):
        yield from _obtain(member, wires, deadline)


def _obtain(member: Member, wires: list[pb.ChannelSpec], deadline: float) -> Steps[list[End]]:
    """Returns ends that the peers have too. Those that turn out to be dead are asked for again."""
    request = pb.CreateChannelsRequest(lease=member.lease, channels=wires, brief=True)
    started, delay = time.monotonic(), _FIRST_RETRY
    ids: list[str] = []
    try:
        while True:
            response = yield from member.call(request, pb.CreateChannelsResponse, deadline)
            ids = [created.channel.id for created in response.channels[:]]
            ends = yield from _arrivals(member, ids, started, deadline)
            if not (dead := [end for end in ends if end.is_dud and not end.is_lane]):
                return ends
            yield from destroy(member, dead, deadline)
            yield from pause(delay)
            delay = min(2 * delay, _LONGEST_RETRY)
    # After an interruption they are kept for the next call, since a peer may have sent already.
    except Error:
        with member.lock:
            made = filter(None, map(member.ends.get, ids))
            _abandon(member, [e for e in made if not e.is_open and not e.info.automatic])
        raise


def _arrivals(member: Member, ids: list[str], started: float, deadline: float) -> Steps[list[End]]:
    waiting = list(ids)

    def have_arrived() -> bool:
        while waiting and (end := member.ends.get(waiting[-1])) and (end.is_confirmed or end.error):
            waiting.pop()
        return member.is_closed or not waiting

    if not (yield from member.changes.until(have_arrived, deadline + _ARRIVAL_GRACE)):
        peers = {
            e.info.peer for id_ in waiting if (e := member.ends.get(id_)) and not e.is_confirmed
        }
        wait = Wait(operation=_OPERATION, peers=sorted(peers)[:_MOST_PEERS_SHOWN], one_sided=True)
        raise (yield from explain.timeout(member, wait, started))
    with member.lock:
        member.check(_OPERATION)
        return [member.ends[id_] for id_ in ids]


def _claim(
    member: Member, ends: list[End], asks: list[_Ask], deadline: float
) -> Steps[list[tuple[End, bool]]]:
    with member.lock:
        member.check(_OPERATION)
        made = list(dict.fromkeys(end for end in ends if not end.is_open))
        sent = [
            (e, a.regions) for e, a in zip(ends, asks, strict=True) if a.regions and a.wire.memory
        ]
        for end, regions in sent:
            for region in regions:
                end.grant(region)
        try:
            claimed = []
            for end in ends:
                claimed.append((end, end.is_open))
                if not end.is_open:
                    end.open()
                    if end.error:
                        member.close_after_reading(end, end.error)
            for end, regions in sent:
                end.expose(regions)
                end.unannounced.update(regions if end.is_rdma else ())
            return claimed
        except Error as error:
            failure = error
    yield from destroy(member, made, deadline, failure)
    raise failure


def destroy_for_user(
    member: Member, ends: Sequence[End], timeout: float | None, *, hurried: bool = False
) -> Steps[None]:
    """A hurried one does not wait for sends, which the peer may never receive."""
    member.worker.check()
    started, deadline = time.monotonic(), member.setup_deadline("destroy", timeout)
    if member.is_closed:
        return
    peers = sorted({end.info.peer for end in ends})[:_MOST_PEERS_SHOWN]
    with member.recording(OperationKind.DESTROY, peers[0] if len(peers) == 1 else -1):
        if hurried:
            _abandon(member, ends)
            return
        if any(end.native.is_sending() for end in ends):
            wait = Wait(operation="destroy", peers=peers, detail="sends are pending")
            with member.waits.showing(wait, started, deadline):
                yield from poll(lambda: not any(end.native.is_sending() for end in ends), deadline)
        try:
            yield from destroy(member, ends, deadline)
        except Error as error:
            if not member.is_closed:
                raise member.in_context(error, "destroy", started) from None


def destroy(
    member: Member, ends: Sequence[End], deadline: float, reason: Error | None = None
) -> Steps[None]:
    _close(member, ends, reason)
    try:
        yield from _unlist(member, ends, deadline)
    except BaseException:
        _abandon(member, ends)
        raise


def _abandon(member: Member, ends: Sequence[End]) -> None:
    """Destroys in the background, so that the daemon does not go on offering dead ends."""
    if ends:
        _close(member, ends, None)
        deadline = time.monotonic() + member.options.setup_timeout
        member.background.start(_unlist(member, ends, deadline))


def _close(member: Member, ends: Sequence[End], reason: Error | None) -> None:
    with member.lock:
        for end in ends:
            message = f"channel {end.info.name!r} was destroyed by rank {member.rank}"
            end.error = end.error or reason or StaleHandle(message, ranks=[member.rank])
            # Until it is open, an automatic end only borrows its lane.
            if end.is_open or not end.info.automatic:
                end.native.close(faults.pack(end.error))


def _unlist(member: Member, ends: Sequence[End], deadline: float) -> Steps[None]:
    # The daemon hears only once the peer has all that was sent.
    for end in ends:
        if end.is_open:
            yield from member.release(end, deadline)
    # A lost peer's channels go with it, and its daemon may be down too.
    listed = [e for e in ends if e.is_listed and e.info.peer not in member.gone]
    if listed:
        ids = [end.info.id for end in listed]
        request = pb.DestroyChannelsRequest(lease=member.lease, channel_ids=ids)
        yield from member.call(request, pb.DestroyChannelsResponse, deadline)
