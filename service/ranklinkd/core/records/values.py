"""The values that the core's tables are keyed by and its messages are made of.

Values that are built or hashed for each channel or rank are named tuples, which are faster.
"""

from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Self


class Engine(StrEnum):
    CPU = "cpu"
    CPU_TS = "cpu_ts"
    CUDA = "cuda"
    AICPU = "aicpu"
    AICPU_TS = "aicpu_ts"
    AIV = "aiv"
    CCU = "ccu"


class Role(StrEnum):
    SERVER = "server"
    CLIENT = "client"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Endpoint(NamedTuple):
    address: str
    port: int
    protocol: str = "tcp"
    location: str = "host"
    die: int = 0
    bandwidth: int = 1

    @property
    def socket_address(self) -> Address:
        return Address(self.address, self.port)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.address


class Interface(NamedTuple):
    """An endpoint and its network. Two on the same layer, network and plane can be connected."""

    endpoint: Endpoint
    layer: int = 0
    network: str = ""
    """A rank table's net instance or, for a host's own address, its subnet."""
    plane: str = ""
    backups: tuple[str, ...] = ()
    is_absent: bool = False
    """Whether its node lacks the address that the rank table gives it."""


@dataclass(frozen=True, slots=True)
class Subnet:
    nic: str = ""
    network: str = ""


@dataclass(frozen=True, slots=True)
class HostAddress:
    """One of this machine's addresses."""

    address: str
    subnet: Subnet
    speed: int = 0
    """In Mb/s, or 0 if unknown."""


@dataclass(frozen=True, slots=True)
class Gid:
    index: int
    type: str
    """One of "roce_v2", "roce_v1" or "infiniband"."""
    text: str
    """Its 16 bytes, written as an IPv6 address."""
    address: str = ""
    """The IP address that it stands for. An InfiniBand GID has none."""


@dataclass(frozen=True, slots=True)
class Nic:
    """One port of an RDMA device."""

    device: str
    port: int
    state: str
    """One of "active", "armed", "initializing" or "down"."""
    link_layer: str
    """Either "ethernet" or "infiniband"."""
    mtu: int
    speed: int
    """In Mb/s, or 0 if unknown."""
    numa_node: int | None = None
    lid: int = 0
    gids: tuple[Gid, ...] = ()
    addresses: tuple[str, ...] = ()
    """Its IP addresses that the daemon listens on: its GIDs' or, on InfiniBand, its IPoIB ones."""
    manager_lid: int = 0

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def is_active(self) -> bool:
        return self.state == "active"


@dataclass(frozen=True, slots=True)
class Inventory:
    """The RDMA NICs that a daemon's listen addresses cover."""

    nics: tuple[Nic, ...] = ()
    absence: str = ""
    """Why there are none, worded to follow "the node has no RDMA NIC: "."""


@dataclass(frozen=True, slots=True)
class RdmaOptions:
    """Which of its node's RDMA ports a rank wants. types.proto explains the fields."""

    devices: str = ""
    devices_from_nccl: bool = False
    gid_index: int | None = None
    gid_index_from_nccl: bool = False
    nearest: tuple[str, ...] = ()
    ignores_hosts: bool = False


@dataclass(frozen=True, slots=True)
class Placement:
    """The addresses that a rank may use: its rank table's, and some or all of its node's."""

    interfaces: tuple[Interface, ...] = ()
    hosts: tuple[str, ...] = ()
    host_port: int = 0
    note: str = ""
    """Why it does not have a port that the rank table gives it."""
    pod: str = ""
    rdma: RdmaOptions | None = None


@dataclass(frozen=True, slots=True)
class AddressFilter:
    """Which of its node's addresses a rank asks for. job.proto gives the grammar."""

    host_address: str = ""
    interfaces: str = ""
    family: str = ""
    nccl_interfaces: str = ""


@dataclass(frozen=True, slots=True)
class GidSlot:
    device: str
    port: int
    gid_index: int


@dataclass(frozen=True, slots=True)
class RdmaAddress:
    """An address of an active RDMA port: an IP address or, if InfiniBand has none, the GID."""

    address: str
    nic: GidSlot
    speed: int = 1
    prefix: str = ""
    """The InfiniBand subnet. Empty for RoCE."""
    manager_lid: int = 0


@dataclass(frozen=True, slots=True)
class PathData:
    """What a rank has prepared for one path, or why it could not. Only its peer reads `opaque`."""

    opaque: bytes = b""
    refusal: str = ""


class RankListener(NamedTuple):
    """Where a rank listens for a path: on its host, and on the path's NIC."""

    address: str
    port: int
    nic_port: int
    lowest_port: int = 0


class Path(NamedTuple):
    """One of the connections beneath a channel."""

    local: Endpoint
    remote: Endpoint
    weight: int = 1
    nic: GidSlot | None = None
    is_lost: bool = False
    listener: RankListener | None = None
    is_guess: bool = False

    def reversed(self) -> "Path":
        return Path(self.remote, self.local, self.weight, is_guess=self.is_guess)


