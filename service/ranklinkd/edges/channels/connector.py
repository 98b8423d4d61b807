"""Makes the descriptors of new channels."""

import asyncio
from collections import Counter, defaultdict, deque
from contextlib import ExitStack

from ranklink.errors import PermissionDenied
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records.effects import Connect, Release, ShareMemory
from ranklinkd.core.records.events import Connected, ConnectFailed, TicketShown
from ranklinkd.core.records.values import Address
from ranklinkd.edges.channels import descriptors
from ranklinkd.edges.channels.descriptors import Descriptors
from ranklinkd.edges.channels.rails import Rails
from ranklinkd.edges.network import sockets
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.edges.runtime.tasks import Tasks
from ranklinkd.peers import preamble

# Keeps a large batch from holding a descriptor for every channel at once.
_DIALS_PER_SERVER = 16
_SHARES_PER_TURN = 8
_CONNECT_TIMEOUT = 2.0


class Connector:
    def __init__(self, runner: Runner, tasks: Tasks, policy: Policy) -> None:
        self._runner = runner
        self._tasks = tasks
        self._policy = policy
        self._rails = Rails(policy, _CONNECT_TIMEOUT)
        self._undialled: defaultdict[Address, deque[Connect]] = defaultdict(deque)
        self._diallers: Counter[Address] = Counter()
        self._unshared: deque[ShareMemory] = deque()
        runner.on(Connect, self._on_connect)
        runner.on(ShareMemory, self._on_share_memory)
        runner.on(Release, lambda effect: descriptors.close(effect.descriptors))

    def _on_connect(self, effect: Connect) -> None:
        self._undialled[effect.server].append(effect)
        if self._diallers[effect.server] < _DIALS_PER_SERVER:
            self._diallers[effect.server] += 1
            self._tasks.spawn(self._dial_all(effect.server))

    def _on_share_memory(self, effect: ShareMemory) -> None:
        self._unshared.append(effect)
        if len(self._unshared) == 1:
            asyncio.get_running_loop().call_soon(self._share_some)

    def _share_some(self) -> None:
        """A few at a time, so that ranks take their descriptors before more are made."""
        for _ in range(min(len(self._unshared), _SHARES_PER_TURN)):
            self._share(self._unshared[0])
            self._unshared.popleft()
        if self._unshared:
            asyncio.get_running_loop().call_soon(self._share_some)

    def _share(self, effect: ShareMemory) -> None:
        try:
            client, server = descriptors.shared_memory()
        except OSError as error:
            failure = sockets.shortage("make shared memory", error)
            self._runner.submit(ConnectFailed(effect.channel_id, failure))
        else:
            self._runner.submit(Connected(effect.channel_id, client))
            self._runner.submit(TicketShown(effect.ticket, server))

    async def _dial_all(self, server: Address) -> None:
        waiting = self._undialled[server]
        while waiting:
            await self._dial(waiting.popleft())
            await asyncio.sleep(0)
        self._diallers[server] -= 1
        if not self._diallers[server]:
            del self._diallers[server], self._undialled[server]

    async def _dial(self, effect: Connect) -> None:
        try:
            if effect.server.host != effect.client.host:
                self._policy.check_dial(effect.server)
            with ExitStack() as stack:
                rails = await self._rails.dial(effect, stack) if effect.rails else {}
                primary = stack.enter_context(
                    await sockets.connect(effect.server, _CONNECT_TIMEOUT, effect.client.host)
                )
                ticket = tickets.with_rails(effect.ticket, rails)
                # A new connection's buffer always has room for this.
                primary.send(preamble.pack(preamble.Purpose.DATA, ticket))
                made = Descriptors(*(each.detach() for each in (primary, *rails.values())))
            self._runner.submit(Connected(effect.channel_id, made, tuple(rails)))
        except PermissionDenied as error:
            self._runner.submit(ConnectFailed(effect.channel_id, error))
        except OSError as error:
            self._rails.retry_soon(effect)
            failure = sockets.unreachable(effect.server, error)
            self._runner.submit(ConnectFailed(effect.channel_id, failure))

    def accept(self, ticket: bytes, connection: int) -> None:
        """Takes over a data connection that has arrived for a channel's server end."""
        self._runner.submit(TicketShown(ticket, Descriptors(connection)))
