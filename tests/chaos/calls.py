"""What the test tells a rank to do, and what the rank reports."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any


class Style(Enum):
    PLAIN = auto()
    """Blocking, or awaited."""
    WORK = auto()
    """Started with `async_op`, and waited for after the rank's other calls."""
    POLLED = auto()
    """Started with `async_op`, and waited for with tiny time-outs."""
    TIMED_OUT = auto()
    """Made with tiny time-outs until it succeeds."""
    CANCELLED = auto()
    """Cancelled after a moment, again and again, until it succeeds. Only asyncio ranks can."""


@dataclass(frozen=True)
class Handle:
    """Stands for what an earlier call returned."""

    name: str


@dataclass
class Call:
    rank: int
    on: str
    method: str
    args: tuple = ()
    options: dict = field(default_factory=dict)
    style: Style = Style.PLAIN
    keep: str = ""
    """The name under which later calls find the result."""

    def __str__(self):
        args = [f"<{a.nbytes} bytes>" if hasattr(a, "dtype") else repr(a) for a in self.args]
        args += [f"{name}={value!r}" for name, value in self.options.items()]
        return f"rank {self.rank}: {self.on}.{self.method}({', '.join(args)}) {self.style.name}"


@dataclass(frozen=True)
class Failure:
    kind: str
    cause: str
    ranks: tuple[int, ...]
    message: str = field(default="", compare=False)


@dataclass
class Outcome:
    result: Any = None
    failure: Failure | None = None
    args: tuple = ()
    """The call's arguments afterwards."""
