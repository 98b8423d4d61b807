"""The memory that a benchmark's buffers are in: the host's, or a device's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ranklink.errors import InvalidArgument, Unavailable

Bytes = NDArray[np.uint8]


class Memory(Protocol):
    name: str

    def allocate(self, nbytes: int) -> Any: ...

    def store(self, buffer: Any, values: Bytes) -> None:
        """Returns once the values are in the buffer."""

    def load(self, buffer: Any) -> Bytes: ...


class HostMemory:
    name = "host"

    def allocate(self, nbytes: int) -> Bytes:
        return np.empty(nbytes, np.uint8)

    def store(self, buffer: Bytes, values: Bytes) -> None:
        buffer[:] = values

    def load(self, buffer: Bytes) -> Bytes:
        return buffer


class DeviceMemory:
    def __init__(self, device: str, local_rank: int, table_devices: list[int]) -> None:
        """Makes the device current. With no index, the rank table or `local_rank` picks one."""
        try:
            import torch
        except ImportError as error:
            raise Unavailable(
                f"bench: --device needs PyTorch, which cannot be imported ({error}); install the "
                "build for this accelerator"
            ) from None
        self._torch = torch
        kind, _, given = device.partition(":")
        count = self._count(device, kind)
        index = int(given) if given else _index(count, local_rank, table_devices)
        if index >= count:
            expected = f"an index below {count}, the number of {kind} devices that PyTorch sees"
            raise InvalidArgument.of("bench", "--device", device, expected)
        self.name = f"{kind}:{index}"
        with self._explained("be selected"):
            torch.accelerator.set_device_index(index)

    def _count(self, device: str, kind: str) -> int:
        torch = self._torch
        try:
            torch.device(kind)
        except RuntimeError:
            expected = "a type that PyTorch knows, such as cuda. Others need their plug-in package"
            raise InvalidArgument.of("bench", "--device", device, expected) from None
        found = (
            torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        )
        if found is None or found.type != kind:
            has = f"its accelerator is {found.type}" if found else "it has no accelerator"
            raise Unavailable(
                f"bench: PyTorch {torch.__version__} sees no {kind} device, and {has}; check the "
                "driver, the variables that hide devices, and that this build of PyTorch is for it"
            )
        return int(torch.accelerator.device_count())

    def allocate(self, nbytes: int) -> Any:
        with self._explained(f"allocate {nbytes} bytes"):
            return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self.name)

    def store(self, buffer: Any, values: Bytes) -> None:
        with self._explained("be written"):
            buffer.copy_(self._torch.from_numpy(values))

    def load(self, buffer: Any) -> Bytes:
        with self._explained("be read"):
            values: Bytes = buffer.cpu().numpy()
        return values

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise Unavailable(f"bench: {self.name} cannot {action}: {reason}") from None


def _index(count: int, local_rank: int, table_devices: list[int]) -> int:
    if not table_devices:
        return local_rank % count
    own, *of_server = table_devices
    # A container that is given only some devices numbers them from 0.
    return own if max(of_server) < count else sorted(set(of_server)).index(own) % count
