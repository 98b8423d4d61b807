"""Dials and accepts the links between daemons. core/network/links.py decides when to dial."""

import asyncio
import socket
from contextlib import closing, suppress
from itertools import count

import structlog

from ranklink.errors import Cause, Error, Timeout
from ranklinkd.core.records.effects import Dial, HangUp, ProbeHost, SendMessage
from ranklinkd.core.records.events import DialFailed, HostAnswered, LinkDown, LinkUp
from ranklinkd.core.records.values import Address, Target
from ranklinkd.edges.host import interfaces
from ranklinkd.edges.network import sockets, summaries
from ranklinkd.edges.network.link_traffic import LinkTraffic
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.network.stream import Stream
from ranklinkd.edges.network.unauthenticated import Unauthenticated
from ranklinkd.edges.runtime.rejections import Rejection
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.peers import preamble
from ranklinkd.peers.frames import Framer
from ranklinkd.peers.handshake import Handshake, Refused

_log = structlog.get_logger()


class PeerLinks:
    def __init__(
        self,
        runner: Runner,
        tasks: Tasks,
        policy: Policy,
        unauthenticated: Unauthenticated,
        summarize: summaries.Summarize,
    ) -> None:
        self._runner = runner
        self._tasks = tasks
        self._policy = policy
        self._unauthenticated = unauthenticated
        self._links: dict[int, LinkTraffic] = {}
        self._ids = count()
        self._summarize = summarize
        runner.on(Dial, self._on_dial)
        runner.on(ProbeHost, self._on_probe)
        runner.on(SendMessage, self._on_send)
        runner.on(HangUp, self._on_hang_up)

    def close_revoked(self) -> None:
        """Closes the links whose key has left the key file."""
        for link in self._links.values():
            if link.key not in self._policy.identity.keys:
                link.stream.close()

    def _on_dial(self, effect: Dial) -> None:
        self._tasks.spawn(self._dial(effect.target, effect.timeout))

    def _on_probe(self, probe: ProbeHost) -> None:
        for address in self._allowed(probe.target):
            self._tasks.spawn(self._probe(probe, address))

    def _allowed(self, target: Target) -> list[Address]:
        allowed = [each for each in target.addresses if self._policy.allows(each.host)]
        if target.node and len(allowed) > 1:
            # Several hosts can have one address, such as a container bridge's. Dialling an address
            # that this host also has would reach this host.
            own = {each.address for each in interfaces.addresses()}
            if allowed[0].host not in own:
                allowed = [each for each in allowed if each.host not in own]
        return [each for address in allowed for each in interfaces.with_each_zone(address)]

    async def _probe(self, probe: ProbeHost, address: Address) -> None:
        try:
            (await sockets.connect_from(self._policy.served, address, probe.timeout)).close()
        except OSError as error:
            if not isinstance(error, ConnectionError):
                return
        self._runner.submit(HostAnswered(probe.number, probe.target.node or ""))

    def _on_send(self, effect: SendMessage) -> None:
        if link := self._links.get(effect.connection):
            link.send(effect.message, effect.queue)

    def _on_hang_up(self, effect: HangUp) -> None:
        if link := self._links.get(effect.connection):
            link.stream.close()

    async def _dial(self, target: Target, timeout: float) -> None:
        try:
            await self._dial_any(target, timeout)
        except Error as error:
            error.node = target.node
            self._runner.submit(DialFailed(target, error))

    async def _dial_any(self, target: Target, timeout: float) -> None:
        """Serves the link until it ends. Raises an Error if it comes up at no address."""
        addresses = left = self._allowed(target) or list(target.addresses[:1])
        self._policy.check_dial(addresses[0])
        errors: dict[Address, Error] = {}
        while left:
            failures: dict[Address, OSError] = {}
            reached = await sockets.connect_first(self._policy.served, left, timeout, failures)
            errors |= {each: sockets.unreachable(each, why) for each, why in failures.items()}
            if reached:
                try:
                    return await self._open(target, *reached)
                except Error as error:
                    errors[reached[0]] = error
            left = [each for each in left if each not in errors]
        # An error from a host that answered tells more than a time-out does.
        raise min(map(errors.__getitem__, addresses), key=lambda e: e.cause == Cause.LINK_DOWN)

    async def _open(self, target: Target, address: Address, connection: socket.socket) -> None:
        handshake = Handshake(self._policy.identity, dialling=True, expected=target.node)
        with closing(Stream(*await asyncio.open_connection(sock=connection))) as stream:
            try:
                stream.writer.write(preamble.pack(preamble.Purpose.LINK))
                async with asyncio.timeout(self._runner.node.limits.handshake_timeout):
                    framer = await stream.run_handshake(handshake)
            except Refused as refused:
                message = f"no link to the daemon at {address}: {refused}"
                raise refused.error.reworded(message) from refused
            except (EOFError, OSError, ValueError) as error:
                message = f"{address} accepts connections, but no daemon answers there"
                raise Timeout(message, cause=Cause.DAEMON_DOWN) from error
            await self._serve(stream, framer, handshake, target)

    async def answer(self, connection: socket.socket, origin: str, *, is_check: bool) -> None:
        """Takes over a connection whose preamble asked for a link or a check."""
        handshake = Handshake(
            self._policy.identity, dialling=False, is_check=is_check, with_summary=is_check
        )
        with closing(Stream(*await asyncio.open_connection(sock=connection))) as stream:
            try:
                async with self._unauthenticated.wait(origin):
                    framer = await stream.run_handshake(handshake)
            except Refused as refused:
                self._unauthenticated.reject(origin, Rejection.KEY, str(refused))
            except TimeoutError:
                pass
            except (EOFError, OSError, ValueError) as error:
                self._unauthenticated.reject(
                    origin, Rejection.MALFORMED, f"its handshake broke off: {error}"
                )
            else:
                if not is_check:
                    await self._serve(stream, framer, handshake, None)
                elif handshake.peer.with_summary:
                    # The dialler reports any failure to its user.
                    with suppress(EOFError, OSError, ValueError):
                        async with asyncio.timeout(self._runner.node.limits.handshake_timeout):
                            await summaries.answer(stream, framer, self._summarize)

    async def _serve(
        self, stream: Stream, framer: Framer, handshake: Handshake, target: Target | None
    ) -> None:
        number, peer = next(self._ids), handshake.peer
        link = self._links[number] = LinkTraffic(self._runner, number, stream, framer, handshake)
        if link.key not in self._policy.identity.keys:
            # A reload removed the key during the handshake.
            link.stream.close()
        local_host = link.stream.writer.get_extra_info("sockname")[0].partition("%")[0]
        traits = handshake.secret, handshake.is_encrypted, peer.relays
        self._runner.submit(LinkUp(number, peer.node, peer.boot, local_host, target, *traits))
        writing = self._tasks.spawn(link.write())
        try:
            await link.read()
        except ValueError as error:
            _log.warning("closing a link", node=peer.node, reason=str(error))
        finally:
            writing.cancel()
            del self._links[number]
            self._runner.submit(LinkDown(number))
            link.close()
