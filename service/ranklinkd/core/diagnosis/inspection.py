"""A node's answer to Inspect: what its own ranks are doing."""

from dataclasses import replace
from itertools import count, islice

from ranklink.errors import Cause
from ranklinkd.core.context import Context
from ranklinkd.core.membership.gathering import Gathering
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.activity import (
    RECONNECTING,
    RUNNING,
    Activity,
    Observation,
    RankState,
    Wait,
)
from ranklinkd.core.records.effects import ObserveRanks
from ranklinkd.core.records.events import RanksObserved
from ranklinkd.core.records.messages import Inspect, Inspected
from ranklinkd.core.state.tables import Generation, Lease, State

_MAX_WAITS = 16


class Inspection:
    def __init__(self, context: Context, links: Links, jobs: Jobs, gathering: Gathering) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._gathering = gathering
        self._pending: dict[int, tuple[str, Inspect, Generation]] = {}
        self._numbers = count()

    def on_inspect(self, node: str, message: Inspect) -> None:
        generation = self._jobs.known(message.generation)
        if generation is None:
            states = self._gathering.rank_states(message.ticket)
            self._links.send(node, Inspected(message.number, states))
            return
        members = generation.roster.members
        ranks: dict[int, tuple[int, int | None]] = {
            rank: (members[rank].pid, None) for rank in generation.returning
        }
        for rank, lease in generation.leases.items():
            if lease.caller:
                ranks[rank] = lease.caller.pid, lease.caller.session
        number = next(self._numbers)
        self._pending[number] = node, message, generation
        self._context.emit(ObserveRanks(number, ranks))

    def on_observed(self, event: RanksObserved) -> None:
        node, message, generation = self._pending.pop(event.number)
        states = []
        for rank in generation.ranks_by_node.get(self._context.node, ()):
            state, activity = self._state_of(generation, rank, event.observations.get(rank))
            if activity and not message.history:
                activity = replace(activity, history=activity.history[-1:])
            pid = generation.roster.members[rank].pid
            states.append(RankState(rank, self._context.node, pid, state, activity))
        self._links.send(node, Inspected(message.number, tuple(states)))

    def _state_of(
        self, generation: Generation, rank: int, seen: Observation | None
    ) -> tuple[str, Activity | None]:
        if rank in generation.gone:
            last = generation.last_activity.get(rank)
            return generation.departure_cause(rank), last and self._aged(*last)
        lease = generation.leases.get(rank)
        activity = seen.activity if seen else None
        if lease and (creates := self._creates(lease)):
            activity = activity or Activity()
            activity = replace(activity, waits=(*activity.waits, *creates))
        if lease and activity and activity.quiet is not None:
            quiet = min(activity.quiet, self._context.now - lease.last_ready_at)
            activity = replace(activity, quiet=quiet)
        if seen and seen.is_stopped:
            return Cause.FROZEN, activity
        return RUNNING if lease else RECONNECTING, activity

    def _creates(self, lease: Lease) -> list[Wait]:
        """Only the daemon knows which channels of a batch are still waiting."""
        now = self._context.now
        unready = (e for e in lease.ends() if e.state is not State.READY and not e.key.automatic)
        waits = [end.wait(now) for end in islice(unready, _MAX_WAITS)]
        if lease.timed_out_create and not waits:
            wait, lapsed_at = lease.timed_out_create
            waits.append(replace(wait, lapsed=now - lapsed_at))
        return waits

    def _aged(self, activity: Activity, read_at: float) -> Activity:
        age = self._context.now - read_at
        history = (replace(done, seconds_ago=done.seconds_ago + age) for done in activity.history)
        return replace(activity, history=tuple(history))
