"""Serves MeasureJob and TraceJob: asks each node of a job for its timelines, again and again.

A daemon of an earlier release ignores the question, so its ranks have no data.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from ranklink.errors import InvalidArgument
from ranklinkd.core.context import Context, Timer
from ranklinkd.core.diagnosis.subjects import find_subject
from ranklinkd.core.membership.jobs import Jobs
from ranklinkd.core.membership.joining import Joining
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.events import SampleJob
from ranklinkd.core.records.messages import ReadTimelines, TimelinesRead
from ranklinkd.core.records.timelines import Cursor, RankTrace, Trace
from ranklinkd.core.state.tables import Generation
from ranklinkd.core.timelines.figures import measure
from ranklinkd.core.timelines.tracks import Clock, Track, trace_of
from ranklinkd.core.work import Steps, chunks

MEMORY_BYTES = 32 << 20
"""About the most that one sample holds."""

_MAX_SECONDS = 600
# Shared out among the ranks. A measurement parses its spans, which makes each much larger.
_TRACED_SPANS, _MEASURED_SPANS = 1 << 19, 1 << 16
_INTERVAL = 0.05
# A large job's nodes are asked less often.
_INTERVAL_PER_RANK = 0.0005
# A rank stops timing its operations 2 s after a reading.
_MAX_INTERVAL = 1.0
_ANSWER_SECONDS = 1.0


@dataclass(slots=True)
class _Source:
    """One node, which has at most one question open."""

    clock: Clock = field(default_factory=Clock)
    question: int | None = None
    asked_at: float = 0.0
    has_answered: bool = False
    is_done: bool = False


@dataclass(slots=True)
class _Sample:
    call: int
    command: SampleJob
    generation: Generation
    began: float
    sources: dict[str, _Source]
    tracks: dict[int, Track] = field(default_factory=dict)
    timer: Timer | None = None
    is_over: bool = False

    @property
    def end(self) -> float:
        return self.began + self.command.seconds


class Sampler:
    def __init__(self, context: Context, links: Links, jobs: Jobs, joining: Joining) -> None:
        self._context = context
        self._links = links
        self._jobs = jobs
        self._joining = joining
        self._questions: dict[int, tuple[_Sample, str]] = {}
        self._numbers = count()

    def start(self, call: int, command: SampleJob) -> None:
        operation = "trace" if command.is_trace else "top"
        if not 0 < command.seconds <= _MAX_SECONDS:
            expected = f"above 0 and at most {_MAX_SECONDS}"
            raise InvalidArgument.of(operation, "seconds", command.seconds, expected)
        job = find_subject(operation, command.job, command.viewer, self._jobs, self._joining)
        if not isinstance(job, Generation) or job.id not in self._jobs.running:
            state = "has ended" if isinstance(job, Generation) else "is still forming"
            expected = f"a job that is running, but it {state}; `ranklink why` says more"
            raise InvalidArgument.of(operation, "job", command.job, expected)
        sources = {node: _Source() for node in job.targets if job.has_living(node)}
        sample = _Sample(call, command, job, self._context.now, sources)
        for node in sources:
            if job.targets[node].node:
                self._links.dial(job.targets[node])
        self._poll(sample)
        timeout = command.seconds + _ANSWER_SECONDS
        self._context.defer(
            call, timeout, partial(self._conclude, sample), partial(self._stop, sample)
        )

    def _poll(self, sample: _Sample) -> None:
        now = self._context.now
        interval = min(max(_INTERVAL, _INTERVAL_PER_RANK * sample.generation.size), _MAX_INTERVAL)
        left = sample.end - now
        delay = min(interval, left) if left > 0 else interval
        sample.timer = self._context.after(delay, partial(self._poll, sample))
        for node, source in sample.sources.items():
            is_due = source.question is None or now - source.asked_at > _ANSWER_SECONDS
            if is_due and not source.is_done and self._links.is_up(node):
                self._forget_question(source)
                source.question, source.asked_at = next(self._numbers), now
                self._questions[source.question] = sample, node
                cursors = tuple(_cursors(sample, node))
                self._links.send(
                    node, ReadTimelines(source.question, sample.generation.id, cursors)
                )

    def on_answer(self, node: str, message: TimelinesRead) -> None:
        sample, asked = self._questions.get(message.number, (None, None))
        if sample is None or asked != node:
            return
        source, now = sample.sources[node], self._context.now
        self._forget_question(source)
        source.clock.observe(source.asked_at, message.clock, now)
        source.is_done = source.has_answered and source.asked_at >= sample.end
        source.has_answered = True
        for reading in message.readings:
            track = sample.tracks.get(reading.rank)
            if track and track.last.pid == reading.pid:
                track.add(reading, message.clock)
            else:  # Its first reading, or that of its replacement.
                at = message.clock
                sample.tracks[reading.rank] = Track(source.clock, reading, reading, at, at)
        awaits_silent = now < sample.began + _ANSWER_SECONDS
        if source.is_done and all(
            each.is_done or not (each.has_answered or awaits_silent)
            for each in sample.sources.values()
        ):
            self._conclude(sample)

    def _forget_question(self, source: _Source) -> None:
        if source.question is not None:
            del self._questions[source.question]
            source.question = None

    def _stop(self, sample: _Sample) -> None:
        self._context.stop(sample.timer)
        for source in sample.sources.values():
            self._forget_question(source)

    def _conclude(self, sample: _Sample) -> None:
        if not sample.is_over:
            self._stop(sample)
            sample.is_over = True
            self._context.serve(sample.call, f"sample {sample.generation.id}", self._answer(sample))

    def _answer(self, sample: _Sample) -> Steps[None]:
        generation = sample.generation
        ranks: list[RankTrace] = []
        for chunk in chunks(range(generation.size)):
            ranks += (trace_of(generation, r, sample.tracks.get(r), sample.began) for r in chunk)
            yield
        trace = Trace(generation.roster.job, sample.command.seconds, tuple(ranks))
        if sample.command.is_trace:
            self._context.reply(sample.call, trace)
        else:
            self._context.reply(sample.call, (yield from measure(trace, sample.tracks)))


def _cursors(sample: _Sample, node: str) -> Iterator[Cursor]:
    share = (
        _TRACED_SPANS if sample.command.is_trace else _MEASURED_SPANS
    ) // sample.generation.size
    for rank in sample.generation.ranks_by_node.get(node, ()):
        if track := sample.tracks.get(rank):
            yield Cursor(rank, track.last.cursor, max(share - track.kept, 0))
