"""The daemon's real core on a virtual clock, with stand-ins for its edges and the network."""

import heapq
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from random import Random

from ranklink.errors import Error, Timeout, Unavailable
from ranklinkd.core.context import STALL_AFTER, Config
from ranklinkd.core.diagnosis.stall_rules import idle_seconds
from ranklinkd.core.node import Node
from ranklinkd.core.pairing import tickets
from ranklinkd.core.records import effects, events
from ranklinkd.core.records.activity import Activity, Observation, Progress
from ranklinkd.core.records.values import Address, Caller, ChannelSpec, Gid, Nic, PathData
from ranklinkd.wire import rosters

PORT = 16600
NODE_TIMEOUT = 10.0
_PER_SUBNET = 250
DISCONNECTED = "the daemon stopped during the call"


def roce(device, address, gid_index=1, speed=100_000, state="active"):
    gids = (Gid(0, "roce_v1", "::", address), Gid(gid_index, "roce_v2", "::", address))
    return Nic(device, 1, state, "ethernet", 4096, speed, gids=gids, addresses=(address,))


@dataclass(eq=False)
class Call:
    host: "Host"
    number: int
    command: object
    then: object = None
    is_done: bool = False
    outcome: object = None

    def finish(self, outcome):
        self.is_done, self.outcome = True, outcome
        if self.then:
            self.host.cluster.at(0, partial(self.then, outcome))

    def result(self):
        assert self.is_done, f"still waiting: {self.command}"
        if isinstance(self.outcome, Error):
            raise self.outcome
        return self.outcome

    def cancel(self):
        if self.host.calls.pop(self.number, None):
            self.is_done = True
            self.host.submit(events.Cancelled(self.number))


@dataclass(eq=False)
class Pipe:
    """One end of a channel's data path, which must be handed over or released exactly once."""

    channel_id: str
    host: "Host"


@dataclass(eq=False)
class Process:
    """What a rank knows: only what its daemon has told it."""

    host: "Host"
    caller: Caller
    channels: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)
    """By channel id, also of the channels that have closed."""
    remote: dict = field(default_factory=dict)
    gone: dict = field(default_factory=dict)
    tickets: dict = field(default_factory=dict)
    """By rank, those of the replacements that it knows of."""
    is_alive: bool = True
    is_stopped: bool = False
    activity: Activity = field(default_factory=Activity)
    page: object = None
    """If set, it is called for the activity."""
    queues: dict = field(default_factory=dict)
    """By channel id, until it is ready: the addresses that queue pairs were made for."""
    refuses: set = field(default_factory=set)
    """The devices that it cannot open."""

    def read(self):
        return self.page() if self.page else self.activity

    def progress(self):
        activity = self.read()
        return Progress(idle_seconds(activity), bool(activity.waits), False)

    def make_queues(self, channel_id, paths):
        assert channel_id not in self.queues
        made = tuple(
            PathData(refusal=f"cannot open {path.nic.device}")
            if path.nic and path.nic.device in self.refuses
            else _queues_at(path.local, channel_id)
            for path in paths
        )
        self.queues[channel_id] = made
        if not self.is_stopped:
            answer = events.PathsPrepared(self.caller.session, channel_id, made)
            self.host.answer(answer, self.host.cluster.delay())

    def connect_queues(self, channel, theirs):
        mine = self.queues.pop(channel.id, ())
        assert bool(theirs) == (channel.transport not in ("shm", "tcp"))
        connections = 3 if channel.transport == "ascend" else 1
        for path, queues in zip(
            channel.paths[:-connections] if theirs else (), theirs, strict=True
        ):
            assert _queues_at(path.local, channel.id) in mine
            assert _queues_at(path.remote, channel.id) == queues

    def hear(self, notice):
        match notice:
            case effects.PreparePaths(channel_id, paths):
                self.make_queues(channel_id, paths)
            case effects.FreePaths(channel_id):
                del self.queues[channel_id]
            case effects.ChannelReady(channel, queues, key):
                assert channel.id not in self.channels
                self.connect_queues(channel, queues)
                self.channels[channel.id], self.keys[channel.id] = channel, key
                self.remote[channel.id] = {r.name: r for r in channel.remote_regions}
            case effects.MemoryChanged(channel_id, remove, add):
                regions = self.remote[channel_id]
                for name in remove:
                    del regions[name]
                assert all(regions.get(region.name) != region for region in add), "a repeat"
                regions.update((region.name, region) for region in add)
            case effects.ChannelClosed(channel_id):
                del self.channels[channel_id], self.remote[channel_id]
            case effects.RankGone(rank, fault, ticket) if ticket == self.tickets.get(rank, ""):
                self.gone.setdefault(rank, fault)
                for channel in list(self.channels.values()):
                    if rank in (channel.rank, channel.peer):
                        self.hear(effects.ChannelClosed(channel.id, fault))


