"""Has the local daemon dial other nodes, since only it has the key, and words the outcomes."""

from collections.abc import Iterator

from ranklink._daemon.connection import Daemon
from ranklink.cli.output import wire_text
from ranklink.cli.query import call
from ranklink.v1.node_pb2 import CheckPeersRequest, CheckPeersResponse, PeerCheck

PASSED = ("ok", "itself")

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
    "cannot_encrypt": (
        "is reachable, but the link must be encrypted and cannot be",
        "upgrade the older daemon, or install OpenSSL where it is missing",
    ),
    "incompatible": ("is reachable, but cannot link to this node", "upgrade the older daemon"),
}


def run(daemon: Daemon, addresses: list[str], *, summaries: bool = False) -> Iterator[PeerCheck]:
    peers = list(dict.fromkeys(map(wire_text, addresses)))
    for start in range(0, len(peers), _BATCH):
        request = CheckPeersRequest(peers=peers[start : start + _BATCH], summaries=summaries)
        yield from call(daemon, request, CheckPeersResponse, _TIMEOUT).checks


def fault_and_fix(check: PeerCheck) -> tuple[str, str]:
    # A newer daemon may know more outcomes.
    text, fix = _FAULTS.get(check.outcome, ("failed the check", "read both daemons' logs"))
    return f"{text} ({check.detail})" if check.detail else text, fix
