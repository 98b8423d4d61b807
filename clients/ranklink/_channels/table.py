"""A rank's channel ends, under each name that they are looked up by. `Member.lock` covers it."""

from typing import TypeVar

from ranklink._channels.end import End

Key = TypeVar("Key")


class Ends:
    def __init__(self) -> None:
        self._by_id: dict[str, End] = {}
        self._by_native: dict[int, list[End]] = {}
        self._by_likeness: dict[object, list[End]] = {}
        self.get = self._by_id.get
        """By channel id."""
        self.values = self._by_id.values

    def __getitem__(self, channel_id: str) -> End:
        return self._by_id[channel_id]

    def add(self, end: End) -> None:
        self.discard(end.info.id)
        self._by_id[end.info.id] = end
        self._by_native.setdefault(end.native.id, []).append(end)
        self._by_likeness.setdefault(end.likeness, []).append(end)

    def discard(self, channel_id: str) -> None:
        if end := self._by_id.pop(channel_id, None):
            _unlist(self._by_native, end.native.id, end)
            _unlist(self._by_likeness, end.likeness, end)

    def clear(self) -> None:
        for index in (self._by_id, self._by_native, self._by_likeness):
            index.clear()

    def has_usable(self, like: object) -> bool:
        return any(end.is_usable for end in self._by_likeness.get(like, ()))

    def opened_on(self, native_id: int) -> End | None:
        """Ends that have yet to open may borrow the same lane."""
        return next((end for end in self._by_native.get(native_id, ()) if end.is_open), None)


def _unlist(index: dict[Key, list[End]], key: Key, end: End) -> None:
    index[key].remove(end)
    if not index[key]:
        del index[key]
