"""What init() was told: by its arguments, else by the environment."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ranklink import _checks
from ranklink.errors import InvalidArgument

PathLike = str | os.PathLike[str]

MOST_RANKS = 1 << 20
SETUP_TIMEOUT = 120.0
_TRANSFER_TIMEOUT = 1800.0
_LONGEST_JOB = 255
_LONGEST_TEXT = 4096
_LARGEST_TABLE = 256 << 20


@dataclass(frozen=True)
class Options:
    rank: int
    world_size: int
    """0 if the rank table is to say."""
    job: str
    root: str
    secret: str = field(repr=False)
    rank_table: bytes = field(repr=False)
    run_dir: PathLike | None
    transport: str
    setup_timeout: float
    transfer_timeout: float
    entry_log: bool


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _given(
    parameter: str, value: object, *variables: str, parse: Callable[[str], object] = str
) -> tuple[str, object] | None:
    """Where a setting comes from, and its value. Text that does not parse is left to be refused."""
    if value is not None:
        return parameter, value
    for name in variables:
        if text := _variable(name):
            try:
                return name, parse(text)
            except ValueError:
                return name, text
    return None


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
) -> Options:
    given_rank = _given("rank", rank, "RANK", "RANK_ID", parse=int)
    given_size = _given("world_size", world_size, "WORLD_SIZE", parse=int)
    given_job = _given("job", job, "RANKLINK_JOB")
    given_root = _given("root", root, "RANKLINK_ROOT", "MASTER_ADDR")
    given_table = _given("rank_table", rank_table, "RANK_TABLE_FILE")
    given_transport = _given("transport", transport, "RANKLINK_TRANSPORT")
    given_timeout = _given("timeout", timeout, "RANKLINK_TIMEOUT", parse=float)

    size = _checks.integer("init", *given_size, 1, MOST_RANKS) if given_size else 0
    if given_rank is None and (size > 1 or (given_table and not size)):
        raise InvalidArgument.of("init", "rank", None, "the argument, or RANK or RANK_ID to be set")
    if given_rank and not (size or given_table):
        expected = "the argument, WORLD_SIZE or a rank table"
        raise InvalidArgument.of("init", "world_size", None, expected)
    seconds = _checks.seconds("init", *given_timeout) if given_timeout else None
    return Options(
        rank=_checks.integer("init", *given_rank, 0, (size or MOST_RANKS) - 1) if given_rank else 0,
        world_size=size if size or given_table else 1,
        job=_checks.text("init", *given_job, _LONGEST_JOB) if given_job else _default_job(),
        root=_checks.text("init", *given_root, _LONGEST_TEXT) if given_root else "",
        secret=_secret(_given("secret", secret, "RANKLINK_SECRET")),
        rank_table=read_rank_table("init", *given_table) if given_table else b"",
        run_dir=run_dir,
        transport=_checks.transport("init", *given_transport) if given_transport else "",
        setup_timeout=SETUP_TIMEOUT if seconds is None else seconds,
        transfer_timeout=_TRANSFER_TIMEOUT if seconds is None else seconds,
        entry_log=_variable("RANKLINK_ENTRY_LOG").lower() in ("1", "true", "yes", "on"),
    )


def _default_job() -> str:
    """Two launches on one host differ in their MASTER_PORT, though it is never dialled."""
    return ":".join(filter(None, map(_variable, ("MASTER_ADDR", "MASTER_PORT")))) or "default"


def _secret(given: tuple[str, object] | None) -> str:
    try:
        return _checks.text("init", *given, _LONGEST_TEXT) if given else ""
    except InvalidArgument:
        # The usual message would show the value.
        message = f"init: the secret is not valid; expected text of 1 to {_LONGEST_TEXT} bytes"
        raise InvalidArgument(message) from None


def read_rank_table(operation: str, parameter: str, path: object) -> bytes:
    """The daemon parses it, but may not be able to open the caller's files."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument.of(operation, parameter, path, "the path of a rank table")
    try:
        with Path(path).open("rb") as file:
            data = file.read(_LARGEST_TABLE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        expected = f"a file that can be read ({reason})"
        raise InvalidArgument.of(operation, parameter, str(path), expected) from None
    if not 0 < len(data) <= _LARGEST_TABLE:
        expected = "a rank table that is not empty, and at most 256 MiB"
        raise InvalidArgument.of(operation, parameter, str(path), expected)
    return data
