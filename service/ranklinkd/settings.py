"""The daemon's settings: flags, then RANKLINKD_* variables, then a TOML file, then defaults.

A field of `Settings` is all that a new setting needs: its flag, variable and key follow from it.
Validators raise ValueError with the fix, and `load` adds the source and the value.
"""

import argparse
import difflib
import ipaddress
import math
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, get_args

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from ranklink.errors import InvalidArgument
from ranklinkd.addresses import canonical_ip, join_host_port, split_host_port

DEFAULT_PORT = 16600

_PREFIX = "RANKLINKD_"
_CONFIG_VARIABLE = f"{_PREFIX}CONFIG"
_LARGEST_CONFIG = 1024 * 1024
_LONGEST_NODE_NAME = 128
_LONGEST_SHOWN = 240
# sun_path holds 108 bytes with its NUL, and attach.sock is the longest name that we bind.
_LONGEST_RUN_DIR = 107 - len("/attach.sock")

LogLevel = Literal["debug", "info", "warning", "error"]
Address = tuple[str, int]


def _path(value: object) -> Path:
    text = str(value).strip() if isinstance(value, str | Path) else ""
    if not text or b"\0" in os.fsencode(text):
        raise ValueError("expected a path")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("that home directory is unknown; write the path in full") from None
    except FileNotFoundError:
        raise ValueError("the working directory is gone; write the path in full") from None


def _run_dir(value: object) -> Path:
    path = _path(value)
    if (length := len(os.fsencode(path))) > _LONGEST_RUN_DIR:
        raise ValueError(
            f"its full path has {length} bytes, too long to hold a Unix socket; "
            f"choose one of at most {_LONGEST_RUN_DIR}"
        )
    return path


def _listen_address(text: str) -> Address:
    host, port = split_host_port(text)
    if canonical_ip(host) is None:
        raise ValueError(f"{host!r} is a name; write an IP address of this host, such as 127.0.0.1")
    return host, DEFAULT_PORT if port is None else port


def _listen(value: object) -> tuple[Address, ...]:
    addresses: list[Address] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, tuple):
            entry = join_host_port(*entry)
        if not isinstance(entry, str) or not entry.replace(",", "").strip():
            raise ValueError("expected ADDR or ADDR:PORT, such as '127.0.0.1:16600'")
        addresses += (_listen_address(part) for part in entry.split(",") if part.strip())

    seen: set[Address] = set()
    for ip, port in addresses:
        shown = join_host_port(ip, port)
        if (ip, port) in seen:
            raise ValueError(f"{shown} is listed twice; remove one")
        seen.add((ip, port))
        wildcard = "::" if ":" in ip else "0.0.0.0"
        if port and ip != wildcard and (wildcard, port) in addresses:
            raise ValueError(f"{join_host_port(wildcard, port)} already covers {shown}; remove one")
    return tuple(addresses)


def _node_name(value: object) -> str:
    name = str(value).strip() if type(value) in (str, int) else ""
    if not (1 <= len(name) <= _LONGEST_NODE_NAME and name.isprintable()):
        raise ValueError(f"expected 1 to {_LONGEST_NODE_NAME} printable characters")
    return name


def _port_range(value: object) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"([0-9]{1,5})\s*-\s*([0-9]{1,5})", text.strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError("expected LOW-HIGH with 1 <= LOW <= HIGH <= 65535, such as '16600-19999'")
    return int(match[1]), int(match[2])


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError("expected a number of seconds above 0, such as 30 or 0.5")
    return seconds


def _node_timeout(value: object) -> float:
    if (seconds := _seconds(value)) < 1:
        raise ValueError("expected 1 second or more, since a shorter silence proves nothing")
    return seconds


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def _log_level(value: object) -> str:
    level = str(value).strip().lower()
    if level not in get_args(LogLevel):
        raise ValueError(f"expected one of {', '.join(get_args(LogLevel))}")
    return level


class _Flag(NamedTuple):
    """The argparse options of a field's flag."""

    metavar: str | None = None
    action: str | type[argparse.Action] = "store"


def _parsed_by(parse: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else parse(value))


class Settings(BaseSettings):
    """Everything that an operator can set. The constructor reads only its arguments."""

    model_config = SettingsConfigDict(frozen=True, env_prefix=_PREFIX, env_ignore_empty=True)

    run_dir: Annotated[Path, _parsed_by(_run_dir), _Flag("DIR")] = Field(
        default=Path("/run/ranklink"),
        description="where to put api.sock and attach.sock (default: /run/ranklink)",
    )
    # Before `listen`, whose validator reads it.
    key_file: Annotated[Path | None, _parsed_by(_path), _Flag("FILE")] = Field(
        default=None,
        description="the cluster key, from `ranklink keygen`; without it, serve this node alone",
    )
    listen: Annotated[
        tuple[Address, ...], NoDecode, _parsed_by(_listen), _Flag("ADDR[:PORT]", "append")
    ] = Field(
        default=(),
        description=f"an IP address to listen on; repeats; PORT is {DEFAULT_PORT} unless given, "
        "and 0 takes a free one (default: every address with a key, else 127.0.0.1)",
    )
    node_name: Annotated[str | None, _parsed_by(_node_name), _Flag("NAME")] = Field(
        default=None, description="this node's name in errors, logs and listings"
    )
    port_range: Annotated[tuple[int, int], NoDecode, _parsed_by(_port_range), _Flag("LOW-HIGH")] = (
        Field(
            default=(16600, 19999),
            description="the ports on which a job may ask for a listener (default: 16600-19999)",
        )
    )
    node_timeout: Annotated[float, _parsed_by(_node_timeout), _Flag("SECONDS")] = Field(
        default=10.0, description="report a node that is cut off within this long (default: 10)"
    )
    idle_exit: Annotated[float | None, _parsed_by(_seconds), _Flag("SECONDS")] = Field(
        default=None, description="exit after this long with no client (default: never)"
    )
    detach: Annotated[bool, _parsed_by(_switch), _Flag(action=argparse.BooleanOptionalAction)] = (
        Field(default=False, description="go to the background")
    )
    log_level: Annotated[LogLevel, _parsed_by(_log_level), _Flag("LEVEL")] = Field(
        default="info", description="debug, info, warning or error (default: info)"
    )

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


