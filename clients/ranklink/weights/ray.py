"""ranklink as a tensor transport of Ray. It needs the extra `ranklink[ray]`."""

import secrets
import threading
from dataclasses import dataclass, field

import ray
import torch
from ray.experimental.rdt import tensor_transport_manager as rdt

from ranklink.errors import Mismatch, StaleHandle
from ranklink.weights import _tensors
from ranklink.weights._connection import Connection, answer, next_message, tell
from ranklink.weights._rendezvous import Rendezvous
from ranklink.weights._tensors import Tensor
from ranklink.work import Work

_NAME = "RANKLINK"
_DEVICES = ["cpu", "cuda", "npu", "xpu"]


def register() -> None:
    """Lets methods use `tensor_transport="ranklink"`. Call it once, before defining actors."""
    ray.experimental.register_tensor_transport(_NAME, _DEVICES, _Transport, torch.Tensor)


@dataclass(frozen=True)
class _Address:
    name: str
    root: str
    secret: str = field(repr=False)


@dataclass
class _Metadata(rdt.TensorTransportMetadata):  # type: ignore[misc]
    source: _Address | None = None


class _Source:
    """Sends this process's objects to whoever asks for them."""

    def __init__(self) -> None:
        self.objects: dict[str, list[Tensor]] = {}
        name, secret = f"ray-{secrets.token_hex(8)}", secrets.token_hex(16)
        rendezvous = Rendezvous("ray", name, root=None, secret=secret)
        with rendezvous.holding(rendezvous.join("root", 0, 1, rendezvous.patience)) as alone:
            daemon = next(each for each in alone.group.endpoints(0) if each.location == "host")
        host = f"[{daemon.address}]" if ":" in daemon.address else daemon.address
        self.address = _Address(name, f"{host}:{daemon.port}", secret)
        rendezvous.listen("objects", 0, 2, self._serve)

    def _serve(self, connection: Connection) -> None:
        (channel,) = connection.open()
        while True:
            self._send(connection, next_message(channel)["object"])

    def _send(self, connection: Connection, object_id: str) -> None:
        (channel,), tensors = connection.channels, self.objects.get(object_id)
        tell(channel, is_held=tensors is not None)
        for tensor in tensors or ():
            for _, piece in _tensors.pieces(_tensors.as_bytes(tensor)):
                channel.send(piece)


class _Reader:
    """Fetches the objects of one source, one at a time."""

    def __init__(self, source: _Address) -> None:
        self._rendezvous = Rendezvous("ray", source.name, root=source.root, secret=source.secret)
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._watch: Work | None = None
        self.close = self._rendezvous.close

    def has_ended(self) -> bool:
        return self._rendezvous.closed.is_set() or bool(self._watch and self._watch.done())

    def fetch(self, object_id: str, tensors: list[Tensor]) -> None:
        with self._lock:
            try:
                is_held = self._fetch(object_id, tensors)
            except BaseException:
                self.close()
                raise
        if not is_held:
            raise StaleHandle(f"Ray's object {object_id} has been freed at its source")

    def _fetch(self, object_id: str, tensors: list[Tensor]) -> bool:
        if not self._connection:
            self._connection = self._rendezvous.connect("objects", 2, self._rendezvous.patience)
            self._connection.open()
            self._watch = self._connection.watch()
        (channel,) = self._connection.channels
        tell(channel, object=object_id)
        if not answer(channel)["is_held"]:
            return False
        for tensor in tensors:
            for _, piece in _tensors.pieces(_tensors.as_bytes(tensor)):
                channel.recv(piece)
        return True


class _Transport(rdt.TensorTransportManager):  # type: ignore[misc]
    """Ray makes one in each process. To Ray it is one-sided, since a thread serves the objects."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._source: _Source | None = None
        self._readers: dict[_Address, _Reader] = {}
        self._fetching: dict[str, _Reader] = {}

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: object) -> bool:
        return True

    def get_communicator_metadata(self, *_: object, **__: object) -> object:
        return rdt.CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Tensor]) -> _Metadata:
        metadata = _Metadata(tensor_meta=[(each.shape, each.dtype) for each in rdt_object])
        if not rdt_object:
            return metadata
        _tensors.checked("ray", {str(number): each for number, each in enumerate(rdt_object)})
        kinds = sorted({each.device.type for each in rdt_object})
        if len(kinds) > 1:
            raise Mismatch(f"Ray's object has tensors on {' and '.join(kinds)}; expected one kind")
        _tensors.await_streams(each.device for each in rdt_object)
        with self._lock:
            self._source = self._source or _Source()
        self._source.objects[obj_id] = list(rdt_object)
        metadata.tensor_device, metadata.source = kinds[0], self._source.address
        return metadata

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: object,
        target_buffers: list[Tensor] | None = None,
    ) -> list[Tensor]:
        metadata = tensor_transport_metadata
        if metadata.source is None:
            return []
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=metadata.tensor_device)
            for shape, dtype in metadata.tensor_meta
        ]
        given = [(each.shape, each.dtype) for each in tensors]
        if given != metadata.tensor_meta or not all(each.is_contiguous() for each in tensors):
            raise Mismatch(
                f"the target buffers are {given}; expected contiguous {metadata.tensor_meta}"
            )
        reader = self._fetching[obj_id] = self._reader(metadata.source)
        try:
            reader.fetch(obj_id, tensors)
        finally:
            self._fetching.pop(obj_id, None)
        return tensors

    def _reader(self, source: _Address) -> _Reader:
        with self._lock:
            for address in [each for each, reader in self._readers.items() if reader.has_ended()]:
                self._readers.pop(address).close()
            if source not in self._readers:
                self._readers[source] = _Reader(source)
            return self._readers[source]

    def send_multiple_tensors(self, *_: object) -> None:
        raise NotImplementedError("Ray does not call this on a one-sided transport")

    def garbage_collect(self, obj_id: str, *_: object) -> None:
        if self._source:
            self._source.objects.pop(obj_id, None)

    def abort_transport(self, obj_id: str, communicator_metadata: object) -> None:
        if reader := self._fetching.get(obj_id):
            reader.close()
