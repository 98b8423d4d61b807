"""Carries a driver's opaque data between two ranks, and finds the paths that both have prepared."""

from ranklink.errors import Unavailable
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.values import Path, PathData
from ranklinkd.core.transports.choice import Choice, narrow
from ranklinkd.core.transports.driver import Driver

_NO_ANSWER = PathData(refusal="it gave no answer for this path")


class Exchange:
    """One end's part, from the proposal until the channel is ready."""

    def __init__(
        self, driver: Driver, paths: tuple[Path, ...], listeners: Listeners, choice: Choice | None
    ) -> None:
        """Only the server end has a `choice`."""
        self.driver = driver
        self.is_finished = False
        self.mine: tuple[PathData, ...] | None = None
        self.theirs: tuple[PathData, ...] | None = None
        """Each has an item for every proposed path and, once finished, for every kept path."""
        self._choice = choice
        self._refused: dict[int, PathData] = {}
        localized = list(paths)
        for index, path in enumerate(paths):
            try:
                localized[index] = driver.localize(path, listeners)
            except Unavailable as error:
                self._refused[index] = PathData(refusal=str(error))
        self.paths = tuple(localized)

    @property
    def paths_to_prepare(self) -> tuple[Path, ...]:
        return tuple(path for index, path in enumerate(self.paths) if index not in self._refused)

    def on_prepared(self, data: tuple[PathData, ...]) -> None:
        """Takes the rank's answer for each of `paths_to_prepare`."""
        answers = iter(data)
        self.mine = tuple(
            self._refused.get(index) or next(answers, _NO_ANSWER)
            for index in range(len(self.paths))
        )

    def finish_at_server(self) -> Choice | None:
        """The final choice, or None until both ranks have answered. Raises as `narrow` does."""
        choice, mine, theirs = self._choice, self.mine, self.theirs
        if choice is None or mine is None or theirs is None or len(theirs) != len(self.paths):
            return None
        key, kept, refusals = choice.pair.key, [], []
        for index, path in enumerate(self.paths):
            ends = (key.lower, path.local, mine[index]), (key.higher, path.remote, theirs[index])
            refusals += [
                f"rank {rank} cannot use {endpoint.address}: {data.refusal}"
                for rank, endpoint, data in ends
                if data.refusal
            ]
            if not (mine[index].refusal or theirs[index].refusal):
                kept.append(index)
        self.is_finished = True
        self.mine, self.theirs = (tuple(each[index] for index in kept) for each in (mine, theirs))
        paths = [self.paths[index] for index in kept]
        if paths and not paths[0].weight:
            # Only backups are left, so the first must carry the data.
            paths[0] = paths[0]._replace(weight=1)
        return narrow(choice, tuple(paths), tuple(dict.fromkeys(refusals)))

    def finish_at_client(
        self, paths: tuple[Path, ...], theirs: tuple[PathData, ...]
    ) -> tuple[Path, ...]:
        """Takes the paths that the server kept, and returns them localized."""
        self.is_finished, self.theirs = True, theirs
        localized = {(path.local, path.remote): path for path in self.paths}
        return tuple(
            localized.get((path.local, path.remote), path)._replace(weight=path.weight)
            for path in paths
        )