def _queues_at(endpoint, channel_id):
    return PathData(f"{endpoint.address} {channel_id}".encode())


@dataclass(eq=False)
class Connection:
    """One end of a link's TCP connection."""

    host: "Host"
    number: int
    other: "Connection" = None
    last_arrivals: dict = field(default_factory=dict)
    """By queue."""
    held: list = field(default_factory=list)
    """What a partition keeps from arriving. TCP delivers it later, if this end is still open."""


class Host:
    def __init__(self, cluster, number):
        self.cluster = cluster
        self.name = f"node{number}"
        self.address = Address(f"10.{number // _PER_SUBNET}.0.{number % _PER_SUBNET + 1}", PORT)
        self.served = self.address
        self.taken_ports = set()
        self.nics = ()
        self.relays = True
        self.announced, self.logged = deque(maxlen=256), deque(maxlen=256)
        self.processes = {}
        """By pid, whether they are attached or not."""
        self.start()

    def start(self):
        self.listeners = {self.address}
        self.calls, self.sessions, self.connections, self.watches = {}, {}, {}, {}
        self.boot = self.cluster.random.randbytes(4).hex()
        config = Config(
            self.name,
            (self.served,),
            (PORT, PORT + 99),
            NODE_TIMEOUT,
            rosters.size,
            stall_after=self.cluster.stall_after,
        )
        self.node = Node(config, Random(self.cluster.random.random()))
        self._tick_due = None
        self.set_nics(*self.nics)

    def set_nics(self, *nics):
        self.nics = nics
        self.submit(events.NicsChanged(nics))

    def kill(self):
        """The daemon dies, and its host's kernel closes its sockets."""
        cluster, self.node, self.boot = self.cluster, None, None
        for connection in self.connections.values():
            cluster.transmit(connection, events.LinkDown(connection.other.number))
        for call in self.calls.values():
            call.finish(DISCONNECTED)
        cluster.pipes = {pipe for pipe in cluster.pipes if pipe.host is not self}
        self.calls, self.sessions, self.connections, self.watches = {}, {}, {}, {}

    def attach(self, uid=1000, process=None, transports=("rdma",)):
        session = next(self.cluster.ids)
        process = process or Process(self, Caller(session, uid, 100 + session, 1))
        uid, pid = process.caller.uid, process.caller.pid
        process.caller = Caller(session, uid, pid, 1, transports, can_encrypt=True)
        process.queues.clear()
        self.sessions[session] = self.processes[process.caller.pid] = process
        return process

    def is_attached(self, process):
        return process.caller.session in self.sessions

    def detach(self, process):
        """The process dies."""
        process.is_alive = False
        if self.sessions.pop(process.caller.session, None):
            self.submit(events.Detached(process.caller.session, process.activity))
        for ended, pid in list(self.watches.items()):
            if pid == process.caller.pid:
                self.submit(ended)

    def call(self, command, then=None):
        call = Call(self, next(self.cluster.ids), command, then)
        self.calls[call.number] = call
        self.submit(events.Called(call.number, command))
        return call

    def submit(self, event):
        for effect in self.node.handle(event, self.cluster.now):
            self._carry_out(effect)
        due = self.node.deadline
        if due is not None and (self._tick_due is None or due < self._tick_due):
            self._tick_due = due
            self._after(due - self.cluster.now, partial(self._tick, due))

    def _tick(self, due):
        if due == self._tick_due:
            self._tick_due = None
            self.cluster.now = max(self.cluster.now, due)
            self.submit(events.Tick())

    def _after(self, delay, action):
        """Unless this daemon has died by then."""
        boot = self.boot
        self.cluster.at(self.cluster.now + delay, lambda: self.boot == boot and action())

    def answer(self, event, delay=0.0):
        self._after(delay, partial(self.submit, event))

    def _carry_out(self, effect):
        cluster = self.cluster
        match effect:
            case effects.SendMessage(number, message, queue):
                cluster.messages += 1
                if connection := self.connections.get(number):
                    received = events.Received(connection.other.number, (message,))
                    cluster.transmit(connection, received, queue)
            case effects.Announce(event):
                self.announced.append(event)
            case effects.Log():
                self.logged.append(effect)
            case effects.CheckProgress(generation, sessions):
                seen = {
                    r: self.sessions[s].progress()
                    for r, s in sessions.items()
                    if s in self.sessions
                }
                self.answer(events.ProgressChecked(generation, seen))
            case effects.Reply(number, outcome):
                self.calls.pop(number).finish(outcome)
            case effects.SendNotice(session, notice, descriptors):
                for pipe in descriptors:
                    assert pipe.channel_id == notice.channel.id
                    cluster.pipes.remove(pipe)
                if process := self.sessions.get(session):
                    process.hear(notice)
            case effects.Release(descriptors):
                cluster.pipes.remove(descriptors)
            case effects.ShareMemory():
                self._after(cluster.delay(), partial(self._share_memory, effect))
            case effects.Connect():
                self._after(cluster.delay(), partial(self._connect, effect))
            case effects.Dial(target, patience):
                self._after(cluster.delay(), partial(self._dial, target, patience))
            case effects.ProbeHost(number, target):
                if cluster.reaches(self, cluster.host_at(target.addresses[0])):
                    self.answer(events.HostAnswered(number, target.node), cluster.delay())
            case effects.HangUp(number):
                if connection := self.connections.pop(number, None):
                    cluster.transmit(connection, events.LinkDown(connection.other.number))
            case effects.WatchProcess(generation, rank, member):
                ended = events.ProcessEnded(generation, rank)
                self.watches[ended] = member.pid
                if member.pid and not self.processes[member.pid].is_alive:
                    self.answer(ended)
            case effects.UnwatchProcess(generation, rank):
                del self.watches[events.ProcessEnded(generation, rank)]
            case effects.ObserveRanks(number, ranks):
                seen = {rank: self.processes[pid] for rank, (pid, _) in ranks.items()}
                observations = {r: Observation(p.is_stopped, p.read()) for r, p in seen.items()}
                self.answer(events.RanksObserved(number, observations))
            case effects.OpenListener(address) if address.port in self.taken_ports:
                error = Unavailable(f"cannot listen on {address}")
                self.answer(events.ListenerOpened(address, error))
            case effects.OpenListener(address):
                assert address not in self.listeners
                self.listeners.add(address)
                self.answer(events.ListenerOpened(address, None))
            case effects.CloseListener(address):
                self.listeners.remove(address)

    def _obstacle(self, other):
        if not self.cluster.reaches(self, other):
            return Timeout(f"{other.address} is out of reach", cause="link_down")
        return None if other.node else Timeout("no daemon is listening", cause="daemon_down")

    def _share_memory(self, effect):
        mine, theirs = Pipe(effect.channel_id, self), Pipe(effect.channel_id, self)
        self.cluster.pipes |= {mine, theirs}
        self.submit(events.Connected(effect.channel_id, mine))
        self.answer(events.TicketShown(effect.ticket, theirs))

    def _connect(self, effect):
        cluster, server = self.cluster, self.cluster.host_at(effect.server)
        if error := self._obstacle(server):
            self.answer(events.ConnectFailed(effect.channel_id, error), 2 * bool(server.node))
            return
        mine, theirs = Pipe(effect.channel_id, self), Pipe(effect.channel_id, server)
        cluster.pipes |= {mine, theirs}
        taken = []
        for rail in effect.rails:
            ticket = tickets.for_rail(effect.ticket, rail.index)
            if server.node.expects(ticket):
                cluster.pipes.add(pipe := Pipe(effect.channel_id, server))
                server.submit(events.TicketShown(ticket, pipe))
                taken += [] if rail.server.host in cluster.mute else [rail.index]
        self.submit(events.Connected(effect.channel_id, mine, tuple(taken)))
        shown = events.TicketShown(tickets.with_rails(effect.ticket, taken), theirs)
        server.answer(shown, cluster.delay())

    def _dial(self, target, patience):
        cluster, other = self.cluster, self.cluster.host_at(target.addresses[0])
        if error := self._obstacle(other):
            self.answer(events.DialFailed(target, error), patience * (error.cause == "link_down"))
            return
        mine, theirs = Connection(self, next(cluster.ids)), Connection(other, next(cluster.ids))
        mine.other, theirs.other = theirs, mine
        self.connections[mine.number], other.connections[theirs.number] = mine, theirs
        # The listener is sure of the link first, and its proof travels ahead of its messages.
        secret = f"the secret of link {mine.number}".encode()
        up = events.LinkUp(mine.number, other.name, other.boot, self.address.host, target, secret)
        cluster.transmit(theirs, replace(up, relays=other.relays))
        host = other.address.host
        up = events.LinkUp(theirs.number, self.name, self.boot, host, None, secret)
        other.submit(replace(up, relays=self.relays))

    def receive(self, connection, event):
        if self.connections.get(connection.number) is not connection:
            return
        is_cut = not self.cluster.reaches(self, connection.other.host)
        if (is_cut or connection.held) and not isinstance(event, events.LinkUp):
            connection.held.append(event)
            return
        if isinstance(event, events.LinkDown):
            del self.connections[connection.number]
        self.submit(event)


