"""Which of a worker's copies of the weights may be written, and which may be read."""

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from ranklink.errors import Error
from ranklink.weights._tensors import Tensor


class Part(NamedTuple):
    version: int
    nbytes: int


@dataclass(eq=False)
class Copy:
    """Room for one version. Only the connection that it was made for ever writes to it."""

    regions: list[str]
    tensors: dict[str, Tensor]
    parts: dict[int, Part] = field(default_factory=dict)
    """By sender, what has been committed. Senders write disjoint bytes."""


class Versions:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.in_use: Copy | None = None
        self.ready: Copy | None = None
        """A whole version that the reader has yet to take."""
        self.error: Error | None = None
        self.waiting = 0

    def begin(self, copies: list[Copy], sender: int) -> Copy | None:
        """Returns the copy that the sender may write, or None if the only one is in use."""
        with self.changed:
            # A reader that waits gets the version first, or a quick trainer would starve it.
            self.changed.wait_for(lambda: not (self.ready and self.waiting))
            if spare := next((each for each in copies if each is not self.in_use), None):
                spare.parts.pop(sender, None)
                if self.ready is spare:
                    self.ready = None
            return spare

    def offer(self, copy: Copy) -> None:
        with self.changed:
            self.ready, self.error = copy, None
            self.changed.notify_all()

    def fail(self, error: Error | None) -> None:
        with self.changed:
            self.error = error
            self.changed.notify_all()

    def take(self) -> tuple[int, Copy] | None:
        """Gives the reader the version that is ready, and frees the one that it had."""
        with self.changed:
            if copy := self.ready:
                version = copy.parts[0].version
                self.in_use, self.ready, copy.parts = copy, None, {}
                self.changed.notify_all()
                return version, copy
            if error := self.error:
                self.error = None
                raise error
            return None
