"""Merges flags, then RANKLINKD_* variables, then a TOML file, and says where a bad value is."""

import argparse
import difflib
import os
import re
import tomllib
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from ranklink.errors import InvalidArgument
from ranklinkd.settings import values
from ranklinkd.settings.model import PREFIX, Flag, Settings

_CONFIG_VARIABLE = f"{PREFIX}CONFIG"
_MAX_CONFIG_BYTES = 1024 * 1024
_MAX_SHOWN_LENGTH = 240
# Text pasted from a web page can hold characters that look right but are not valid TOML.
_PASTED = {
    "```": "remove the lines of ``` around it",
    "\N{NO-BREAK SPACE}": "replace its non-breaking spaces with plain ones",
    "\N{LEFT DOUBLE QUOTATION MARK}": "replace its curly quotes with straight ones",
}
_SYNTAX = "write each key once, as key = value, with text in quotes and true or false in lower case"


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
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise _invalid(given[str(problem["loc"][0])], reason) from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{message}; see `{self.prog} --help`")


def _parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(
        prog="ranklinkd",
        description="Connects the ranks on this host to their peers.",
        epilog=f"A setting such as --run-dir is also the variable {PREFIX}RUN_DIR and the TOML "
        "key run_dir. Flags win over variables, and variables over the file.",
        argument_default=argparse.SUPPRESS,
        # An abbreviation would stop working when a later release adds a similar flag.
        allow_abbrev=False,
    )
    for name, field in Settings.model_fields.items():
        flag = next(item for item in field.metadata if isinstance(item, Flag))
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
        name = variable.removeprefix(PREFIX)
        if name != variable and name not in names:
            raise _unknown(f"variable {variable}", name.upper(), names, prefix=PREFIX)
    found = EnvSettingsSource(Settings)()
    return {name: _Given(PREFIX + name.upper(), value) for name, value in found.items()}


def _from_file(config: str) -> dict[str, _Given]:
    try:
        path = values.path(config)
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
        fix = next((fix for sign, fix in _PASTED.items() if sign in text), _SYNTAX)
        raise InvalidArgument(f"config file {path} is not valid TOML: {error}; {fix}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) <= _MAX_CONFIG_BYTES:
            return re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
        problem = "is larger than 1 MiB; check that it is the right file"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}; check --config or {_CONFIG_VARIABLE}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    raise InvalidArgument(f"config file {path} {problem}")


def _relative_to(directory: Path, value: object) -> object:
    if isinstance(value, str) and (text := value.strip()) and not text.startswith("~"):
        return str(directory / text)
    return value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _invalid(given: _Given, reason: str) -> InvalidArgument:
    shown = repr(given.value)
    if len(shown) > _MAX_SHOWN_LENGTH:
        shown = f"{shown[:_MAX_SHOWN_LENGTH]}..."
    return InvalidArgument(f"{given.source} is {shown}: {reason}")


def _unknown(what: str, name: str, known: Iterable[str], prefix: str = "") -> InvalidArgument:
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.5):
        return InvalidArgument(f"unknown {what}; did you mean {prefix}{nearest[0]}?")
    return InvalidArgument(f"unknown {what}; expected one of {prefix}{f', {prefix}'.join(known)}")
