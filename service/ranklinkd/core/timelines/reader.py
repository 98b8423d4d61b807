"""A node's answer to ReadTimelines: the counters and new spans of its own ranks."""

from itertools import count

from ranklinkd.core.context import Context
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.effects import ReadPages
from ranklinkd.core.records.events import PagesRead
from ranklinkd.core.records.messages import ReadTimelines, TimelinesRead


class Reader:
    def __init__(self, context: Context, links: Links, jobs: Jobs) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._pending: dict[int, tuple[str, int]] = {}
        self._numbers = count()

    def on_question(self, node: str, message: ReadTimelines) -> None:
        generation = self._jobs.known(message.generation)
        leases = generation.leases if generation else {}
        sessions = {rank: lease.caller.session for rank, lease in leases.items() if lease.caller}
        number = next(self._numbers)
        self._pending[number] = node, message.number
        self._context.emit(ReadPages(number, sessions, {it.rank: it for it in message.cursors}))

    def on_read(self, event: PagesRead) -> None:
        node, number = self._pending.pop(event.number)
        self._links.send(node, TimelinesRead(number, event.clock, event.readings))
