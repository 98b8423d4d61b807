"""Resolves the settings of `init`: from its arguments, else the environment, else the launcher."""

import math
from dataclasses import dataclass, field
from ipaddress import ip_address

from ranklink import nic_filter
from ranklink._base import checks
from ranklink._base.checks import PathLike
from ranklink._base.environment import Given, as_utf8, first_set, given, variable
from ranklink._channels import drivers
from ranklink._channels.drivers.interface import Driver
from ranklink._config import launcher_variables
from ranklink._config.launcher_variables import Launch
from ranklink.collectives.preferences import Preference, from_setting
from ranklink.collectives.schedule import Operation
from ranklink.errors import InvalidArgument

MAX_RANKS = 1 << 20
SETUP_TIMEOUT = 120.0
_TRANSFER_TIMEOUT = 1800.0
_MAX_HCCL_TIMEOUT = (1 << 31) - 1
_STAGING_MIB, _MAX_STAGING_MIB = 64, 65536
_MAX_JOB_LENGTH = 255
_MAX_TEXT_LENGTH = 4096
_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_HCCL_FAMILIES = {"af_inet": "ipv4", "af_inet6": "ipv6"}


@dataclass(frozen=True)
class Options:
    rank: int
    world_size: int
    """0 if it comes from the rank table."""
    job: str
    root: str
    secret: str = field(repr=False)
    rank_table: Given | None
    run_dir: PathLike | None
    transport: str
    encrypt: bool
    replace: bool | None
    is_restarted: bool
    """Whether the launcher has started this process as a replacement."""
    setup_timeout: float
    transfer_timeout: float
    entry_log: bool
    staging_bytes: int
    algorithms: dict[Operation, Preference]
    host_address: str
    interfaces: str
    family: str
    nccl_interfaces: str
    drivers: dict[str, Driver] = field(compare=False)


def resolve(
    *,
    rank: int | None = None,
    world_size: int | None = None,
    job: str | None = None,
    root: str | None = None,
    secret: str | None = None,
    rank_table: PathLike | None = None,
    run_dir: PathLike | None = None,
    transport: str | None = None,
    timeout: float | None = None,
    replace: bool | None = None,
    encrypt: bool | None = None,
) -> Options:
    given_rank = given("rank", rank, "RANK", "RANK_ID", parse=int)
    given_size = given("world_size", world_size, "WORLD_SIZE", parse=int)
    given_job = given("job", job, "RANKLINK_JOB", parse=as_utf8)
    given_table = given("rank_table", rank_table, "RANKLINK_RANK_TABLE", "RANK_TABLE_FILE")
    given_transport = given("transport", transport, "RANKLINK_TRANSPORT")

    size = checks.integer("init", *given_size, 1, MAX_RANKS) if given_size else 0
    launch = launcher_variables.find(has_rank=given_rank is not None, size=size)
    # A job of another size is not the one that the launcher started.
    if launch.size and size in (0, launch.size[1]):
        given_rank, size = launch.rank, checks.integer("init", *launch.size, 1, MAX_RANKS)
    if given_rank is None and (size > 1 or (given_table and not size)):
        raise InvalidArgument.of("init", "rank", None, "the argument, or RANK or RANK_ID to be set")
    if given_rank and not (size or given_table):
        expected = "the argument, WORLD_SIZE or a rank table"
        raise InvalidArgument.of("init", "world_size", None, expected)
    given_job = given_job or ("the job's name from the launcher", as_utf8(launch.job))
    transport = drivers.check_name("init", *given_transport) if given_transport else ""
    # A program cannot turn off what its operator has asked for.
    is_asked = encrypt is not None and checks.flag("init", "encrypt", encrypt)
    encrypt = _switch("RANKLINK_ENCRYPT") or is_asked
    return Options(
        rank=checks.integer("init", *given_rank, 0, (size or MAX_RANKS) - 1) if given_rank else 0,
        world_size=size if size or given_table else 1,
        job=checks.text("init", *given_job, _MAX_JOB_LENGTH),
        root=_root(root, launch, has_table=given_table is not None),
        secret=_secret(given("secret", secret, "RANKLINK_SECRET", parse=as_utf8)),
        rank_table=given_table,
        run_dir=run_dir,
        transport=transport,
        encrypt=encrypt,
        replace=None if replace is None else checks.flag("init", "replace", replace),
        is_restarted=_switch("RANKLINK_REPLACE"),
        setup_timeout=setup_timeout("init", timeout),
        transfer_timeout=_transfer_timeout(timeout),
        entry_log=_entry_log(),
        staging_bytes=_staging_bytes(),
        algorithms=preferred_algorithms(),
        host_address=_host_address(),
        interfaces=_interfaces(),
        family=_family(),
        nccl_interfaces=_nccl_interfaces(),
        drivers=drivers.load(transport, encrypt=encrypt),
    )


