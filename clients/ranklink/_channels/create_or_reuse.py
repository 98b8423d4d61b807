"""Creating channels, or finding those that the rank holds already.

The daemon matches a spec's peer, tag, engine and reuse index to a channel, and answers with its id.
If this rank has opened the end with that id before, the channel is reused.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ranklink._async.steps import Steps, pause
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.destroy import Destroyer
from ranklink._channels.end import End, Registration, SpecKey, spec_key
from ranklink._channels.publish import Publisher
from ranklink._daemon.session import Session
from ranklink._diagnosis.first_cause import FailedCalls
from ranklink._diagnosis.page import Page, shown_peers
from ranklink._diagnosis.timeouts import Timeouts
from ranklink._native import OperationKind
from ranklink._state.runtime import Runtime
from ranklink.errors import Error, Timeout
from ranklink.v1.channel_pb2 import ChannelSpec, CreateChannelsRequest, CreateChannelsResponse
from ranklink.v1.diagnosis_pb2 import Wait

OPERATION = "create_channel"
# A channel that the daemons paired just before the deadline gets this long to reach both ranks.
_ARRIVAL_GRACE = 0.5
_FIRST_RETRY_PAUSE, _MAX_RETRY_PAUSE = 0.001, 0.25


class Wanted(NamedTuple):
    """A channel that the user asks for, and the regions to publish on it."""

    spec: ChannelSpec
    regions: list[Registration]


class Created(NamedTuple):
    end: End
    reused: bool


@dataclass(eq=False, repr=False)
class Creator:
    _runtime: Runtime
    _session: Session
    _table: ChannelTable
    _publisher: Publisher
    _destroyer: Destroyer
    _page: Page
    _timeouts: Timeouts
    _failures: FailedCalls
    _transport: str
    """For new channels that name none. If this is empty too, the daemon chooses."""

    def create(self, wanted: list[Wanted], deadline: float) -> Steps[list[Created]]:
        started = time.monotonic()
        if regions := [region for each in wanted for region in each.regions]:
            yield from self._publisher.await_devices(OPERATION, regions, deadline)
        with self._page.recording(OperationKind.CREATE_CHANNEL, [w.spec.peer for w in wanted]):
            try:
                created = yield from self._create(wanted, deadline)
            except Error as error:
                self._runtime.check(OPERATION)
                raise self._failures.record_setup(error, OPERATION, started) from None
        publishing = [(c.end, w) for c, w in zip(created, wanted, strict=True) if w.regions]
        listed = dict.fromkeys(end for end, each in publishing if each.spec.memory)
        yield from self._publisher.publish_keys(OPERATION, listed, deadline)
        for end, each in publishing:
            lacking = [region for region in each.regions if not end.has_announced(region)]
            if lacking and not end.error:
                yield from self._publisher.update(end, lacking, (), deadline)
        return created

    def create_defaults(self, peers: list[int], deadline: float) -> Steps[None]:
        specs = [ChannelSpec(peer=p, transport=self._transport, automatic=True) for p in peers]
        keys = list(map(spec_key, specs))
        with self._runtime.lock:
            self._table.begin_create(keys, {})
        try:
            yield from self._ask_daemon(specs, deadline)
        finally:
            self._table.end_create(keys, {})

    def _create(self, wanted: list[Wanted], deadline: float) -> Steps[list[Created]]:
        keys = [spec_key(each.spec) for each in wanted]
        busy = self._table.creating_with_regions

        def is_free() -> bool:
            return not busy or not any(key in busy for key in keys)

        while True:
            if not (yield from self._runtime.changes.until(is_free, deadline)):
                message = "another thread is still waiting for the same channel"
                raise Timeout(message, ranks=dict.fromkeys(each.spec.peer for each in wanted))
            with self._runtime.lock:
                if is_free():
                    with_regions = self._complete_specs(keys, wanted)
                    self._table.begin_create(keys, with_regions)
                    break
        try:
            ends = yield from self._ask_daemon([each.spec for each in wanted], deadline)
            return (yield from self._open(ends, wanted, deadline))
        finally:
            self._table.end_create(keys, with_regions)

    def _complete_specs(
        self, keys: list[SpecKey], wanted: list[Wanted]
    ) -> dict[SpecKey, list[ChannelSpec]]:
        """Adds the transport and the regions to the specs of new channels.

        A region must be granted before its channel opens, since the peer may write to it at once.
        So a spec lists regions only if no other call can open that channel first. Returns those
        specs. The other regions are published afterwards.
        """
        with_regions: dict[SpecKey, list[ChannelSpec]] = {}
        for key, (spec, regions) in zip(keys, wanted, strict=True):
            if not self._table.has_usable(key):
                spec.transport = spec.transport or self._transport
                if regions and not self._table.is_creating(key):
                    spec.memory.extend(region.describe() for region in regions)
                    with_regions.setdefault(key, []).append(spec)
        return with_regions

    def _ask_daemon(self, specs: list[ChannelSpec], deadline: float) -> Steps[list[End]]:
        """Returns ends that the peers have too. It destroys broken ones, and asks again."""
        request = CreateChannelsRequest(lease=self._session.lease, channels=specs, brief=True)
        started, delay = time.monotonic(), _FIRST_RETRY_PAUSE
        ids: list[str] = []
        try:
            while True:
                response = yield from self._session.call(request, CreateChannelsResponse, deadline)
                ids = [created.channel.id for created in response.channels[:]]
                ends = yield from self._await_ends(ids, started, deadline)
                if not (broken := [end for end in ends if end.is_broken and not end.is_default]):
                    return ends
                yield from self._destroyer.destroy_now(broken, deadline)
                yield from pause(delay)
                delay = min(2 * delay, _MAX_RETRY_PAUSE)
        except Error:
            # An interruption keeps the new ends for the next call, since a peer may have sent.
            with self._runtime.lock:
                ends = list(filter(None, map(self._table.get, ids)))
                self._destroyer.abandon([e for e in ends if not e.is_open and not e.info.automatic])
            raise

    def _await_ends(self, ids: list[str], started: float, deadline: float) -> Steps[list[End]]:
        runtime, get, waiting = self._runtime, self._table.get, list(ids)

        def have_arrived() -> bool:
            while waiting and (end := get(waiting[-1])) and (end.is_confirmed or end.error):
                waiting.pop()
            return runtime.is_closed or not waiting

        if not (yield from runtime.changes.until(have_arrived, deadline + _ARRIVAL_GRACE)):
            peers = (end.info.peer for end in map(get, waiting) if end and not end.is_confirmed)
            wait = Wait(operation=OPERATION, peers=shown_peers(peers), one_sided=True)
            raise (yield from self._timeouts.explain(wait, started))
        with runtime.lock:
            runtime.check(OPERATION)
            return [self._table[channel_id] for channel_id in ids]

    def _open(self, ends: list[End], wanted: list[Wanted], deadline: float) -> Steps[list[Created]]:
        """Opens the new ends. If one fails, all of the new ones are destroyed."""
        with self._runtime.lock:
            self._runtime.check(OPERATION)
            new = list(dict.fromkeys(end for end in ends if not end.is_open))
            listed = [
                (end, each.regions)
                for end, each in zip(ends, wanted, strict=True)
                if each.regions and each.spec.memory
            ]
            for end, regions in listed:
                for region in regions:
                    end.grant(region)
            try:
                created = []
                for end in ends:
                    created.append(Created(end, end.is_open))
                    if not end.is_open:
                        end.open()
                        if end.error:
                            self._table.close_after_reading(end, end.error)
                for end, regions in listed:
                    end.expose_initial(regions)
                return created
            except Error as error:
                failure = error
        yield from self._destroyer.destroy_now(new, deadline, failure)
        raise failure
