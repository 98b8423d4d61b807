"""How processes that were started apart find each other.

One side always waits in a job of a known name. A process that joins as the last rank completes a
generation, which is then their connection, and the first side joins again for the next one.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ranklink._async.steps import Steps, run
from ranklink._base import checks
from ranklink._base.checks import PathLike
from ranklink._config import options
from ranklink._lifecycle import leave
from ranklink._lifecycle.join import join
from ranklink._lifecycle.member import Member
from ranklink.errors import Cause, Error, InvalidArgument, StaleHandle
from ranklink.group import group_of
from ranklink.weights._connection import Connection

log = logging.getLogger("ranklink.weights")

PATIENCE = 30.0
# The daemon reports each join that times out, so one that waits for newcomers seldom does.
LISTEN_SECONDS = 3600.0
RETRY_SECONDS = 0.5
_MAX_NAME_LENGTH = 200
_JOB_PREFIX = "weights/"


def _is_in_encrypted_job() -> bool:
    """Another sender's or receiver's connections do not count."""
    rosters = (member.job.roster for member in leave.members())
    return any(each.encrypted and not each.job.startswith(_JOB_PREFIX) for each in rosters)


class Rendezvous:
    """Owns the threads and connections of one sender, receiver or transport."""

    def __init__(
        self,
        operation: str,
        name: str,
        *,
        root: str | None,
        secret: str | None,
        run_dir: PathLike | None = None,
        transport: str | None = None,
        encrypt: bool = False,
        patience: float = PATIENCE,
    ) -> None:
        self.name = checks.text(operation, "name", name, _MAX_NAME_LENGTH)
        self.patience = checks.seconds(operation, "patience", patience)
        if not self.patience:
            raise InvalidArgument.of(operation, "patience", patience, "more than 0 seconds")
        given = options.resolve(
            rank=0,
            world_size=2,
            job=name,
            root="localhost" if root is None else root,
            secret=secret,
            run_dir=run_dir,
            transport=transport,
            encrypt=checks.flag(operation, "encrypt", encrypt) or _is_in_encrypted_job(),
            timeout=patience,
            replace=False,
        )
        # The launcher's root, secret and table are those of its own job, and not the peer's.
        self._options = replace(
            given, root=given.root if root else "", secret=secret or "", rank_table=None
        )
        self.closed = threading.Event()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._connections: set[Connection] = set()
        self._threads: list[threading.Thread] = []

    def check(self, operation: str) -> None:
        if self._pid != os.getpid():
            raise StaleHandle(f"{operation}: {self.name!r} belongs to this process's parent")
        if self.closed.is_set():
            raise StaleHandle(f"{operation}: {self.name!r} is closed")

    def start(self, function: Callable[..., None], *arguments: object) -> threading.Thread:
        thread = threading.Thread(
            target=function, args=arguments, name="ranklink-weights", daemon=True
        )
        with self._lock:
            if not self._threads:
                atexit.register(self.close)
            self._threads = [each for each in self._threads if each.is_alive()] + [thread]
            thread.start()
        return thread

    def join(self, purpose: str, rank: int, size: int, seconds: float) -> Connection:
        job = f"{_JOB_PREFIX}{self.name}/{purpose}"
        chosen = replace(self._options, job=job, rank=rank, world_size=size)
        member = run(self._until_closed(join(chosen, time.monotonic() + seconds)))
        connection = Connection(group_of(member))
        with self._lock:
            self._connections.add(connection)
        if self.closed.is_set():
            self.drop(connection)
            self.check("join")
        return connection

    def connect(self, purpose: str, size: int, seconds: float) -> Connection:
        """Joins as the last rank. Others who want that rank take turns."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self.join(purpose, size - 1, size, max(deadline - time.monotonic(), 0))
            except InvalidArgument as error:
                is_taken = error.ranks == [size - 1]
                if not is_taken:
                    raise

    def listen(
        self, purpose: str, rank: int, size: int, serve: Callable[[Connection], None]
    ) -> None:
        """Serves each connection on a thread of its own, until this is closed."""
        self.start(self._accept_all, purpose, rank, size, serve)

    def _accept_all(
        self, purpose: str, rank: int, size: int, serve: Callable[[Connection], None]
    ) -> None:
        reported = ""
        while not self.closed.is_set():
            try:
                self.start(self._serve, self.join(purpose, rank, size, LISTEN_SECONDS), serve)
                reported = ""
            except Error as error:
                is_usual = self.closed.is_set() or error.cause == Cause.NEVER_JOINED
                if not is_usual and str(error) != reported:
                    log.warning("%r cannot take in workers: %s", self.name, reported := str(error))
                self.closed.wait(RETRY_SECONDS)

    def _serve(self, connection: Connection, serve: Callable[[Connection], None]) -> None:
        try:
            with self.holding(connection):
                serve(connection)
        except Error as error:
            log.debug("a connection of %r has ended: %s", self.name, error)

    @contextmanager
    def holding(self, connection: Connection) -> Iterator[Connection]:
        try:
            yield connection
        finally:
            self.drop(connection)

    def drop(self, connection: Connection) -> None:
        connection.close()
        with self._lock:
            self._connections.discard(connection)

    def _until_closed(self, steps: Steps[Member]) -> Steps[Member]:
        try:
            while True:
                self.check("join")
                yield next(steps)
        except StopIteration as stop:
            member: Member = stop.value
            return member
        finally:
            steps.close()

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        self.closed.set()
        atexit.unregister(self.close)
        with self._lock:
            connections = list(self._connections)
        for connection in connections:
            self.drop(connection)
        # A thread may start another as it ends.
        deadline = time.monotonic() + self.patience
        while time.monotonic() < deadline and (
            thread := next((each for each in self._threads if each.is_alive()), None)
        ):
            thread.join(RETRY_SECONDS)
