"""Shows a report once, or again and again with --watch."""

import json
import select
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from google.protobuf.message import Message

from ranklink.cli.output import counted, plain, print_json, printable
from ranklink.errors import Error

_HOME = "\x1b[H"
_ERASE_LINE = "\x1b[K"
_ERASE_BELOW = "\x1b[J"
_WRAP_OFF = "\x1b[?7l"
_WRAP_ON = "\x1b[?7h"


def show(
    arguments: Namespace,
    message: Callable[[Namespace], Message | dict[str, Any]],
    lines: Callable[[Namespace], list[str]],
) -> int:
    def fields() -> dict[str, Any]:
        report = message(arguments)
        return plain(report) if isinstance(report, Message) else report

    if arguments.watch and arguments.json:
        _repeat(lambda: [json.dumps(fields())], _append, _warn, arguments.watch)
    elif arguments.watch:
        draw = _redraw if sys.stdout.isatty() else _append_with_time
        _repeat(lambda: lines(arguments), draw, draw, arguments.watch)
    elif arguments.json:
        print_json(fields())
    else:
        _append(lines(arguments))
    return 0


def _repeat(
    report: Callable[[], list[str]],
    draw: Callable[[list[str]], None],
    draw_problem: Callable[[list[str]], None],
    seconds: float,
) -> NoReturn:
    """Only the first report may fail. Later, the daemon is probably restarting."""
    draw(report())
    while True:
        _pause(seconds)
        try:
            draw(report())
        except Error as error:
            draw_problem([f"ranklink: {printable(error)}"])


def _pause(seconds: float) -> None:
    """Ends early when the reader has gone, as `head` does."""
    poller = select.poll()
    poller.register(sys.stdout, 0)
    if poller.poll(seconds * 1000):
        raise BrokenPipeError


def _now() -> str:
    return datetime.now().isoformat(" ", "seconds")


def _append(lines: list[str]) -> None:
    print(*lines, sep="\n", flush=True)


def _append_with_time(lines: list[str]) -> None:
    _append([_now(), *lines, ""])


def _warn(lines: list[str]) -> None:
    print(*lines, sep="\n", file=sys.stderr)


def _redraw(lines: list[str]) -> None:
    """One write that leaves the terminal as it was, so an interruption has nothing to undo."""
    lines = [_now(), *lines]
    room = max(shutil.get_terminal_size().lines - 1, 2)
    if len(lines) > room:
        lines[room - 1 :] = [f"... and {counted(len(lines) - room + 1, 'more line')}"]
    frame = "".join(f"{_ERASE_LINE}{line}\n" for line in lines)
    print(f"{_HOME}{_WRAP_OFF}{frame}{_WRAP_ON}{_ERASE_BELOW}", end="", flush=True)
