"""Finds the directions between nodes in which collectives' messages are slow.

A message is timed from when both its ranks were ready, so a late rank does not make a link slow.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import median_high
from typing import NamedTuple

from ranklink.spans import Span
from ranklinkd.core.records.timelines import SlowLink, Trace
from ranklinkd.core.work import Steps, chunks

_MIN_BUSY_SHARE = 0.1
# A link is slow at this share of the other links' median rate, and always under 0.8 Gbit/s.
_SHARE_OF_OTHERS = 0.25
_SLOW_BYTES_PER_SECOND = 100e6
# Over this rate, the time goes to the hosts' cores as much as to the wire.
_FAST_BYTES_PER_SECOND = 1e9
# Busy cores slow some messages and a slow link all, so the quicker ones give a link's rate.
_QUANTILE = 0.75


class _Transfer(NamedTuple):
    start: float
    end: float
    nbytes: int


def slow_links(trace: Trace, spans: Mapping[int, Sequence[Span]]) -> Steps[list[SlowLink]]:
    """The slowest first."""
    links, length = [], _length(spans, trace)
    for nodes, transfers in (yield from _transfers(trace, spans)).items():
        bursts = yield from _bursts(transfers)
        busy = sum(each.end - each.start for each in bursts)
        links.append(SlowLink(*nodes, _rate(bursts), min(busy / length, 1.0)))
    links.sort(key=lambda link: link.bytes_per_second)
    typical = median_high(link.bytes_per_second for link in links) if links else 0.0
    limit = min(max(_SLOW_BYTES_PER_SECOND, _SHARE_OF_OTHERS * typical), _FAST_BYTES_PER_SECOND)
    return [it for it in links if it.bytes_per_second < limit and it.busy_share >= _MIN_BUSY_SHARE]


def _length(spans: Mapping[int, Sequence[Span]], trace: Trace) -> float:
    """The time that the spans cover. A busy job fills a sample before its end."""
    if any(rank.missed for rank in trace.ranks):
        return max([1e-3, *(own[-1].end for own in spans.values() if own)])
    return trace.seconds


def _transfers(
    trace: Trace, spans: Mapping[int, Sequence[Span]]
) -> Steps[dict[tuple[str, str], list[_Transfer]]]:
    ends: defaultdict[tuple[int, int, int, int], tuple[list[Span], list[Span]]]
    ends = defaultdict(lambda: ([], []))
    for rank, own in spans.items():
        for chunk in chunks(own):
            for span in chunk:
                if span.is_step and span.peer in spans and not span.has_failed:
                    is_receive = span.operation == "recv"
                    ranks = (span.peer, rank) if is_receive else (rank, span.peer)
                    ends[*ranks, span.context, span.tag][is_receive].append(span)
            yield
    transfers = defaultdict(list)
    for (source, target, *_), (sends, receives) in ends.items():
        sender, receiver = trace.ranks[source], trace.ranks[target]
        if sender.node != receiver.node and len(sends) == len(receives):
            for send, receive in zip(sorted(sends), sorted(receives), strict=True):
                # The latest that it can have begun, so a clock's error never makes a link slow.
                sent = send.start + sender.clock_error + receiver.clock_error
                start = max(sent, receive.start)
                transfers[sender.node, receiver.node].append(
                    _Transfer(start, max(receive.end, start + 1e-6), receive.nbytes)
                )
        yield
    return transfers


def _bursts(transfers: list[_Transfer]) -> Steps[list[_Transfer]]:
    """Joins the transfers that overlap, since they share the link."""
    bursts: list[_Transfer] = []
    for chunk in chunks(sorted(transfers)):
        for each in chunk:
            if bursts and each.start <= (last := bursts[-1]).end:
                bursts[-1] = _Transfer(
                    last.start, max(last.end, each.end), last.nbytes + each.nbytes
                )
            else:
                bursts.append(each)
        yield
    return bursts


def _rate(bursts: Sequence[_Transfer]) -> float:
    rates = sorted((it.nbytes / max(it.end - it.start, 1e-6), it.nbytes) for it in bursts)
    totals = list(accumulate(nbytes for _, nbytes in rates))
    ranked = zip(rates, totals, strict=True)
    return next(rate for (rate, _), total in ranked if total >= _QUANTILE * totals[-1])
