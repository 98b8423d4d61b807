"""Lanes are the automatic channels that carry a group's own messages, one for each peer."""

import time
from collections.abc import Iterable

from ranklink._async.steps import Steps
from ranklink._base import faults
from ranklink._channels import create_or_reuse
from ranklink._session.member import Member
from ranklink.errors import Error, PeerLost, Timeout

_MOST_UNTOLD = 64


def ensure(member: Member, *peers: int) -> None:
    """Asks for the lanes in the background. Transfers queue on them until they are connected."""
    with member.lock:
        missing = {peer for peer in peers if peer not in member.lanes} - member.lanes_wanted
        member.lanes_wanted |= missing
    if missing:
        member.background.start(_create(member, sorted(missing)))


def note_close(member: Member, peers: Iterable[int]) -> None:
    """News of a closed subgroup waits for each lane, and must not pile up where none is made."""
    with member.lock:
        untold = [peer for peer in peers if peer not in member.lanes and peer != member.rank]
        member.untold_closes.update(untold)
    ensure(member, *(peer for peer in untold if member.untold_closes[peer] > _MOST_UNTOLD))


def _create(member: Member, peers: list[int]) -> Steps[None]:
    while not member.is_closed:
        try:
            # Each transfer keeps its own deadline, which may be later than this.
            deadline = time.monotonic() + max(member.options.setup_timeout, 1)
            yield from create_or_reuse.obtain_lanes(member, peers, deadline)
        except Timeout as error:
            if not any(peer in member.gone for peer in peers):
                continue
            _on_failure(member, peers, error)
        except Error as error:
            _on_failure(member, peers, error)
        return


def _on_failure(member: Member, peers: list[int], error: Error) -> None:
    if len(peers) > 1:
        # One peer's fault must not cost the others their lanes.
        for peer in peers:
            member.background.start(_create(member, [peer]))
    # News of a lost peer comes by the attach socket too, after anything that it had sent.
    elif peers[0] not in member.lanes and not isinstance(error, PeerLost | Timeout):
        member.worker.default_channel(peers[0]).close(faults.pack(error))
        member.changes.announce()
