"""Every setting. Its flag, variable, TOML key and reference entry all come from its field here."""

import argparse
import ipaddress
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from ranklinkd.core.context import STALL_AFTER
from ranklinkd.core.limits import WORLD_SIZE, Limits
from ranklinkd.settings import values
from ranklinkd.settings.values import DEFAULT_PORT, Address, Network

PREFIX = "RANKLINKD_"

_MAX_LIMIT = (1 << 31) - 1
_MAX_BYTES = 1 << 39

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]


class Flag(NamedTuple):
    """The argparse options of a field's flag."""

    metavar: str | None = None
    action: str | type[argparse.Action] = "store"


def _parsed_by(parse: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else parse(value))


_Limit = Annotated[int, _parsed_by(values.count(_MAX_LIMIT)), Flag("N")]
_Probe = Annotated[Address | None, NoDecode, _parsed_by(values.probe_address), Flag("ADDR:PORT")]


def _setting(default: object, text: str, shown: object = None, *, reloads: bool = False) -> Any:
    """`shown` describes a default whose value would not explain itself."""
    description = f"{text} Default: {shown or default}.{' SIGHUP reloads it.' * reloads}"
    return Field(default=default, description=description, json_schema_extra={"reloads": reloads})


def _limit(name: str, text: str, *, reloads: bool = True) -> Any:
    return _setting(getattr(Limits(), name), text, reloads=reloads)