def _switch(name: str) -> bool:
    named = first_set(name)
    return bool(named and checks.choice("init", *named, (*_YES, *_NO)) in _YES)


def _staging_bytes() -> int:
    named = first_set("RANKLINK_STAGING_MIB", parse=int)
    return (checks.integer("init", *named, 1, _MAX_STAGING_MIB) if named else _STAGING_MIB) << 20


def _root(argument: str | None, launch: Launch, *, has_table: bool) -> str:
    named = given("root", argument, "RANKLINK_ROOT", parse=as_utf8)
    if _is_wildcard(named) or (not named and launch.is_local):
        return "localhost"
    master = first_set("MASTER_ADDR")
    if named := named or (None if _is_wildcard(master) else master):
        return checks.text("init", *named, _MAX_TEXT_LENGTH)
    if launch.needs_root and not has_table:
        raise InvalidArgument(
            "init: mpirun has started ranks on several nodes, and RANKLINK_ROOT is not set; name "
            "one of them with `-x RANKLINK_ROOT=HOST` (Open MPI) or `-genv RANKLINK_ROOT HOST` "
            "(MPICH)"
        )
    return launch.first_node


def _is_wildcard(root: Given | None) -> bool:
    """Such an address says where PyTorch's store listens, and names no host."""
    try:
        return root is not None and ip_address(str(root[1]).strip(" []")).is_unspecified
    except ValueError:
        return False


def _secret(secret: Given | None) -> str:
    try:
        return checks.text("init", *secret, _MAX_TEXT_LENGTH) if secret else ""
    except InvalidArgument:
        # The usual message would show the value.
        message = f"init: the secret is not valid; expected text of 1 to {_MAX_TEXT_LENGTH} bytes"
        raise InvalidArgument(message) from None


def setup_timeout(operation: str, argument: float | None = None) -> float:
    if ours := given("timeout", argument, "RANKLINK_TIMEOUT", parse=float):
        return checks.seconds(operation, *ours)
    if hccl := first_set("HCCL_CONNECT_TIMEOUT", parse=int):
        return checks.integer(operation, *hccl, 1, _MAX_HCCL_TIMEOUT)
    return SETUP_TIMEOUT


def _transfer_timeout(argument: float | None) -> float:
    if ours := given("timeout", argument, "RANKLINK_TIMEOUT", parse=float):
        return checks.seconds("init", *ours)
    if hccl := first_set("HCCL_EXEC_TIMEOUT", parse=float):
        return checks.seconds("init", *hccl) or math.inf
    return _TRANSFER_TIMEOUT


def preferred_algorithms() -> dict[Operation, Preference]:
    hccl, ours = (from_setting(name, variable(name)) for name in ("HCCL_ALGO", "RANKLINK_ALGO"))
    return hccl | ours


def _entry_log() -> bool:
    if ours := variable("RANKLINK_ENTRY_LOG"):
        return ours.lower() in _YES
    hccl = first_set("HCCL_ENTRY_LOG_ENABLE")
    return hccl is not None and checks.choice("init", *hccl, ("0", "1")) == "1"


def _host_address() -> str:
    # An address overrides the interfaces and the family, but HCCL_IF_IP yields to our variables.
    has_interfaces = variable("RANKLINK_INTERFACES")
    named = first_set("RANKLINK_ADDRESS") or (None if has_interfaces else first_set("HCCL_IF_IP"))
    if not named:
        return ""
    try:
        address = ip_address(str(named[1]))
    except ValueError:
        raise InvalidArgument.of("init", *named, "one IPv4 or IPv6 address") from None
    if named[0] == "HCCL_IF_IP" and variable("RANKLINK_FAMILY"):
        return str(address) if _family() == f"ipv{address.version}" else ""
    return str(address)


def _interfaces() -> str:
    if not (named := first_set("RANKLINK_INTERFACES", "HCCL_SOCKET_IFNAME")):
        return ""
    text = checks.text("init", *named, _MAX_TEXT_LENGTH)
    if not text.strip("^=, "):
        expected = "interface names joined by commas, such as eth,ib or =eth0 or ^docker"
        raise InvalidArgument.of("init", *named, expected)
    return text


def _nccl_interfaces() -> str:
    """NCCL ignores a value of one character. No value is an error, since it may not be for us."""
    text = variable("NCCL_SOCKET_IFNAME")
    return text if 1 < len(text) <= nic_filter.MAX_LENGTH and text.isprintable() else ""


def _family() -> str:
    if ours := first_set("RANKLINK_FAMILY"):
        return checks.choice("init", *ours, ("ipv4", "ipv6"))
    if not (hccl := variable("HCCL_SOCKET_FAMILY")):
        return ""
    if hccl.lower() not in _HCCL_FAMILIES:
        raise InvalidArgument.of("init", "HCCL_SOCKET_FAMILY", hccl, "AF_INET or AF_INET6")
    return _HCCL_FAMILIES[hccl.lower()]
