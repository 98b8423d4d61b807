"""The worker's side. Threads answer the senders, so a push never waits for the reader."""

import threading
from typing import NamedTuple, Self

import torch

from ranklink._base import checks
from ranklink._base.checks import PathLike
from ranklink.channel import Channel
from ranklink.errors import Cause, Error, Mismatch, PeerLost, StaleHandle, Timeout, Unavailable
from ranklink.weights import _tensors
from ranklink.weights._connection import Connection, next_message, tell
from ranklink.weights._layout import Layout
from ranklink.weights._rendezvous import LISTEN_SECONDS, PATIENCE, RETRY_SECONDS, Rendezvous
from ranklink.weights._tensors import Tensor
from ranklink.weights._versions import Copy, Part, Versions

_TIMEOUT = 1800.0


class Version(NamedTuple):
    """Weights that stay unchanged until `receive` or `poll` returns the next ones."""

    number: int
    state_dict: dict[str, Tensor]


class Receiver:
    """Receives the weights that a `Sender` of the same name pushes.

    It finds the trainer in the background, and again whenever they are parted. The other
    arguments are as for `Sender`.

    Args:
        state_dict: Gives the names, dtypes, shapes, ties and devices to expect. It is neither
            written nor kept. Tensors on the meta device are received on the CPU.
    """

    def __init__(
        self,
        name: str,
        state_dict: object,
        *,
        root: str | None = None,
        secret: str | None = None,
        run_dir: PathLike | None = None,
        transport: str | None = None,
        encrypt: bool = False,
        patience: float = PATIENCE,
    ) -> None:
        self._layout = Layout(_tensors.checked("Receiver", state_dict))
        self._rendezvous = Rendezvous(
            "Receiver",
            name,
            root=root,
            secret=secret,
            run_dir=run_dir,
            transport=transport,
            encrypt=encrypt,
            patience=patience,
        )
        self._versions = Versions()
        self._is_connected = False
        self._last_error: Error | None = None
        self._rendezvous.start(self._stay_connected)

    def poll(self) -> Version | None:
        """Returns the newest whole version, or None if none has come since the last.

        Once it returns one, the tensors of the last may be overwritten. It raises `Mismatch`, once,
        after a push that did not fit.
        """
        self._rendezvous.check("poll")
        if self._versions.ready is None and self._versions.error is None:
            return None
        with self._versions.changed:
            # Queued kernels may still read the weights that are about to be freed.
            _tensors.await_streams(self._layout.sizes)
            taken = self._versions.take()
        return Version(taken[0], taken[1].tensors.copy()) if taken else None

    def receive(self, *, timeout: float = _TIMEOUT) -> Version:
        """As `poll`, but waits for a version. After a `Timeout`, the last one is still good."""
        seconds = min(checks.seconds("receive", "timeout", timeout), threading.TIMEOUT_MAX)
        versions, rendezvous = self._versions, self._rendezvous
        rendezvous.check("receive")
        with versions.changed:
            versions.waiting += 1
            try:
                versions.changed.wait_for(
                    lambda: versions.ready or versions.error or rendezvous.closed.is_set(), seconds
                )
                rendezvous.check("receive")
                if version := self.poll():
                    return version
            finally:
                versions.waiting -= 1
                versions.changed.notify_all()
        waited = f"receive: no whole version of {rendezvous.name!r} came in {seconds:g} s"
        if self._is_connected:
            raise Timeout(f"{waited}, though the trainer is connected")
        hint = self._last_error or "check that it has the same name, root, and secret or user"
        raise Timeout(f"{waited}, and no trainer is connected: {hint}", cause=Cause.NEVER_JOINED)

    def _stay_connected(self) -> None:
        rendezvous = self._rendezvous
        while not rendezvous.closed.is_set():
            try:
                with rendezvous.holding(self._connect()) as connection:
                    self._serve(connection)
            except Error as error:
                self._note(error)
            if not _is_passing(self._last_error):
                rendezvous.closed.wait(RETRY_SECONDS)

    def _note(self, error: Error) -> None:
        # Its traceback would keep the connection's memory alive.
        self._last_error = error = error.reworded(str(error))
        if not _is_passing(error):
            self._versions.fail(error)

    def _connect(self) -> Connection:
        """Asks the first sender how many there are, and then joins them all."""
        rendezvous = self._rendezvous
        with rendezvous.holding(rendezvous.connect("size", 2, LISTEN_SECONDS)) as connection:
            (channel,) = connection.open()
            size = next_message(channel)["size"]
            return rendezvous.connect(str(size), size + 1, rendezvous.patience)

    def _serve(self, connection: Connection) -> None:
        channels = connection.open()
        inbox = _Inbox(self._rendezvous.name, connection, self._layout, self._versions)

        def serve(channel: Channel) -> None:
            try:
                tell(channel, places=self._layout.places)
                inbox.serve(channel)
            except Error as error:
                if not isinstance(error, StaleHandle):
                    self._note(error)
            finally:
                connection.close()

        self._is_connected = True
        for thread in [self._rendezvous.start(serve, channel) for channel in channels]:
            thread.join()
        self._is_connected = False

    def close(self) -> None:
        """Leaves the trainer. The tensors of the last version stay good."""
        self._rendezvous.close()
        self._versions.fail(None)
        self._versions = Versions()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_passing(error: Error | None) -> bool:
    """Whether connecting again is all that it takes."""
    return error is None or isinstance(error, PeerLost | StaleHandle | Timeout)