class _Given(NamedTuple):
    """A value as the operator wrote it, and where."""

    source: str
    value: Any


def load(argv: Sequence[str]) -> tuple[Settings, bool]:
    """The settings, and whether --check was passed. `argv` leaves out the program's name.

    Raises InvalidArgument for anything wrong, and SystemExit after printing --help or --version.
    """
    flags = _parse_flags(argv)
    check = flags.pop("check", False)
    config = flags.pop("config", os.environ.get(_CONFIG_VARIABLE, "").strip() or None)
    given = {
        **({} if config is None else _from_file(config)),
        **_from_environment(),
        **{name: _Given(_flag(name), value) for name, value in flags.items()},
    }
    try:
        return Settings(**{name: entry.value for name, entry in given.items()}), check
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        raise _invalid(given[str(fault["loc"][0])], reason) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{message}; see `{self.prog} --help`")


def _parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(
        prog="ranklinkd",
        description="Connects the ranks on this host to their peers.",
        epilog=f"A setting such as --run-dir is also the variable {_PREFIX}RUN_DIR and the TOML "
        "key run_dir. Flags win over variables, and variables over the file.",
        argument_default=argparse.SUPPRESS,
        # An abbreviation would stop working when a later release adds a similar flag.
        allow_abbrev=False,
    )
    for name, field in Settings.model_fields.items():
        flag = next(item for item in field.metadata if isinstance(item, _Flag))
        options: dict[str, Any] = {key: value for key, value in flag._asdict().items() if value}
        parser.add_argument(_flag(name), help=field.description, **options)
    parser.add_argument("--config", metavar="FILE", help=f"a TOML file; also {_CONFIG_VARIABLE}")
    parser.add_argument("--check", action="store_true", help="check the settings and exit")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('ranklink')}")

    flags, extra = parser.parse_known_args(argv)
    if extra:
        known = map(_flag, [*Settings.model_fields, "config", "check", "version"])
        raise _unknown(f"argument {extra[0]!r}", extra[0].partition("=")[0], known)
    return vars(flags)


def _from_environment() -> dict[str, _Given]:
    names = [name.upper() for name in (*Settings.model_fields, "config")]
    for variable in sorted(os.environ):
        name = variable.removeprefix(_PREFIX)
        if name != variable and name not in names:
            raise _unknown(f"variable {variable}", name.upper(), names, prefix=_PREFIX)
    values = EnvSettingsSource(Settings)()
    return {name: _Given(_PREFIX + name.upper(), value) for name, value in values.items()}


def _from_file(config: str) -> dict[str, _Given]:
    try:
        path = _path(config)
    except ValueError as error:
        raise _invalid(_Given("the config file", config), str(error)) from None

    given: dict[str, _Given] = {}
    for key, value in _read_toml(path).items():
        name = re.sub(r"[\s-]+", "_", key.strip().lower())
        field = Settings.model_fields.get(name)
        if field is None and isinstance(value, dict):
            raise InvalidArgument(f"{path}: remove the [{key}] section; keys go at the top level")
        if field is None:
            raise _unknown(f"key {key!r} in {path}", name, Settings.model_fields)
        if name in given:
            raise InvalidArgument(f"{given[name].source} is set again as {key!r}; remove one")
        if field.annotation in (Path, Path | None):
            value = _relative_to(path.parent, value)
        given[name] = _Given(f"{key.strip()} in {path}", value)
    return given


def _read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Text pasted from a web page looks right and is not.
        fix = (
            "replace its non-breaking spaces with plain ones"
            if "\N{NO-BREAK SPACE}" in text
            else "write each key once, as key = value, with text in quotes and true or false in "
            "lower case"
        )
        raise InvalidArgument(f"config file {path} is not valid TOML: {error}; {fix}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_CONFIG + 1)
        if len(data) <= _LARGEST_CONFIG:
            return data.decode("utf-8-sig")
        fault = "is larger than 1 MiB; check that it is the right file"
    except OSError as error:
        fault = f"cannot be read: {error.strerror}; check --config or {_CONFIG_VARIABLE}"
    except UnicodeDecodeError:
        fault = "is not UTF-8 text; save it as UTF-8"
    raise InvalidArgument(f"config file {path} {fault}")


def _relative_to(directory: Path, value: object) -> object:
    if isinstance(value, str) and (text := value.strip()) and not text.startswith("~"):
        return str(directory / text)
    return value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _invalid(given: _Given, reason: str) -> InvalidArgument:
    shown = repr(given.value)
    if len(shown) > _LONGEST_SHOWN:
        shown = f"{shown[:_LONGEST_SHOWN]}..."
    return InvalidArgument(f"{given.source} is {shown}: {reason}")


def _unknown(what: str, name: str, known: Iterable[str], prefix: str = "") -> InvalidArgument:
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.5):
        return InvalidArgument(f"unknown {what}; did you mean {prefix}{nearest[0]}?")
    return InvalidArgument(f"unknown {what}; expected one of {prefix}{f', {prefix}'.join(known)}")
