"""`status --peer`: one row for each of several nodes. The local daemon asks them."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ranklink.cli import peer_checks
from ranklink.cli.output import brief, plain, printable, table
from ranklink.cli.query import connect
from ranklink.v1.node_pb2 import PeerCheck

_HEADER = ("PEER", "NODE", "RELEASE", "KEY", "HEALTH", "JOBS", "RANKS", "NICS")
_NO_SUMMARY = "has this cluster's key, but its daemon or this one is too old to report more"
_MAX_JOBS_NAMED = 3


def report(arguments: Namespace) -> dict[str, Any]:
    return {"nodes": list(map(entry, _checks(arguments)))}


def lines(arguments: Namespace) -> list[str]:
    checks = _checks(arguments)
    notes = [printable(f"{check.peer}: {note}") for check in checks for note in _notes(check)]
    return [*table(_HEADER, map(_row, checks)), *[""] * bool(notes), *notes]


def _checks(arguments: Namespace) -> list[PeerCheck]:
    with closing(connect(arguments.run_dir)) as daemon:
        return list(peer_checks.run(daemon, arguments.peer, summaries=True))


def entry(check: PeerCheck) -> dict[str, Any]:
    return {
        "peer": check.peer,
        "address": check.address,
        "node": check.node,
        "version": check.version,
        "outcome": check.outcome,
        "health": _health(check),
        "note": _obstacle(check),
        **plain(check.summary),
    }


def _health(check: PeerCheck) -> str:
    if check.HasField("summary"):
        return "not_serving" if check.summary.problems else "serving"
    return "too_old" if check.outcome in peer_checks.PASSED else check.outcome


def _obstacle(check: PeerCheck) -> str:
    if check.HasField("summary"):
        return ""
    if check.outcome in peer_checks.PASSED:
        return _NO_SUMMARY
    return "; ".join(peer_checks.fault_and_fix(check))


def _row(check: PeerCheck) -> tuple[object, ...]:
    summary = check.summary
    nics = [f"{nic.device}:{nic.port} {nic.state}" for nic in summary.nics]
    nics += [f"{each.name} {'up' if each.up else 'down'}" for each in summary.interfaces]
    names = [brief(job.name) + " (stalled)" * job.stalled for job in summary.jobs]
    names[_MAX_JOBS_NAMED:] = ["..."] * (len(names) > _MAX_JOBS_NAMED)
    jobs = f"{summary.totals.jobs}: {', '.join(names)}" if names else summary.totals.jobs
    return (
        check.peer if check.peer in check.address else f"{check.peer} {check.address}".strip(),
        brief(check.node) or "-",
        brief(check.version) or "-",
        ",".join(summary.key_fingerprints) or "-",
        _health(check).replace("_", " "),
        *((jobs, summary.totals.ranks) if check.HasField("summary") else "--"),
        ", ".join(nics) or "-",
    )


def _notes(check: PeerCheck) -> Iterator[str]:
    return filter(None, (_obstacle(check), *check.summary.problems, *check.summary.warnings))