class _Inbox:
    """The two copies that one connection writes in turn."""

    def __init__(
        self, name: str, connection: Connection, layout: Layout, versions: Versions
    ) -> None:
        self._name = name
        self._connection = connection
        self._layout = layout
        self._versions = versions
        self._lock = threading.Lock()
        self._copies: list[Copy] = []
        self._add_copy()

    def _add_copy(self) -> None:
        group, regions, buffers = self._connection.group, [], []
        for device, nbytes in self._layout.sizes.items():
            name = f"{device}/{len(self._copies)}"
            if device.type == "cpu":
                regions.append(group.allocate(nbytes, name))
                buffers.append(torch.from_numpy(regions[-1].array()))
                continue
            try:
                buffers.append(torch.empty(nbytes, dtype=torch.uint8, device=device))
            except RuntimeError as error:
                raise Unavailable(f"no room for a copy of {self._name!r}: {error}") from None
            regions.append(group.register(buffers[-1], name))
        for channel in self._connection.channels:
            channel.update_mem(add=regions)
        self._copies.append(Copy([each.name for each in regions], self._layout.views(buffers)))

    def serve(self, channel: Channel) -> None:
        while True:
            message = next_message(channel)
            if message["kind"] == "mismatch":
                tell(channel)
                self._versions.fail(Mismatch(message["problem"]))
                continue
            with self._lock:
                while not (copy := self._versions.begin(self._copies, channel.peer)):
                    self._add_copy()
            tell(channel, regions=copy.regions)
            message = next_message(channel)
            part = Part(message["version"], message["nbytes"])
            # The answer goes out before the reader can take the version and close.
            with self._versions.changed:
                tell(channel, problem=self._commit(copy, channel.peer, part))

    def _commit(self, copy: Copy, sender: int, part: Part) -> str:
        """Offers the copy if this part completes it. Returns what is wrong, if anything."""
        copy.parts[sender] = part
        sizes = [each.nbytes for each in copy.parts.values() if each.version == part.version]
        if len(sizes) < len(self._connection.channels):
            return ""
        if sum(sizes) == self._layout.nbytes:
            self._versions.offer(copy)
            return ""
        problem = (
            f"the shards of version {part.version} of {self._name!r} have {sum(sizes)} bytes, "
            f"and the worker expects {self._layout.nbytes}; the senders must be the ranks of "
            "one device mesh"
        )
        self._versions.fail(Mismatch(problem))
        return problem
