"""The trainer's side.

A worker sends its layout once. For each version a sender then asks for a buffer, puts its shards
there, and commits them.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ranklink._base import checks
from ranklink._base.checks import PathLike
from ranklink._config.options import MAX_RANKS, SETUP_TIMEOUT
from ranklink.errors import Cause, Error, Mismatch, Timeout
from ranklink.weights import _tensors
from ranklink.weights._connection import Connection, answer, idle_until, next_message, tell
from ranklink.weights._layout import Place, differences
from ranklink.weights._rendezvous import PATIENCE, Rendezvous, log
from ranklink.weights._shards import Shard, shard_of

_MAX_VERSION = (1 << 63) - 1
# A worker that freezes as it connects holds the next one up for this long.
_TURN_SECONDS = 1.0


class Pushed(NamedTuple):
    """How a push went at this rank. A worker's name is its node and pid."""

    reached: list[str]
    """The workers that have this rank's part."""
    failed: dict[str, Error]
    """Why each of the others does not."""


@dataclass(eq=False)
class _Worker:
    name: str
    connection: Connection
    places: dict[str, Place]
    pushing: threading.Lock = field(default_factory=threading.Lock)


class Sender:
    """Pushes weights to the workers that have made a `Receiver` of the same name.

    It takes in workers in the background, until it is closed.

    Args:
        name: Up to 200 bytes of text.
        rank: This process's number among the trainer's senders.
        size: The number of senders. A sharded model needs one at each rank.
        root: `HOST[:PORT]` of the daemon where all senders and workers meet, by default the local
            one. No variable sets it, or `secret`.
        secret: As in `init`.
        run_dir: As in `init`.
        transport: As in `init`.
        encrypt: As in `init`. It is also on if this process is in an encrypted job.
        patience: The seconds for which a worker may keep a push waiting, before it is dropped.
    """

    def __init__(
        self,
        name: str,
        *,
        rank: int = 0,
        size: int = 1,
        root: str | None = None,
        secret: str | None = None,
        run_dir: PathLike | None = None,
        transport: str | None = None,
        encrypt: bool = False,
        patience: float = PATIENCE,
    ) -> None:
        self._size = checks.integer("Sender", "size", size, 1, MAX_RANKS - 1)
        self._rank = checks.integer("Sender", "rank", rank, 0, self._size - 1)
        self._rendezvous = Rendezvous(
            "Sender",
            name,
            root=root,
            secret=secret,
            run_dir=run_dir,
            transport=transport,
            encrypt=encrypt,
            patience=patience,
        )
        self._version = -1
        self._workers: list[_Worker] = []
        self._changed = threading.Condition()
        self._pushing = threading.Lock()
        self._turn = threading.Lock()
        self._rendezvous.listen(str(self._size), self._rank, self._size + 1, self._keep)
        if self._rank == 0:
            self._rendezvous.listen("size", 0, 2, self._tell_size)

    @property
    def workers(self) -> list[str]:
        """The names of the workers that are connected now."""
        return [worker.name for worker in self._workers]

    def wait_for_workers(self, count: int, *, timeout: float = SETUP_TIMEOUT) -> None:
        """Waits until at least `count` workers are connected."""
        operation, rendezvous = "wait_for_workers", self._rendezvous
        count = checks.integer(operation, "count", count, 0, MAX_RANKS)
        seconds = min(checks.seconds(operation, "timeout", timeout), threading.TIMEOUT_MAX)
        rendezvous.check(operation)
        with self._changed:
            has_ended = self._changed.wait_for(
                lambda: len(self._workers) >= count or rendezvous.closed.is_set(), seconds
            )
        rendezvous.check(operation)
        if not has_ended:
            raise Timeout(
                f"{operation}: {len(self._workers)} of {count} workers of {rendezvous.name!r} have "
                f"connected in {seconds:g} s; check that each of the {self._size} senders and each "
                "worker has the same name, root, and secret or user",
                cause=Cause.NEVER_JOINED,
            )

    def push(self, state_dict: object, version: int) -> Pushed:
        """Writes the weights to all connected workers at once, and returns when they have them.

        Every sender calls it, with the same names and `version`, which must be higher than its
        last. A worker that fails is logged and listed, and nothing is raised for it.
        """
        self._rendezvous.check("push")
        shards = {
            name: shard_of(name, tensor, self._rank, self._size)
            for name, tensor in _tensors.checked("push", state_dict).items()
        }
        _tensors.await_streams(s.local.device for s in shards.values() if s.local is not None)
        with self._pushing:
            self._version = checks.integer(
                "push", "version", version, self._version + 1, _MAX_VERSION
            )
            workers = self._workers
            with ThreadPoolExecutor(len(workers) or 1, "ranklink-push") as threads:
                try:
                    errors = list(threads.map(lambda each: self._push_to(each, shards), workers))
                except BaseException:
                    # This ends the threads' waits. The workers connect again.
                    for worker in workers:
                        self._drop(worker)
                    raise
        outcomes = list(zip((worker.name for worker in workers), errors, strict=True))
        failed = {name: error for name, error in outcomes if error}
        for name, error in failed.items():
            log.warning("version %d did not reach the worker on %s: %s", version, name, error)
        return Pushed([name for name, error in outcomes if not error], failed)

    def _push_to(self, worker: _Worker, shards: dict[str, Shard]) -> Error | None:
        group, (channel,) = worker.connection.group, worker.connection.channels
        worker.pushing.acquire()
        try:
            if problem := differences(shards, worker.places):
                problem = (
                    f"version {self._version} of {self._rendezvous.name!r} does not fit: {problem}"
                )
                tell(channel, kind="mismatch", problem=problem)
                answer(channel)
                return Mismatch(problem)
            tell(channel, kind="begin")
            buffers = [channel.remote(name) for name in answer(channel)["regions"]]
            untied = {(at.buffer, at.offset): shards[name] for name, at in worker.places.items()}
            nbytes = sum(
                shard.put(group, channel, buffers[buffer], offset)
                for (buffer, offset), shard in untied.items()
            )
            tell(channel, kind="commit", version=self._version, nbytes=nbytes)
            problem = answer(channel)["problem"]
            return Mismatch(problem) if problem else None
        except Error as error:
            self._drop(worker)
            return error
        finally:
            worker.pushing.release()

    def _tell_size(self, connection: Connection) -> None:
        (channel,) = connection.open()
        # Workers that join the senders at once would be refused as duplicates, and only after 2 s.
        has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            tell(channel, size=self._size)
            idle_until(connection.watch())
        finally:
            if has_turn:
                self._turn.release()

    def _keep(self, connection: Connection) -> None:
        (channel,) = connection.open()
        places = {name: Place(*place) for name, place in next_message(channel)["places"].items()}
        worker = _Worker(connection.peer_name(), connection, places)
        with self._changed:
            self._workers = [*self._workers, worker]
            self._changed.notify_all()
        try:
            idle_until(connection.watch())
        finally:
            # A push must still read the worker's last answer, or learn why there is none.
            with worker.pushing:
                self._drop(worker)

    def _drop(self, worker: _Worker) -> None:
        with self._changed:
            self._workers = [each for each in self._workers if each is not worker]
        worker.connection.close()

    def close(self) -> None:
        """Disconnects the workers, which keep their weights and wait for the next trainer."""
        self._rendezvous.close()
        with self._changed:
            self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