class Cluster:
    def __init__(self, size, seed=0, latency=0.01, stall_after=STALL_AFTER):
        self.stall_after = stall_after
        self.random = Random(seed)
        self.latency = latency
        self.now = 0.0
        self.ids = count(1)
        self.pipes = set()
        self.cut_off = set()
        """Hosts that reach only each other."""
        self.mute = set()
        """Addresses whose answers to rails get lost."""
        self.messages = 0
        self._agenda = []
        self.hosts = [Host(self, number) for number in range(size)]

    def host_at(self, address):
        """On any subnet."""
        _, block, _, number = map(int, address.host.split("."))
        return self.hosts[block * _PER_SUBNET + number - 1]

    def reaches(self, one, other):
        return (one in self.cut_off) == (other in self.cut_off)

    def partition(self, hosts):
        """Replaces any earlier partition. With no hosts, it heals the network."""
        self.cut_off = set(hosts)
        for host in self.hosts:
            for connection in list(host.connections.values()):
                held, connection.held = connection.held, []
                for event in held:
                    host.receive(connection, event)

    def reset(self, connection):
        """A link breaks, and what was on its way is lost. One that is not up yet is spared."""
        ends = connection, connection.other
        if all(
            end.host.node and end.host.node.links.connection(end.other.host.name) == end.number
            for end in ends
        ):
            for end in ends:
                del end.host.connections[end.number]
                end.host.submit(events.LinkDown(end.number))

    def at(self, time, action):
        heapq.heappush(self._agenda, (max(time, self.now), next(self.ids), action))

    def delay(self):
        return self.random.random() * self.latency

    def transmit(self, sender, event, queue=None):
        """Queues overtake each other, but not the link's start or its end."""
        receiver, arrivals = sender.other, sender.other.last_arrivals
        ahead = (
            arrivals.values() if queue is None else [arrivals.get(queue, 0), arrivals.get(None, 0)]
        )
        arrivals[queue] = max([*ahead, self.now + self.delay()])
        self.at(arrivals[queue], partial(receiver.host.receive, receiver, event))

    def run(self, seconds=0.5):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            due, _, action = heapq.heappop(self._agenda)
            self.now = max(self.now, due)
            action()
        self.now = max(self.now, end)

    def join(self, process, rank, size, job="job", timeout=60, host=None, then=None, **options):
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
        return host.call(events.Join(**request | options), then)

    def start_job(self, placement, job="job"):
        """`placement` gives each rank's host. Returns the ranks, all joined."""
        processes = [self.hosts[number].attach() for number in placement]
        joins = [self.join(p, rank, len(placement), job) for rank, p in enumerate(processes)]
        self.run()
        return [Rank(p, rank, joins[rank].result()) for rank, p in enumerate(processes)]


@dataclass(eq=False)
class Rank:
    process: Process
    rank: int
    joined: object
    published: dict = field(default_factory=dict)
    """By channel id, what the rank has asked to publish."""

    @property
    def host(self):
        return self.process.host

    @property
    def lease(self):
        return self.joined.lease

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

    def restore(self, then=None, **changes):
        """Attaches to a daemon that has restarted, and tells it what the rank holds."""
        process = self.host.attach(process=self.process)
        request = {
            "caller": process.caller,
            "lease": self.lease,
            "roster": self.joined.roster,
            "rank": self.rank,
            "secret": "",
            "channels": tuple(map(self._held, process.channels.values())),
            "departures": tuple(process.gone.items()),
            "lease_ttl": 60,
        }
        return self.host.call(events.Restore(**request | changes), then)

    def _held(self, end):
        memory = tuple(self.published.get(end.id, {}).values())
        spec = ChannelSpec(
            end.peer, end.tag, end.reuse_index, end.engine, memory, automatic=end.automatic
        )
        remote = tuple(self.process.remote[end.id].values())
        ends = end.id, spec, end.transport, end.local, end.remote
        return events.HeldChannel(*ends, 0, remote, True, "", end.paths, encrypted=end.encrypted)
