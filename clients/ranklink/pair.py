"""A local and a remote endpoint, with the channels between them."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ranklink._async.steps import Steps, run
from ranklink._channels.end import End
from ranklink._lifecycle.member import Member
from ranklink.channel import BaseChannel, Channel
from ranklink.endpoint import Endpoint

C = TypeVar("C", bound=BaseChannel)
PairKey = tuple[int, Endpoint, Endpoint]


def open_ends(member: Member) -> dict[PairKey, list[End]]:
    """The channels that the user has made, by peer, local endpoint and remote endpoint."""
    member.runtime.check("endpoint_pairs")
    pairs: dict[PairKey, list[End]] = {}
    with member.runtime.lock:
        for end in member.channels.ends():
            if end.is_open and not end.error and not end.info.automatic:
                local, remote = map(Endpoint._from_wire, (end.info.local, end.info.remote))
                pairs.setdefault((end.info.peer, local, remote), []).append(end)
    return pairs


class BaseEndpointPair(Generic[C]):
    def __init__(self, member: Member, key: PairKey, handle: Callable[[End, bool], C]) -> None:
        self._member = member
        self._key = key
        self._handle = handle
        self.peer, self.local, self.remote = key

    @property
    def channels(self) -> dict[str, list[C]]:
        """The pair's open channels, by engine, oldest first."""
        by_engine: dict[str, list[C]] = {}
        for end in open_ends(self._member).get(self._key, ()):
            by_engine.setdefault(end.info.engine, []).append(self._handle(end, False))
        return by_engine

    def _close(self, timeout: float | None) -> Steps[None]:
        member = self._member
        if not member.runtime.is_closed:
            ends = open_ends(member).get(self._key, [])
            yield from member.destroyer.destroy(ends, timeout)

    def __repr__(self) -> str:
        return f"<EndpointPair {self.local} to rank {self.peer} at {self.remote}>"


class EndpointPair(BaseEndpointPair[Channel]):
    """This rank's endpoint `local` and the endpoint `remote` of `peer`, with their channels."""

    def close(self, *, timeout: float | None = None) -> None:
        """Destroys the pair's channels, at both ranks."""
        run(self._close(timeout))
