"""The channel ends that a rank holds, and the creates that it has in flight."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from ranklink._async.steps import Steps, poll
from ranklink._base import faults
from ranklink._channels.end import End, SpecKey
from ranklink._state.runtime import Runtime
from ranklink.errors import Error
from ranklink.v1.channel_pb2 import ChannelSpec

Key = TypeVar("Key")

# How long a channel that has ended waits for the peer to read why.
_LINGER_SECONDS = 5.0


class ChannelTable:
    """Callers hold `Runtime.lock` to change it or to go through it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_id: dict[str, End] = {}
        self._by_native: dict[int, list[End]] = {}
        self._by_spec: dict[SpecKey, list[End]] = {}
        self._defaults: dict[int, End] = {}
        self._creating: Counter[SpecKey] = Counter()
        self._with_regions: dict[SpecKey, list[ChannelSpec]] = {}
        self._finished: list[End] = []
        self.get = self._by_id.get
        """By channel id."""
        self.ends = self._by_id.values
        self.defaults: Mapping[int, End] = self._defaults
        """The default channels that have connected, by peer."""
        self.creating_with_regions: Mapping[SpecKey, Sequence[ChannelSpec]] = self._with_regions
        """The specs in flight that list regions."""

    def __getitem__(self, channel_id: str) -> End:
        return self._by_id[channel_id]

    def has_usable(self, key: SpecKey) -> bool:
        return any(end.is_usable for end in self._by_spec.get(key, ()))

    def opened_on(self, native_id: int) -> End | None:
        """Several ends may name one native default channel, but only one of them opens it."""
        return next((end for end in self._by_native.get(native_id, ()) if end.is_open), None)

    def add(self, end: End) -> None:
        self._remove(end.info.id)
        self._by_id[end.info.id] = end
        self._by_native.setdefault(end.native.id, []).append(end)
        self._by_spec.setdefault(end.spec_key, []).append(end)

    def set_default(self, end: End) -> None:
        self._defaults[end.info.peer] = end

    def forget_default(self, peer: int) -> None:
        self._defaults.pop(peer, None)

    def is_creating(self, key: SpecKey) -> bool:
        return key in self._creating

    def begin_create(
        self, keys: list[SpecKey], with_regions: Mapping[SpecKey, list[ChannelSpec]]
    ) -> None:
        self._creating.update(keys)
        self._with_regions.update(with_regions)

    def end_create(
        self, keys: list[SpecKey], with_regions: Mapping[SpecKey, list[ChannelSpec]]
    ) -> None:
        with self._runtime.changing():
            for key in keys:
                if left := self._creating.pop(key) - 1:
                    self._creating[key] = left
            for key in with_regions:
                del self._with_regions[key]
            self._remove_finished()

    def close_after_reading(self, end: End, error: Error) -> None:
        """What the peer has sent can still be received. The end is released in the background."""
        end.native.close_after_reading(faults.pack(error))
        self._runtime.background.start(self.release(end, time.monotonic() + _LINGER_SECONDS))

    def release(self, end: End, deadline: float) -> Steps[None]:
        """Frees an end that is closed, unless its peer is frozen in the middle of a copy."""
        released = yield from poll(lambda: end.native.release(impatient=False), deadline)
        if released or end.native.release(impatient=True):
            with self._runtime.lock:
                end.forget_all()
                self.remove_if_finished(end)

    def remove_if_finished(self, end: End) -> None:
        """An end is finished once the daemon has dropped it and it has no transport."""
        if not end.is_listed and not end.has_transport:
            self._finished.append(end)
        self._remove_finished()

    def _remove_finished(self) -> None:
        # The answer to a create in flight may name a finished end, so it must still be found.
        while self._finished and not self._creating:
            end = self._finished.pop()
            if not end.has_transport:
                end.forget_all()
                self._remove(end.info.id)

    def _remove(self, channel_id: str) -> None:
        if end := self._by_id.pop(channel_id, None):
            _unindex(self._by_native, end.native.id, end)
            _unindex(self._by_spec, end.spec_key, end)

    def clear(self) -> None:
        for index in (self._by_id, self._by_native, self._by_spec):
            index.clear()


def _unindex(index: dict[Key, list[End]], key: Key, end: End) -> None:
    index[key].remove(end)
    if not index[key]:
        del index[key]
