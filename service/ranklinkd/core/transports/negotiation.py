"""Finds out which of a channel's RDMA paths both of its ranks can make queue pairs for."""

from dataclasses import dataclass

from ranklinkd.core.records.values import Path, Queues, RdmaAddress


@dataclass(frozen=True, slots=True)
class Terms:
    """What the server end will settle by."""

    is_required: bool
    socket: Path
    fallback: tuple[Path, ...]
    """The paths of TCP, if no RDMA path is left."""
    gaps: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Settlement:
    paths: tuple[Path, ...]
    mine: tuple[Queues, ...]
    theirs: tuple[Queues, ...]
    gaps: tuple[str, ...]


class Deal:
    """One end's part in that, from the proposal until the channel is ready."""

    def __init__(
        self, paths: tuple[Path, ...], here: tuple[RdmaAddress, ...], terms: Terms | None = None
    ) -> None:
        # Not from the roster: a port may have gone down since, or a GID have moved in its table.
        slots = {each.address: each.nic for each in here}
        self.paths = tuple(path._replace(nic=slots.get(path.local.address)) for path in paths)
        self.terms = terms
        self.is_settled = False
        self.mine: tuple[Queues, ...] | None = None
        self.theirs: tuple[Queues, ...] | None = None
        """Each has one for every path until the deal is settled, and then for those kept."""

    @property
    def orders(self) -> tuple[Path, ...]:
        """The paths that the rank is asked about."""
        return tuple(path for path in self.paths if path.nic)

    def take(self, made: tuple[Queues, ...]) -> None:
        """The rank's answers to `orders`."""
        answers = iter(made)
        self.mine = tuple(
            next(answers, _SILENCE) if path.nic else Queues(refusal="its RDMA port is not active")
            for path in self.paths
        )

    def own(self, path: Path) -> Path:
        """One of the server's paths, as the client sees it."""
        slots = {each.local: each.nic for each in self.paths}
        return path.reversed()._replace(nic=slots.get(path.remote))

    def settle(self, rank: int, peer: int) -> Settlement | None:
        """None until both ranks have answered."""
        if self.mine is None or self.theirs is None or len(self.theirs) != len(self.paths):
            return None
        kept, gaps = [], []
        for path, mine, theirs in zip(self.paths, self.mine, self.theirs, strict=True):
            refusals = [
                f"rank {who} cannot use {endpoint.address}: {queues.refusal}"
                for who, endpoint, queues in ((rank, path.local, mine), (peer, path.remote, theirs))
                if queues.refusal
            ]
            gaps += refusals
            if not refusals:
                kept.append((path, mine, theirs))
        paths, ours, others = zip(*kept, strict=True) if kept else ((), (), ())
        if paths and not paths[0].weight:
            paths = paths[0]._replace(weight=1), *paths[1:]
        return Settlement(paths, ours, others, tuple(dict.fromkeys(gaps)))


_SILENCE = Queues(refusal="it gave no answer for this path")
