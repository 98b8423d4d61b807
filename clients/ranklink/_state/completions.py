"""Wakes the asyncio tasks that await native requests."""

from ranklink._async.steps import Signal


class Completions:
    def __init__(self) -> None:
        self._signals: dict[int, Signal] = {}
        self.watch = self._signals.setdefault
        """Takes a request's id and a new signal, and returns the signal that its waiters share."""

    def __len__(self) -> int:
        return len(self._signals)

    def complete(self, request_id: int) -> bool:
        """False if no request with that id is watched."""
        if signal := self._signals.pop(request_id, None):
            signal.set()
        return signal is not None

    def wake_all(self) -> None:
        for signal in list(self._signals.values()):
            signal.set()