@dataclass(frozen=True, slots=True)
class Route:
    paths: tuple[Path, ...]
    """The primary one first."""
    downgrade: str = ""
    routed: Path | None = None
    """Between the nodes' own addresses, which do not depend on the rails."""


class Region(NamedTuple):
    name: str
    nbytes: int
    token: int = 0
    opaque: bytes = b""


Labels = tuple[tuple[str, str], ...]
"""Names and values, as a rank gives them."""


@dataclass(frozen=True, slots=True)
class Caller:
    """A process that has attached, as the kernel describes it."""

    session: int
    uid: int
    pid: int
    started: int
    transports: tuple[str, ...] = ()
    """The transports for which it answers PreparePaths."""
    heals: bool = False
    """Whether it can take a channel that heals."""
    labels: Labels = ()
    can_encrypt: bool = False


def user_of(caller: Caller | None) -> int | None:
    """The user whose quotas a caller draws on. All callers with no token count as one."""
    return caller.uid if caller else None


@dataclass(frozen=True, slots=True)
class JobKey:
    name: str
    owner: str
    """A uid or the hash of a secret, so that strangers who use the same name never meet."""


@dataclass(frozen=True, slots=True)
class Site:
    node: str
    endpoints: tuple[Endpoint, ...]
    subnets: tuple[Subnet, ...] = ()
    root_address: str = ""
    rdma: tuple[RdmaAddress, ...] = ()


class Member(NamedTuple):
    site: int
    pid: int
    ticket: str
    started: int
    interfaces: tuple[Interface, ...] = ()
    hosts: tuple[str, ...] = ()
    host_port: int = 0
    note: str = ""
    pod: str = ""
    rdma: RdmaOptions | None = None
    since: int = 0

    @property
    def replacement_ticket(self) -> str:
        """Tells apart the processes that have had one rank. It is empty for the first."""
        return self.ticket if self.since else ""


@dataclass(frozen=True, slots=True)
class Decision:
    round: int = 0
    id: str = ""
    proposal: str = ""
    flag: bool = False
    absent: tuple[int, ...] = ()
    excluded: tuple[int, ...] = ()
    replaced: tuple[int, ...] = ()
    reconnecting: tuple[int, ...] = ()
    root: str = ""


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Roster:
    generation: str
    job: str
    root: str
    sites: tuple[Site, ...]
    members: tuple[Member, ...]
    decision: Decision = Decision()
    encrypted: bool = False

    def site_of(self, rank: int) -> Site:
        return self.sites[self.members[rank].site]


class ChannelSpec(NamedTuple):
    """What one end asks for."""

    peer: int
    tag: str
    reuse_index: int = 0
    engine: Engine = Engine.CPU
    memory: tuple[Region, ...] = ()
    transport: str | None = None
    local: Endpoint | None = None
    remote: Endpoint | None = None
    automatic: bool = False


class ChannelKey(NamedTuple):
    """A channel's identity, which its two ends compute alike."""

    generation: str
    lower: int
    higher: int
    server: Endpoint
    client: Endpoint
    engine: Engine
    tag: str
    reuse_index: int
    automatic: bool

    @classmethod
    def of(
        cls, generation: str, rank: int, spec: ChannelSpec, local: Endpoint, remote: Endpoint
    ) -> Self:
        if rank < spec.peer:
            ends = rank, spec.peer, local, remote
        else:
            ends = spec.peer, rank, remote, local
        return cls(generation, *ends, spec.engine, spec.tag, spec.reuse_index, spec.automatic)

    @property
    def name(self) -> str:
        """For people. Different keys can have the same name."""
        suffix = f"_{self.reuse_index}" if self.reuse_index else ""
        return f"{self.tag}_{self.lower}_{self.higher}{suffix}"

    def other(self, rank: int) -> int:
        return self.higher if rank == self.lower else self.lower

    def role(self, rank: int) -> Role:
        return Role.SERVER if rank == self.lower else Role.CLIENT

    def endpoints(self, rank: int) -> tuple[Endpoint, Endpoint]:
        """That rank's endpoint, and its peer's."""
        return (self.server, self.client) if rank == self.lower else (self.client, self.server)


class Target(NamedTuple):
    """A daemon to dial. A root is known only by its addresses until it has answered."""

    addresses: tuple[Address, ...]
    node: str | None = None


@dataclass(frozen=True, slots=True)
class Viewer:
    """Whose jobs a caller may look at."""

    uid: int | None = None
    sees_all: bool = False
    generation: str = ""
    """The generation of the lease that the caller has shown, if any."""

    def sees(self, uids: Container[int], generation: str = "") -> bool:
        return (
            self.sees_all or self.uid in uids or bool(generation and generation == self.generation)
        )
