"""The daemon's real core on a virtual clock, with stand-ins for its edges and its ranks."""

import heapq
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from ranklink.errors import Error, Unavailable
from ranklinkd.core import effects, events
from ranklinkd.core.context import Config
from ranklinkd.core.node import Node
from ranklinkd.core.values import Address, Caller, Transport

PORT = 16600


@dataclass(eq=False)
class Call:
    host: "Host"
    number: int
    command: object
    is_done: bool = False
    outcome: object = None

    def result(self):
        assert self.is_done, f"still waiting: {self.command}"
        if isinstance(self.outcome, Error):
            raise self.outcome
        return self.outcome

    def cancel(self):
        self.host.calls.pop(self.number, None)
        self.host.submit(events.Cancelled(self.number))


@dataclass(eq=False)
class Pipe:
    """One end of a channel's data path, which must be handed over or released exactly once."""

    wire: effects.Wire


@dataclass(eq=False)
class Process:
    """What a rank knows: only what its daemon has told it."""

    host: "Host"
    caller: Caller
    channels: dict = field(default_factory=dict)
    remote: dict = field(default_factory=dict)
    gone: dict = field(default_factory=dict)

    def hear(self, notice):
        match notice:
            case effects.ChannelReady(channel):
                assert channel.id not in self.channels
                self.channels[channel.id] = channel
                self.remote[channel.id] = {r.name: r for r in channel.remote_regions}
            case effects.MemoryChanged(channel_id, remove, add):
                regions = self.remote[channel_id]
                for name in remove:
                    del regions[name]
                assert all(regions.get(region.name) != region for region in add), "a repeat"
                regions.update((region.name, region) for region in add)
            case effects.ChannelClosed(channel_id):
                del self.channels[channel_id], self.remote[channel_id]
            case effects.RankGone(rank, fault):
                self.gone.setdefault(rank, fault)
                for channel in list(self.channels.values()):
                    if rank in (channel.rank, channel.peer):
                        self.hear(effects.ChannelClosed(channel.id, fault))


@dataclass(eq=False)
class Connection:
    """One end of a link's TCP connection."""

    host: "Host"
    number: int
    other: "Connection" = None
    last_arrival: float = 0.0


class Host:
    def __init__(self, cluster, number):
        self.cluster = cluster
        self.name = f"node{number}"
        self.address = Address(f"10.0.0.{number + 1}", PORT)
        self.taken_ports = set()
        self.listeners = {self.address}
        self.calls, self.processes, self.connections = {}, {}, {}
        self.boot = cluster.random.randbytes(4).hex()
        config = Config(self.name, (self.address,), (PORT, PORT + 99))
        self.node = Node(config, Random(cluster.random.random()))
        self._tick_due = None

    def attach(self, uid=1000):
        session = next(self.cluster.ids)
        process = self.processes[session] = Process(self, Caller(session, uid, 100 + session))
        return process

    def detach(self, process):
        del self.processes[process.caller.session]
        self.submit(events.Detached(process.caller.session))

    def call(self, command):
        call = Call(self, next(self.cluster.ids), command)
        self.calls[call.number] = call
        self.submit(events.Called(call.number, command))
        return call

    def submit(self, event):
        for effect in self.node.handle(event, self.cluster.now):
            self._carry_out(effect)
        due = self.node.deadline
        if due is not None and (self._tick_due is None or due < self._tick_due):
            self._tick_due = due
            self.cluster.at(due, partial(self._tick, due))

    def _tick(self, due):
        if due == self._tick_due:
            self._tick_due = None
            self.submit(events.Tick())

    def _soon(self, event):
        self.cluster.at(self.cluster.now, partial(self.submit, event))

    def _carry_out(self, effect):
        cluster = self.cluster
        match effect:
            case effects.Send(number, message):
                cluster.messages += 1
                if connection := self.connections.get(number):
                    cluster.transmit(
                        connection, events.Received(connection.other.number, (message,))
                    )
            case effects.Reply(number, outcome):
                call = self.calls.pop(number)
                call.is_done, call.outcome = True, outcome
            case effects.Tell(session, notice, descriptors):
                if descriptors:
                    assert descriptors.wire.channel_id == notice.channel.id
                    cluster.pipes.remove(descriptors)
                if process := self.processes.get(session):
                    process.hear(notice)
            case effects.Release(descriptors):
                cluster.pipes.remove(descriptors)
            case effects.Wire():
                cluster.later(partial(self._wire, effect))
            case effects.Dial(target):
                cluster.later(partial(self._dial, target))
            case effects.HangUp(number):
                if connection := self.connections.pop(number, None):
                    cluster.transmit(connection, events.LinkDown(connection.other.number))
            case effects.OpenListener(address) if address.port in self.taken_ports:
                self._soon(
                    events.ListenerOpened(address, Unavailable(f"cannot listen on {address}"))
                )
            case effects.OpenListener(address):
                assert address not in self.listeners
                self.listeners.add(address)
                self._soon(events.ListenerOpened(address, None))
            case effects.CloseListener(address):
                self.listeners.remove(address)

    def _wire(self, wire):
        cluster, server = self.cluster, self.cluster.host_at(wire.server)
        mine, theirs = Pipe(wire), Pipe(wire)
        cluster.pipes |= {mine, theirs}
        self.submit(events.Wired(wire.channel_id, mine))
        arrive = partial(server.submit, events.TicketShown(wire.ticket, theirs))
        arrive() if wire.transport is Transport.SHM else cluster.later(arrive)

    def _dial(self, target):
        cluster, other = self.cluster, self.cluster.host_at(target.addresses[0])
        mine, theirs = Connection(self, next(cluster.ids)), Connection(other, next(cluster.ids))
        mine.other, theirs.other = theirs, mine
        self.connections[mine.number], other.connections[theirs.number] = mine, theirs
        # The listener is sure of the link first, and its proof travels ahead of its messages.
        up = events.LinkUp(mine.number, other.name, other.boot, self.address.host, target)
        cluster.transmit(theirs, up)
        other.submit(events.LinkUp(theirs.number, self.name, self.boot, other.address.host, None))

    def receive(self, connection, event):
        if self.connections.get(connection.number) is connection:
            if isinstance(event, events.LinkDown):
                del self.connections[connection.number]
            self.submit(event)


