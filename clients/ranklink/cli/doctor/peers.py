"""Other nodes. The local daemon dials them, since only it has the key."""

from collections.abc import Iterator

from ranklink._daemon.connection import Daemon
from ranklink.cli.doctor.finding import Finding, fault, ok, warning
from ranklink.cli.output import wire_text
from ranklink.cli.query import call
from ranklink.v1.node_pb2 import CheckPeersRequest, CheckPeersResponse, PeerCheck

_TIMEOUT = 4.0
_BATCH = 32
_SAME_KEY = "give every node the same key_file, made by `ranklink keygen`"
_FAULTS = {
    "no_key": ("was not dialled: this node's daemon has no cluster key", _SAME_KEY),
    "unresolved": ("does not resolve", "check the name, and this host's DNS or /etc/hosts"),
    "not_allowed": (
        "was not dialled: it is outside this daemon's allowed_networks",
        "add its network to allowed_networks, and reload the daemon",
    ),
    "no_descriptors": ("was not dialled", "raise the daemon's limit on open files"),
    "refused": (
        "refuses the connection: the host is up, but nothing listens there",
        "start ranklinkd there, with a key, and check its listen address and port",
    ),
    "unreachable": ("is out of reach", "check the address, that the host is up, and the route"),
    "silent": (
        "is silent",
        "check the address, that the host is up, and that no firewall drops the port",
    ),
    "no_answer": (
        "accepts the connection, but says nothing: a stopped daemon, or not a ranklink daemon",
        "check the port, and run `ranklink doctor` there",
    ),
    "hung_up": (
        "accepts the connection, and hangs up",
        "check that the port is ranklinkd's, that its allowed_networks has this node, and that "
        "it is no older than this one",
    ),
    "not_ranklink": ("is not a ranklink daemon", "name the port in that daemon's listen setting"),
    "peer_has_no_key": ("is reachable, but has no cluster key", _SAME_KEY),
    "key_differs": ("is reachable, but has a different cluster key", _SAME_KEY),
    "same_name": (
        "is another daemon with this node's name",
        "give each its own node_name, and restart the one that changed",
    ),
    "incompatible": ("is reachable, but cannot link to this node", "upgrade the older daemon"),
}


def check(daemon: Daemon, addresses: list[str], own_version: str) -> Iterator[Finding]:
    peers = list(dict.fromkeys(map(wire_text, addresses)))
    for start in range(0, len(peers), _BATCH):
        request = CheckPeersRequest(peers=peers[start : start + _BATCH])
        for result in call(daemon, request, CheckPeersResponse, _TIMEOUT).checks:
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
        yield ok("peer.ok", f"{where} is node {result.node}, and has this cluster's key: {about}")
        if result.version != own_version:
            text = f"node {result.node} runs {result.version}, and this node {own_version}"
            yield warning("peer.version_differs", text, "upgrade the older daemon")
    elif result.outcome == "itself":
        text = f"{where} is this daemon itself, node {result.node}"
        yield warning("peer.itself", text, "name another node's address")
    else:
        # A newer daemon may know more outcomes.
        text, fix = _FAULTS.get(result.outcome, ("failed the check", "read both daemons' logs"))
        detail = f" ({result.detail})" if result.detail else ""
        yield fault(f"peer.{result.outcome}", f"{where} {text}{detail}", fix)
