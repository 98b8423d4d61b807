"""Lets tests that were written for host buffers run on device buffers, unchanged.

Each buffer that a test passes is lent to the device: ranklink gets a device tensor, whose address
crashes host code and whose bytes are the buffer's own. The test thus sees device memory as it is at
every moment. Many calls also find a late kernel on their stream, which no copy may overtake.
"""

import os
import threading
import weakref
from functools import cache
from itertools import count
from math import isqrt

import numpy as np
import torch

import ranklink
from ranklink import aio
from tests.devices import accelerator

_CALLS = (
    *("register", "capture", "send", "recv", "isend", "irecv", "put", "get", "all_reduce"),
    *("reduce", "broadcast", "all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"),
)
# A tensor cannot be read-only, so such a buffer is lent only to these.
_READERS = ("send", "isend", "put")
_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in (
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    )
}
_LATE_SECONDS = 0.002
# The first call of a kind may have a thread to start, a channel to make or a schedule to build.
_FIRST_LATE_SECONDS = 0.03
_SHORT_SECONDS = 1
# The first calls are all late, and then ever fewer, since an idle stream has a path of its own.
_LATE_CALLS = 16
# Larger than any test's buffer.
_WINDOW = 1 << 30


def lend_buffers(device, ranks=None, *, but=()):
    """Call it after `accelerator.install`. It skips other ranks, and the calls in `but`."""
    if ranks is not None and int(os.environ["RANK"]) not in ranks:
        return
    lender = _Lender(torch.device(device))
    # Code that takes the default stream for the current one then misses its wait.
    torch.accelerator.set_stream(torch.Stream(device))
    for kind in (ranklink.Group, ranklink.Channel, aio.Group, aio.Channel):
        for name in _CALLS:
            if hasattr(kind, name) and name not in but:
                setattr(kind, name, _Method(getattr(kind, name), lender.call))
    for kind in (ranklink.Plan, aio.Plan):
        kind.run = _Method(kind.run, lender.replay)


class _Method:
    """Instances call through `around`. The class still shows the original, which tests inspect."""

    def __init__(self, original, around):
        self._original = original
        self._around = around

    def __get__(self, instance, _kind):
        if instance is None:
            return self._original
        method = self._original.__get__(instance)
        return lambda *args, **kwargs: self._around(method, *args, **kwargs)


class _Loan:
    """Lives as long as the tensor's storage, and keeps the buffer alive."""

    def __init__(self, array, address, size, is_region):
        self.array = array
        self.address = address
        self.size = size
        self.is_region = is_region

    def overlaps(self, other):
        return (
            self.address < other.address + other.size and other.address < self.address + self.size
        )


class _Lender:
    def __init__(self, device):
        self._device = device
        self._calls = count()
        self._kinds = set()
        # A WeakSet would run Python code as ranklink drops a tensor, and could swallow a Ctrl-C.
        self._loans = []
        self._lock = threading.RLock()
        self._window = cache(lambda start: accelerator.adopt(start, 2 * _WINDOW, device.index))

    def call(self, method, *args, **kwargs):
        name, loans = method.__name__, []
        with self._lock:
            lent = [self._lend(value, name, loans) for value in args]
            kwargs = {key: self._lend(value, name, loans) for key, value in kwargs.items()}
            if (timeout := kwargs.get("timeout")) is not None and timeout < _SHORT_SECONDS:
                # The test means to stop the operation once it has started, and not before.
                torch.accelerator.current_stream(self._device).synchronize()
                self._kinds.add(name)
            elif loans and (seconds := self._lateness(name)):
                # An operation in flight may touch its own buffer at any time.
                earlier = self._open_loans()
                for loan in loans:
                    if not any(map(loan.overlaps, earlier)):
                        accelerator.write_late(loan.address, loan.size, seconds)
            self._loans += map(weakref.ref, loans)
        result = method(*lent, **kwargs)
        if name == "register" and loans:
            memory = loans[0].array.reshape(-1)
            result.array = lambda dtype="uint8": memory.view(dtype)
        return result

    def replay(self, run, **options):
        """Takes every buffer that is still on loan, and no region, for one of the plan's."""
        with self._lock:
            if seconds := self._lateness("run"):
                for loan in self._open_loans():
                    if not loan.is_region:
                        accelerator.write_late(loan.address, loan.size, seconds)
        return run(**options)

    def _open_loans(self):
        loans = [loan for reference in self._loans if (loan := reference())]
        self._loans = [*map(weakref.ref, loans)]
        return loans

    def _lateness(self, kind):
        if kind not in self._kinds:
            self._kinds.add(kind)
            return _FIRST_LATE_SECONDS
        number = next(self._calls)
        return _LATE_SECONDS if number < _LATE_CALLS or isqrt(number) ** 2 == number else 0

    def _lend(self, value, call, loans):
        if isinstance(value, list | tuple):
            return type(value)(self._lend(item, call, loans) for item in value)
        if not isinstance(value, np.ndarray | bytes | bytearray):
            return value
        array = value if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
        if array.dtype not in _DTYPES or not (array.flags.writeable or call in _READERS):
            return value
        tensor = torch.empty(0, dtype=_DTYPES[array.dtype], device=self._device)
        if not array.size:
            return tensor.view(array.shape)
        start, end = np.lib.array_utils.byte_bounds(array)
        loan = _Loan(array, self._address_of(array), end - start, call == "register")
        storage = torch._C._construct_storage_from_data_pointer(
            loan.address, self._device, loan.size
        )
        storage.loan = loan
        loans.append(loan)
        return tensor.set_(storage, 0, array.shape, [n // array.itemsize for n in array.strides])

    def _address_of(self, array):
        """Views of one array overlap on the device as they do on the host."""
        whole = array.base if isinstance(array.base, np.ndarray) else array
        # A window cannot start at the null address.
        start = whole.ctypes.data // _WINDOW * _WINDOW or 4096
        return self._window(start) + array.ctypes.data - start