class Settings(BaseSettings):
    """Everything that an operator can set. The constructor reads only its arguments."""

    model_config = SettingsConfigDict(frozen=True, env_prefix=PREFIX, env_ignore_empty=True)

    run_dir: Annotated[Path, _parsed_by(values.run_dir), Flag("DIR")] = _setting(
        Path("/run/ranklink"),
        "The directory for the daemon's sockets, its lock and the `goodbyes` folder. It is "
        "created if missing, and its path may have up to 95 bytes.",
    )
    # Before `listen`, whose validator reads it.
    key_file: Annotated[Path | None, _parsed_by(values.path), Flag("FILE")] = _setting(
        None,
        "The cluster key, from `ranklink keygen`. Without a key, the daemon serves this node "
        "alone. Going from no key to a key, or back, takes a restart.",
        "none",
        reloads=True,
    )
    encrypt: Annotated[
        bool, _parsed_by(values.switch), Flag(action=argparse.BooleanOptionalAction)
    ] = _setting(
        False,
        "Encrypts this daemon's links, and the payloads of every job that has a rank or its root "
        "here. Such jobs take TCP between nodes, and not RDMA.",
        "false",
    )
    listen: Annotated[
        tuple[Address, ...], NoDecode, _parsed_by(values.listen), Flag("ADDR[:PORT]", "append")
    ] = _setting(
        (),
        "An IP address to listen on. The flag repeats. Put brackets round an IPv6 address that "
        f"has a port. The port is {DEFAULT_PORT} unless given, and 0 takes a free one. Any "
        "address but loopback needs a key. The node also connects only from these addresses: "
        "the one that its route prefers, or else the nearest to the peer's.",
        "every address with a key, else 127.0.0.1",
    )
    node_name: Annotated[str | None, _parsed_by(values.node_name), Flag("NAME")] = _setting(
        None,
        "This node's name in errors, logs and listings: 1 to 128 printable characters, unique in "
        "the cluster. It must not change across a restart under running jobs.",
        "the host name, and a hash that `run_dir` keeps when `listen` changes",
    )
    port_range: Annotated[
        tuple[int, int], NoDecode, _parsed_by(values.port_range), Flag("LOW-HIGH")
    ] = _setting(
        (16600, 19999),
        "The ports on which a job may ask for a listener, and those of ranks' Ascend NICs.",
        "16600-19999",
    )
    rdma_devices: Annotated[str | None, _parsed_by(values.rdma_devices), Flag("LIST")] = _setting(
        None,
        "The RDMA devices that jobs may use: prefixes of names, each with an optional `:PORT`, "
        "joined by commas. A leading `=` makes them whole names, and `^` or `^=` excludes them.",
        "all",
    )
    node_timeout: Annotated[float, _parsed_by(values.node_timeout), Flag("SECONDS")] = _setting(
        10.0,
        "A node that is cut off, or a data connection that has gone silent, is reported within "
        "this many seconds. At least 1.",
    )
    stall_after: Annotated[float, _parsed_by(values.stall_after), Flag("SECONDS")] = _setting(
        STALL_AFTER,
        "A job is reported as stalled once a rank has waited this many seconds with nothing "
        "moving. At least 0.1.",
    )
    idle_exit: Annotated[float | None, _parsed_by(values.seconds), Flag("SECONDS")] = _setting(
        None, "The daemon exits after this many seconds with no client.", "never"
    )
    detach: Annotated[
        bool, _parsed_by(values.switch), Flag(action=argparse.BooleanOptionalAction)
    ] = _setting(
        False,
        "The daemon goes to the background once it is ready. It then logs only if its standard "
        "error is a file.",
        "false",
    )
    log_level: Annotated[
        LogLevel, _parsed_by(values.choice(*get_args(LogLevel))), Flag("LEVEL")
    ] = _setting("info", "The lowest level logged: debug, info, warning or error.", reloads=True)
    log_format: Annotated[
        LogFormat, _parsed_by(values.choice(*get_args(LogFormat))), Flag("FORMAT")
    ] = _setting("text", "The log's format: text or json.", reloads=True)
    metrics: _Probe = _setting(
        None, "Where to serve /metrics, /healthz and /readyz, over HTTP, to anyone.", "nowhere"
    )
    health: _Probe = _setting(
        None, "Where to serve gRPC health checks, and nothing else, to anyone.", "nowhere"
    )
    allowed_networks: Annotated[
        tuple[Network, ...], NoDecode, _parsed_by(values.networks), Flag("CIDR", "append")
    ] = _setting(
        (),
        "A network, such as 10.0.0.0/8, that the daemon accepts connections from and dials. The "
        "flag repeats. Loopback, and an address that connects to itself, are always allowed. A "
        "change does not cut open channels.",
        "any",
        reloads=True,
    )

    max_ranks_per_job: Annotated[int, _parsed_by(values.count(WORLD_SIZE)), Flag("N")] = _limit(
        "max_ranks_per_job",
        "The largest world size. It can only be lowered. More is `InvalidArgument`.",
    )
    max_channels_per_rank: _Limit = _limit(
        "max_channels_per_rank", "The channels of one rank. More is `Unavailable`."
    )
    max_regions_per_rank: _Limit = _limit(
        "max_regions_per_rank",
        "The regions that one rank publishes, summed over its channels. More is `Unavailable`.",
    )
    max_ranks_per_user: _Limit = _limit(
        "max_ranks_per_user",
        "One user's ranks on this node, joining or running. More is `Unavailable`.",
    )
    max_channels_per_user: _Limit = _limit(
        "max_channels_per_user", "The channels of one user's ranks. More is `Unavailable`."
    )
    max_regions_per_user: _Limit = _limit(
        "max_regions_per_user", "The regions that one user's ranks publish. More is `Unavailable`."
    )
    max_listeners_per_user: _Limit = _limit(
        "max_listeners_per_user",
        "The ports in `port_range` that one user holds open. More is `Unavailable`.",
    )
    max_descriptors_per_user: _Limit = _limit(
        "max_descriptors_per_user",
        "The descriptors that the daemon holds for one user: four for each attached rank, and "
        "those that its ranks have yet to receive. Half of the daemon's limit on open files "
        "applies if that is less. Past it, attaching is `Unavailable`, and the rank that is "
        "furthest behind is cut off. Connections to api.sock past a quarter of it are closed.",
    )
    max_pending_per_user: _Limit = _limit(
        "max_pending_per_user",
        "One user's calls and event streams whose answers gRPC has yet to send. More is "
        "`Unavailable`, but `Renew` and `Leave` are never refused.",
    )
    max_bytes_per_user: Annotated[int, _parsed_by(values.count(_MAX_BYTES)), Flag("N")] = _limit(
        "max_bytes_per_user",
        "The memory for one user's calls in flight, as much again for its restored jobs, and as "
        "much for the packets that its ranks have yet to read. A request or an answer counts "
        "twice its size, a rank table once until it is parsed, and each region or other item 256 "
        "bytes. More is `Unavailable`, or `InvalidArgument` if one call needs more, but a call "
        "of up to 8 KiB is never refused. For packets, the rank furthest behind is cut off.",
    )
    max_batch: _Limit = _limit(
        "max_batch", "The items in one create, destroy or update. More is `InvalidArgument`."
    )
    max_message_bytes: _Limit = _limit(
        "max_message_bytes",
        "The size of one gRPC request. More is `InvalidArgument`, or RESOURCE_EXHAUSTED in gRPC.",
        reloads=False,
    )
    max_unauthenticated: _Limit = _limit(
        "max_unauthenticated",
        "The TCP connections that have yet to show a key or a ticket. A quarter of the daemon's "
        "limit on open files applies if that is less. Past it, the oldest connection of the "
        "busiest host is closed.",
    )
    handshake_timeout: Annotated[float, _parsed_by(values.seconds), Flag("SECONDS")] = _limit(
        "handshake_timeout",
        "The seconds that a new connection has to identify itself before it is closed. For "
        "api.sock, a change takes a restart.",
    )

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Where to listen: `listen`, or the default when that is empty."""
        ips = ("0.0.0.0", "::") if self.key_file else ("127.0.0.1",)
        return self.listen or tuple((ip, DEFAULT_PORT) for ip in ips)

    @field_validator("listen")
    @classmethod
    def _require_key(cls, listen: tuple[Address, ...], info: ValidationInfo) -> tuple[Address, ...]:
        exposed = [ip for ip, _ in listen if not ipaddress.ip_address(ip).is_loopback]
        if exposed and not info.data.get("key_file"):
            raise ValueError(
                f"{exposed[0]} is not a loopback address, so the daemon needs a cluster key; make "
                "one with `ranklink keygen FILE`, copy it to every node and pass --key-file FILE"
            )
        return listen

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load` merges the sources itself, because pydantic forgets where a value came from.
        return (init_settings,)


RELOADABLE = frozenset(
    name
    for name, field in Settings.model_fields.items()
    if field.json_schema_extra == {"reloads": True}
)
