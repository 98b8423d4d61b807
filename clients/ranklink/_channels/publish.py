"""Registering regions, publishing them on channels and taking them back."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ranklink import _native
from ranklink._async.steps import Steps, poll
from ranklink._base import checks
from ranklink._channels.end import End, Registration, RemoteRegion
from ranklink._diagnosis import explain
from ranklink._session.member import Member
from ranklink.errors import Cause, InvalidArgument, StaleHandle, Timeout, Unavailable
from ranklink.v1.channel_pb2 import MemoryUpdate, UpdateMemoryRequest, UpdateMemoryResponse
from ranklink.v1.diagnosis_pb2 import Wait

LONGEST_NAME = 254
_LARGEST_REGION = 2**62


def register(member: Member, buffer: object, name: str) -> Registration:
    _check_name(member, "register", name)
    return _add(member, "register", name, _native.Memory.pin(buffer))


def allocate(member: Member, nbytes: int, name: str) -> Registration:
    _check_name(member, "allocate", name)
    nbytes = checks.integer("allocate", "nbytes", nbytes, 0, _LARGEST_REGION)
    return _add(member, "allocate", name, _native.Memory.allocate(nbytes))


def _check_name(member: Member, operation: str, name: str) -> None:
    member.check(operation)
    if checks.text(operation, "name", name, LONGEST_NAME) in member.regions:
        expected = "a name that no open region of this group has; close that one first"
        raise InvalidArgument.of(operation, "name", name, expected)


def _add(member: Member, operation: str, name: str, memory: _native.Memory) -> Registration:
    with member.lock:
        _check_name(member, operation, name)
        region = member.regions[name] = Registration(name, memory)
    return region


def _check_open(member: Member, end: End, operation: str) -> None:
    if end.error:
        raise member.in_context(end.error, operation, time.monotonic())


def update(
    member: Member,
    end: End,
    add: Sequence[Registration],
    remove: Sequence[Registration],
    deadline: float,
) -> Steps[None]:
    with member.lock:
        _check_open(member, end, "update_mem")
        remove = [region for region in remove if region not in add]
        try:
            end.expose(add)
        except Unavailable as error:
            raise member.in_context(error, "update_mem", time.monotonic()) from None
        with _changing(end, [*remove, *add]):
            for region in remove:
                end.withdraw(region)
            for region in add:
                end.grant(region)
        end.unannounced.update(add)
        change = _change(end, add, remove)
    try:
        yield from _announce(member, "update_mem", [end], [change], deadline)
    except StaleHandle:
        yield from member.changes.until(member.is_caught_up, deadline)
        _check_open(member, end, "update_mem")
        raise
    for region in remove:
        yield from _await_writers(member, "update_mem", region, [end], deadline)


def close(member: Member, region: Registration, deadline: float) -> Steps[None]:
    with member.lock:
        if member.regions.get(region.name) is region:
            del member.regions[region.name]
        ends = list(region.ends)
        for end in ends:
            with _changing(end, [region]):
                end.withdraw(region)
        region.retire()
    yield from _announce_live(member, "close", ends, lambda e: _change(e, (), [region]), deadline)
    yield from _await_writers(member, "close", region, ends, deadline)


def publish_keys(member: Member, operation: str, ends: list[End], deadline: float) -> Steps[None]:
    """For regions that were described before their channels were known to be RDMA."""

    def change(end: End) -> MemoryUpdate:
        with member.lock:
            return _change(end, end.published.values(), ())

    yield from _announce_live(member, operation, ends, change, deadline)


def _announce_live(
    member: Member,
    operation: str,
    ends: list[End],
    change: Callable[[End], MemoryUpdate],
    deadline: float,
) -> Steps[None]:
    while live := [end for end in ends if not end.error]:
        try:
            yield from _announce(member, operation, live, list(map(change, live)), deadline)
            break
        except StaleHandle:
            # A channel ended meanwhile, which fails the whole batch.
            if not (yield from member.changes.until(partial(_has_ended, live), deadline)):
                raise


@contextmanager
def _changing(end: End, regions: list[Registration]) -> Iterator[None]:
    """A restarted daemon may learn of a change from Restore first, so the version goes with it."""
    before = {region.name: end.published.get(region.name) for region in regions}
    yield
    end.info.local_version += any(end.published.get(n) is not r for n, r in before.items())


def _announce(
    member: Member, operation: str, ends: list[End], changes: list[MemoryUpdate], deadline: float
) -> Steps[None]:
    request = UpdateMemoryRequest(lease=member.lease, updates=changes)
    with member.recording(
        _native.OperationKind.UPDATE_MEM, ends[0].info.peer if len(ends) == 1 else -1
    ):
        response = yield from member.command(operation, request, UpdateMemoryResponse, deadline)
    with member.lock:
        for end, change, version in zip(ends, changes, response.versions, strict=True):
            end.info.local_version = max(end.info.local_version, version)
            tokens = {region.token for region in change.add}
            end.unannounced -= {region for region in end.unannounced if region.token in tokens}


def _has_ended(ends: list[End]) -> bool:
    return any(end.error for end in ends)


def _change(end: End, add: Iterable[Registration], remove: Iterable[Registration]) -> MemoryUpdate:
    return MemoryUpdate(
        channel_id=end.info.id,
        add=[end.describe_region(region) for region in add],
        # A newer region may have the name by now.
        remove=[region.name for region in remove if region.name not in end.published],
    )


def _await_writers(
    member: Member, operation: str, region: Registration, ends: list[End], deadline: float
) -> Steps[None]:
    for end in ends:
        if not (yield from poll(partial(end.is_revoked, region), deadline)):
            deed = (
                f"has stopped in the middle of a copy, so region {region.name!r} is kept alive and "
                "may still change; call again to go on waiting"
            )
            error = member.blame(Timeout, Cause.FROZEN, end.info.peer, deed)
            raise member.failed(error.reworded(f"{operation}: {error}"))
        with member.lock:
            end.forget(region)


def remote(member: Member, end: End, name: str, timeout: float | None) -> Steps[RemoteRegion]:
    member.check("remote")
    checks.text("remote", "name", name, LONGEST_NAME)
    started, deadline = time.monotonic(), member.setup_deadline("remote", timeout)

    # The peer may have replaced the region and said so over the data path, which is faster.
    def is_known() -> bool:
        return member.is_caught_up() and bool(end.error or end.reachable(name))

    if not is_known():
        detail = f"region {name!r} on channel {end.info.name!r}"
        wait = Wait(operation="remote", peers=[end.info.peer], detail=detail)
        with member.waits.showing(wait, started, deadline):
            yield from member.changes.until(is_known, deadline)
        if not end.error and not end.reachable(name):
            error = yield from explain.timeout(member, wait, started)
            names = sorted(filter(end.reachable, end.remote.copy()))
            published = ", ".join(map(repr, names[:8])) or "nothing"
            message = f"rank {end.info.peer} has not published {name!r}, only {published}: {error}"
            error = member.in_context(error.reworded(message), "remote", started)
            raise member.timed_out((end.info.id, name), error)
    with member.lock:
        _check_open(member, end, "remote")
        if region := end.reachable(name):
            member.arrived((end.info.id, name))
            return region
    raise StaleHandle(f"remote: rank {end.info.peer} has just withdrawn region {name!r}")
