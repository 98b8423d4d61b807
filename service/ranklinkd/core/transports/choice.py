"""Chooses a channel's transport: the one that a rank requested, or else the first usable one."""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from ranklink.errors import Unavailable
from ranklinkd.core.limits import NOTE_CHARACTERS
from ranklinkd.core.records.values import Path
from ranklinkd.core.transports.driver import Driver, Pair, Proposal
from ranklinkd.core.transports.registry import DRIVERS


class Choice(NamedTuple):
    pair: Pair
    driver: Driver
    paths: tuple[Path, ...]
    gaps: tuple[str, ...]
    rejected: str
    """The best transport that the pair should have had, and why it does not."""
    remarks: tuple[str, ...] = ()

    @property
    def is_encrypted(self) -> bool:
        return self.pair.must_encrypt and self.pair.has_data_path and self.driver.encrypts

    @property
    def note(self) -> str:
        """Why the channel is slower than the nodes' hardware allows. Empty if it is not."""
        notes = [f"{self.driver.label}, not {self.rejected}"] if self.rejected else []
        if self.gaps:
            notes.append(f"{self.driver.gap_note}: {'; '.join(self.gaps)}")
        return "; ".join((*notes, *self.remarks))[:NOTE_CHARACTERS]


def choose(pair: Pair) -> Choice:
    """Raises Unavailable if the requested transport is not usable."""
    if pair.requested:
        return _first_usable(pair, [driver_of(pair.requested)], "")
    return _first_usable(pair, DRIVERS.values(), "")


def narrow(choice: Choice, kept: tuple[Path, ...], refusals: tuple[str, ...]) -> Choice:
    """Keeps the paths that both ranks have prepared. With none, it chooses the next transport."""
    pair, driver, gaps = choice.pair, choice.driver, refusals + choice.gaps
    if kept:
        # The routed path does not depend on any rail, so it outlives their failures.
        connection = (pair.route.routed or pair.route.paths[0])._replace(weight=0)
        connections = (connection,) * (1 + driver.control_connections)
        return choice._replace(paths=kept + connections, gaps=gaps)
    rejected = _reject(pair, driver, gaps)
    # The two ends make one exchange at most.
    rest = [each for each in DRIVERS.values() if not each.exchanges]
    return _first_usable(pair, rest, choice.rejected or rejected)


def driver_of(transport: str) -> Driver:
    """For a name that another daemon has sent, which may be a later release."""
    if transport not in DRIVERS:
        raise Unavailable(
            f"a daemon has no transport {transport!r}; upgrade it, or use one of "
            f"{', '.join(DRIVERS)}"
        )
    return DRIVERS[transport]


def _first_usable(pair: Pair, drivers: Iterable[Driver], rejected: str) -> Choice:
    for driver in sorted(drivers, key=attrgetter("priority")):
        is_usable, paths, gaps, remarks = _propose(pair, driver)
        if is_usable:
            return Choice(pair, driver, paths, gaps, rejected, remarks)
        reason = _reject(pair, driver, gaps)
        rejected = rejected or reason
    raise AssertionError("the last driver must accept every pair")


def _propose(pair: Pair, driver: Driver) -> Proposal:
    proposal = driver.propose(pair)
    is_clear = not (driver.encrypts or driver.shares_memory)
    if pair.must_encrypt and is_clear and (proposal.is_usable or pair.requested):
        return Proposal(False, gaps=("it has no encryption, which this job requires",))
    if proposal.is_usable and driver.exchanges:
        ranks = zip((pair.key.lower, pair.key.higher), pair.rank_transports, strict=True)
        unable = [rank for rank, transports in ranks if driver.name not in transports]
        if unable:
            gaps = (f"rank {rank}'s client does not drive {driver.label}" for rank in unable)
            return Proposal(False, gaps=tuple(gaps))
    return proposal


def _reject(pair: Pair, driver: Driver, gaps: tuple[str, ...]) -> str:
    """The reason for the channel's note. Raises Unavailable if the transport was requested."""
    if pair.requested:
        advice = f"{driver.advice}, or " if driver.advice else ""
        raise Unavailable(
            f"channel {pair.key.name!r} cannot use {driver.name}: {'; '.join(gaps)}; {advice}"
            "leave the choice of transport to the daemon",
            ranks=[pair.key.lower, pair.key.higher],
        )
    return f"{driver.label}: {'; '.join(gaps)}" if gaps else ""
