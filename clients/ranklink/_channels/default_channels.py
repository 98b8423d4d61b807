"""Makes the default channel to a peer, in the background, when a group first needs it."""

import time
from collections import Counter
from collections.abc import Collection, Iterable

from ranklink._async.steps import Steps
from ranklink._base import faults
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.create_or_reuse import Creator
from ranklink._channels.end import End
from ranklink._state.job import Job
from ranklink._state.runtime import Runtime
from ranklink.errors import Error, PeerLost, Timeout

_MAX_QUEUED_CLOSES = 64


class DefaultChannels:
    def __init__(self, job: Job, runtime: Runtime, table: ChannelTable, creator: Creator) -> None:
        self._job = job
        self._runtime = runtime
        self._table = table
        self._connected = table.defaults
        self._creator = creator
        self._requested: set[int] = set()
        self._queued_closes: Counter[int] = Counter()

    def ensure(self, peers: Iterable[int]) -> None:
        """Never waits. Transfers queue on a default channel until it is connected."""
        with self._runtime.lock:
            missing = {peer for peer in peers if peer not in self._connected} - self._requested
            self._requested |= missing
        if missing:
            self._runtime.background.start(self._create(sorted(missing)))

    def requested(self) -> list[int]:
        """The peers whose channels `ensure` has asked for, connected or not."""
        with self._runtime.lock:
            return list(self._requested)

    def on_group_closed(self, ranks: Iterable[int]) -> None:
        """The close is queued for each peer. Where many are queued, connect and send them."""
        with self._runtime.lock:
            peers = [r for r in ranks if r not in self._connected and r != self._job.rank]
            self._queued_closes.update(peers)
        self.ensure(peer for peer in peers if self._queued_closes[peer] > _MAX_QUEUED_CLOSES)

    def broken(self) -> list[int]:
        """The living peers whose channels have failed, or this rank if all have."""
        worker, job = self._runtime.worker, self._job
        if worker.are_default_channels_closed():
            return [job.rank]
        return [peer for peer in worker.failed_default_channels() if peer not in job.gone]

    def ends_to(self, peers: Collection[int]) -> list[End]:
        return [end for end in self._table.ends() if end.info.automatic and end.info.peer in peers]

    def reset(self, peers: Iterable[int], error: Error) -> None:
        """The next transfer with one of these peers makes a new channel."""
        fault = faults.pack(error)
        for peer in peers:
            self._runtime.worker.reset_default_channel(peer, fault)
            self._table.forget_default(peer)
            self._requested.discard(peer)
            self._queued_closes.pop(peer, None)

    def _create(self, peers: list[int]) -> Steps[None]:
        while not self._runtime.is_closed:
            try:
                # Each transfer keeps its own deadline, which may be later than this.
                deadline = time.monotonic() + max(self._job.setup_timeout, 1)
                yield from self._creator.create_defaults(peers, deadline)
            except Error as error:
                if isinstance(error, Timeout) and not any(p in self._job.gone for p in peers):
                    continue
                self._on_failure(peers, error)
            return

    def _on_failure(self, peers: list[int], error: Error) -> None:
        if len(peers) > 1:
            # One peer's failure must not cost the others their channels.
            for peer in peers:
                self._runtime.background.start(self._create([peer]))
        # For a lost peer, RankGone closes the channel, and keeps the messages that have arrived.
        elif peers[0] not in self._connected and not isinstance(error, PeerLost | Timeout):
            self._runtime.worker.default_channel(peers[0]).close(faults.pack(error))
            self._runtime.changes.announce()
