"""A set of elements, kept as the edges of its runs."""

from bisect import bisect_left, bisect_right

from ranklink.collectives.ownership import Interval


class Coverage:
    def __init__(self) -> None:
        self._edges: list[int] = []

    def add(self, interval: Interval) -> None:
        first, last = (
            bisect_left(self._edges, interval.start),
            bisect_right(self._edges, interval.end),
        )
        self._edges[first:last] = [interval.start][first % 2 :] + [interval.end][last % 2 :]

    def gaps(self, interval: Interval) -> list[Interval]:
        """The parts of an interval that are not in the set."""
        first, last = (
            bisect_right(self._edges, interval.start),
            bisect_left(self._edges, interval.end),
        )
        edges = [interval.start, *self._edges[first:last], interval.end][first % 2 :]
        return [Interval(*pair) for pair in zip(edges[::2], edges[1::2], strict=False)]

    def touches(self, interval: Interval) -> bool:
        return self.gaps(interval) != [interval]