class Cluster:
    def __init__(self, size, seed=0, latency=0.01):
        self.random = Random(seed)
        self.latency = latency
        self.now = 0.0
        self.ids = count(1)
        self.pipes = set()
        self.messages = 0
        self._agenda = []
        self.hosts = [Host(self, number) for number in range(size)]

    def host_at(self, address):
        return next(host for host in self.hosts if host.address.host == address.host)

    def at(self, time, action):
        heapq.heappush(self._agenda, (max(time, self.now), next(self.ids), action))

    def later(self, action):
        self.at(self.now + self.random.random() * self.latency, action)

    def transmit(self, sender, event):
        receiver = sender.other
        arrival = self.now + self.random.random() * self.latency
        receiver.last_arrival = max(receiver.last_arrival, arrival)
        self.at(receiver.last_arrival, partial(receiver.host.receive, receiver, event))

    def run(self, seconds=0.5):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.now = end

    def join(self, process, rank, size, job="job", timeout=60, host=None, **options):
        """Starts a join, with the first host as its root."""
        host, root = host or process.host, self.hosts[0]
        request = {
            "caller": process and process.caller,
            "job": job,
            "secret": "",
            "rank": rank,
            "world_size": size,
            "table": "",
            "root": () if host is root else (root.address,),
            "interfaces": (),
            "lease_ttl": 60,
            "timeout": timeout,
        }
        return host.call(events.Join(**request | options))

    def start_job(self, placement, job="job"):
        """`placement` gives each rank's host. Returns the ranks, all joined."""
        processes = [self.hosts[number].attach() for number in placement]
        joins = [self.join(p, rank, len(placement), job) for rank, p in enumerate(processes)]
        self.run()
        return [Rank(p, rank, joins[rank].result().lease) for rank, p in enumerate(processes)]


@dataclass(eq=False)
class Rank:
    process: Process
    rank: int
    lease: str

    @property
    def host(self):
        return self.process.host

    def ends(self):
        """As its daemon has them."""
        return [end.report() for end in self.host.node.jobs.lease(self.lease).ends()]

    def create(self, *specs, timeout=60):
        return self.host.call(events.CreateChannels(self.lease, specs, timeout))

    def update(self, channel_id, add=(), remove=(), timeout=60):
        update = events.MemoryUpdate(channel_id, tuple(add), tuple(remove))
        return self.host.call(events.UpdateMemory(self.lease, (update,), timeout))

    def destroy(self, *ids, timeout=60):
        return self.host.call(events.DestroyChannels(self.lease, ids, timeout))

    def leave(self, error=None):
        return self.host.call(events.Leave(self.lease, error))
