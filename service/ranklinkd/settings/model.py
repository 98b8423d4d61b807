"""A field of `Settings` is all that a new setting needs: its flag, variable and key follow."""

import argparse
import ipaddress
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from ranklinkd.core.limits import WORLD_SIZE, Limits
from ranklinkd.settings import values
from ranklinkd.settings.values import DEFAULT_PORT, Address, Network

PREFIX = "RANKLINKD_"

_LARGEST_LIMIT = (1 << 31) - 1
_MOST_BYTES = 1 << 39

LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]


class Flag(NamedTuple):
    """The argparse options of a field's flag."""

    metavar: str | None = None
    action: str | type[argparse.Action] = "store"


def _parsed_by(parse: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else parse(value))


_Limit = Annotated[int, _parsed_by(values.count(_LARGEST_LIMIT)), Flag("N")]
_Probe = Annotated[Address | None, NoDecode, _parsed_by(values.probe_address), Flag("ADDR:PORT")]


def _limit(name: str, what: str) -> Any:
    default = getattr(Limits(), name)
    return Field(default=default, description=f"{what} (default: {default})")


class Settings(BaseSettings):
    """Everything that an operator can set. The constructor reads only its arguments."""

    model_config = SettingsConfigDict(frozen=True, env_prefix=PREFIX, env_ignore_empty=True)

    run_dir: Annotated[Path, _parsed_by(values.run_dir), Flag("DIR")] = Field(
        default=Path("/run/ranklink"),
        description="where to put api.sock and attach.sock (default: /run/ranklink)",
    )
    # Before `listen`, whose validator reads it.
    key_file: Annotated[Path | None, _parsed_by(values.path), Flag("FILE")] = Field(
        default=None,
        description="the cluster key, from `ranklink keygen`; without it, serve this node alone",
    )
    listen: Annotated[
        tuple[Address, ...], NoDecode, _parsed_by(values.listen), Flag("ADDR[:PORT]", "append")
    ] = Field(
        default=(),
        description=f"an IP address to listen on; repeats; PORT is {DEFAULT_PORT} unless given, "
        "and 0 takes a free one (default: every address with a key, else 127.0.0.1)",
    )
    node_name: Annotated[str | None, _parsed_by(values.node_name), Flag("NAME")] = Field(
        default=None, description="this node's name in errors, logs and listings"
    )
    port_range: Annotated[
        tuple[int, int], NoDecode, _parsed_by(values.port_range), Flag("LOW-HIGH")
    ] = Field(
        default=(16600, 19999),
        description="the ports on which a job may ask for a listener (default: 16600-19999)",
    )
    node_timeout: Annotated[float, _parsed_by(values.node_timeout), Flag("SECONDS")] = Field(
        default=10.0, description="report a node that is cut off within this long (default: 10)"
    )
    idle_exit: Annotated[float | None, _parsed_by(values.seconds), Flag("SECONDS")] = Field(
        default=None, description="exit after this long with no client (default: never)"
    )
    detach: Annotated[
        bool, _parsed_by(values.switch), Flag(action=argparse.BooleanOptionalAction)
    ] = Field(default=False, description="go to the background")
    log_level: Annotated[
        LogLevel, _parsed_by(values.choice(*get_args(LogLevel))), Flag("LEVEL")
    ] = Field(default="info", description="debug, info, warning or error (default: info)")
    log_format: Annotated[
        LogFormat, _parsed_by(values.choice(*get_args(LogFormat))), Flag("FORMAT")
    ] = Field(default="text", description="text or json (default: text)")
    metrics: _Probe = Field(
        default=None, description="serve /metrics, /healthz and /readyz here, over HTTP"
    )
    health: _Probe = Field(default=None, description="serve gRPC health checks here")
    allowed_networks: Annotated[
        tuple[Network, ...], NoDecode, _parsed_by(values.networks), Flag("CIDR", "append")
    ] = Field(default=(), description="accept and dial only these networks; repeats (default: any)")

    max_ranks_per_job: Annotated[int, _parsed_by(values.count(WORLD_SIZE)), Flag("N")] = _limit(
        "max_ranks_per_job", "the largest world size"
    )
    max_channels_per_rank: _Limit = _limit("max_channels_per_rank", "channels of one rank")
    max_regions_per_rank: _Limit = _limit(
        "max_regions_per_rank", "regions that one rank publishes, summed over its channels"
    )
    max_ranks_per_user: _Limit = _limit("max_ranks_per_user", "one user's ranks on this node")
    max_channels_per_user: _Limit = _limit("max_channels_per_user", "those ranks' channels")
    max_regions_per_user: _Limit = _limit("max_regions_per_user", "those ranks' published regions")
    max_listeners_per_user: _Limit = _limit(
        "max_listeners_per_user", "ports in port_range that one user holds open"
    )
    max_descriptors_per_user: _Limit = _limit(
        "max_descriptors_per_user", "descriptors that the daemon holds for one user"
    )
    max_pending_per_user: _Limit = _limit("max_pending_per_user", "one user's calls in flight")
    max_bytes_per_user: Annotated[int, _parsed_by(values.count(_MOST_BYTES)), Flag("N")] = _limit(
        "max_bytes_per_user", "memory for one user's calls, unread packets or restored jobs"
    )
    max_batch: _Limit = _limit("max_batch", "items in one call")
    max_message_bytes: _Limit = _limit("max_message_bytes", "the size of one gRPC request")
    max_unauthenticated: _Limit = _limit(
        "max_unauthenticated", "TCP connections that have yet to show a key or a ticket"
    )
    handshake_timeout: Annotated[float, _parsed_by(values.seconds), Flag("SECONDS")] = _limit(
        "handshake_timeout", "how long a new connection has to say who it is"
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
