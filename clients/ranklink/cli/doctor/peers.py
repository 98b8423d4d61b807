"""Other nodes. The local daemon dials them, since only it has the key."""

from collections.abc import Iterator

from ranklink._daemon.connection import Daemon
from ranklink.cli import peer_checks
from ranklink.cli.doctor.finding import Finding, fault, ok, warning
from ranklink.v1.node_pb2 import PeerCheck


def check(daemon: Daemon, addresses: list[str], own_version: str) -> Iterator[Finding]:
    for result in peer_checks.run(daemon, addresses):
        yield from _findings(result, own_version)


def unchecked(address: str) -> Finding:
    text = f"{address} was not checked: that takes this node's daemon, which has the key"
    return fault("peer.unchecked", text, "get the daemon to answer first")


def _findings(result: PeerCheck, own_version: str) -> Iterator[Finding]:
    where = result.address or result.peer
    if result.peer not in where:
        where = f"{result.peer} ({where})"
    if result.outcome == "ok":
        about = f"ranklinkd {result.version}, round trip {result.round_trip * 1000:.2f} ms"
        about += ", encrypted" * result.encrypted
        yield ok("peer.ok", f"{where} is node {result.node}, and has this cluster's key: {about}")
        if result.version != own_version:
            text = f"node {result.node} runs {result.version}, and this node {own_version}"
            yield warning("peer.version_differs", text, "upgrade the older daemon")
    elif result.outcome == "itself":
        text = f"{where} is this daemon itself, node {result.node}"
        yield warning("peer.itself", text, "name another node's address")
    else:
        text, fix = peer_checks.fault_and_fix(result)
        yield fault(f"peer.{result.outcome}", f"{where} {text}", fix)
