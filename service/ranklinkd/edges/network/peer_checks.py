"""Tries the handshake with other daemons, for `doctor` and `status`, without the core."""

import asyncio
import errno
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from ranklink.errors import InvalidArgument, Unavailable
from ranklink.v1.node_pb2 import PeerCheck
from ranklinkd.addresses import parse_daemon
from ranklinkd.core.records.values import Address, Viewer
from ranklinkd.edges.network import sockets, summaries
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.network.stream import Stream
from ranklinkd.peers import preamble
from ranklinkd.peers.handshake import Handshake, Reason, Refused

_MAX_PEERS = 64
_ADDRESSES_PER_NAME = 4
_ROUND_TRIPS = 2


class PeerChecks:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._in_flight: Counter[int] = Counter()

    @property
    def has_key(self) -> bool:
        return bool(self._policy.identity.keys)

    async def run(
        self, uid: int, peers: Sequence[str], own_port: int, timeout: float, viewer: Viewer | None
    ) -> list[PeerCheck]:
        """With a viewer, it also asks each peer for its summary."""
        if len(peers) > _MAX_PEERS:
            raise InvalidArgument.of("check", "len(peers)", len(peers), f"at most {_MAX_PEERS}")
        if self._in_flight[uid] + len(peers) > _MAX_PEERS:
            raise Unavailable(
                f"check: a user may have at most {_MAX_PEERS} peers under way; try again shortly"
            )
        wanted = [(peer, *parse_daemon("check", "peer", peer)) for peer in peers]
        if not self.has_key:
            return [PeerCheck(peer=peer, outcome="no_key") for peer in peers]
        deadline = time.monotonic() + timeout
        self._in_flight += {uid: len(peers)}
        try:
            by_peer = await asyncio.gather(
                *(
                    self._peer(peer, host, port or own_port, deadline, viewer)
                    for peer, host, port in wanted
                )
            )
        finally:
            self._in_flight -= {uid: len(peers)}
        return [check for checks in by_peer for check in checks]

    async def _peer(
        self, peer: str, name: str, port: int, deadline: float, viewer: Viewer | None
    ) -> list[PeerCheck]:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                hosts = await sockets.resolve(name)
        except OSError as error:
            detail = error.strerror or "the resolver does not answer"
            return [PeerCheck(peer=peer, outcome="unresolved", detail=detail)]
        addresses = [Address(host, port) for host in hosts[:_ADDRESSES_PER_NAME]]
        checks = await asyncio.gather(
            *(self._address(each, deadline, viewer) for each in addresses)
        )
        for check, address in zip(checks, addresses, strict=True):
            check.peer, check.address = peer, str(address)
        return checks

    async def _address(self, address: Address, deadline: float, viewer: Viewer | None) -> PeerCheck:
        if not self._policy.allows(address.host):
            return PeerCheck(outcome="not_allowed")
        try:
            connection = await sockets.connect_from(
                self._policy.served, address, deadline - time.monotonic()
            )
        except OSError as error:
            return _connect_failure(error)
        with closing(Stream(*await asyncio.open_connection(sock=connection))) as stream:
            return await self._handshake(stream, deadline, viewer)

    async def _handshake(self, stream: Stream, deadline: float, viewer: Viewer | None) -> PeerCheck:
        identity = self._policy.identity
        handshake = Handshake(identity, dialling=True, is_check=True, with_summary=bool(viewer))
        began, summary = time.monotonic(), None
        try:
            stream.writer.write(preamble.pack(preamble.Purpose.CHECK))
            async with asyncio.timeout(deadline - began):
                framer = await stream.run_handshake(handshake)
                round_trip = (time.monotonic() - began) / _ROUND_TRIPS
                if viewer and handshake.peer.with_summary:
                    summary = await summaries.ask(stream, framer, viewer)
        except Refused as refused:
            # Only these need their message, which says what each node has.
            is_detailed = refused.reason in (Reason.INCOMPATIBLE, Reason.ENCRYPTION)
            detail = str(refused) if is_detailed else ""
            check = PeerCheck(outcome=refused.reason, detail=detail)
        except TimeoutError:
            check = PeerCheck(outcome="no_answer")
        except (EOFError, OSError):
            check = PeerCheck(outcome="hung_up")
        except ValueError:
            check = PeerCheck(outcome=Reason.MALFORMED)
        else:
            check = PeerCheck(
                outcome="itself" if handshake.peer.boot == identity.boot else "ok",
                round_trip=round_trip,
                summary=summary,
                encrypted=handshake.is_encrypted,
            )
        check.node, check.version = handshake.peer.node, handshake.peer.release
        return check


def _connect_failure(error: OSError) -> PeerCheck:
    if isinstance(error, TimeoutError):
        return PeerCheck(outcome="silent")
    if isinstance(error, ConnectionError):
        return PeerCheck(outcome="refused")
    outcome = "no_descriptors" if error.errno in (errno.EMFILE, errno.ENFILE) else "unreachable"
    return PeerCheck(outcome=outcome, detail=sockets.errno_text(error))
