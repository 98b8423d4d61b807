"""A simulated accelerator for PyTorch, and the controls that tests have over it.

It follows CUDA's rules. Streams run late, on threads; host code that touches its memory crashes;
and freed memory is reused at once. Installing it is permanent, so only ranks do that. A control
acts on the calling thread's current device and stream, unless it says otherwise.
"""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

from tests.tools.paths import ROOT

LIBRARY = ROOT / "build/devices/libsim_accelerator.so"
COUNTERS = (
    "device_synchronizations",
    "pinned_bytes",
    "peak_pinned_bytes",
    "pinned_allocations",
    "record_stream_calls",
    "bytes_to_device",
    "bytes_to_host",
    "bytes_on_device",
)
DIRECTIONS = ("to_device", "to_host", "on_device")

_NO_LIMIT = 1 << 62
_ReportSegment = ctypes.CFUNCTYPE(None, c_int, c_int, c_void_p, c_size_t)
_SIGNATURES = {
    "sim_register_runtime": (None,),
    "sim_make_minimal": (None,),
    "sim_contexts": (c_int,),
    "sim_set_device_count": (None, c_int),
    "sim_device_count": (c_int,),
    "sim_delay": (None, c_double),
    "sim_write_late": (None, c_void_p, c_size_t, c_double),
    "sim_adopt": (c_void_p, c_void_p, c_size_t, c_int),
    "sim_hold": (c_int64,),
    "sim_release": (None, c_int64),
    "sim_set_lag": (None, c_double),
    "sim_throttle": (None, c_int, c_double),
    "sim_break": (None, c_char_p, c_bool),
    "sim_fail_copy": (None, c_int, c_int64, c_bool),
    "sim_limit_memory": (None, c_int64, c_int64),
    "sim_counter": (c_int64, c_int),
    "sim_copies": (c_int64, c_int, c_int),
    "sim_list_segments": (None, _ReportSegment),
}
_adopted = []


@cache
def load():
    """Registers the operators, which starts no thread. PyTorch must have been imported."""
    assert LIBRARY.exists(), f"run `make {LIBRARY.relative_to(ROOT)}`"
    library = ctypes.CDLL(LIBRARY)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def install(name="sim", devices=2):
    """Makes it this process's accelerator, with up to eight devices."""
    import torch

    from tests.devices.accelerator import device_module

    load().sim_set_device_count(devices)
    load().sim_register_runtime()
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, device_module)
    torch.utils.generate_methods_for_privateuse1_backend()


def make_minimal():
    """As in older torch_npu, a `torch.Stream` can then not be made, queried or synchronised."""
    import torch

    spare = [[torch.Stream(f"sim:{index}") for _ in range(4)] for index in range(2)]
    torch.sim.Stream = lambda device: spare[device.index].pop()
    load().sim_make_minimal()


def contexts():
    """The devices that were current as events were freed, which in CUDA makes a context."""
    return {index for index in range(8) if load().sim_contexts() >> index & 1}


def delay(seconds):
    """Queues a kernel that takes this long."""
    load().sim_delay(seconds)


def write_late(address, size, seconds):
    """Queues a kernel that stands for the writer of this range. A copy that overtakes it fails."""
    load().sim_write_late(address, size, seconds)


def hold():
    """Queues a kernel that runs until the function that is returned is called, by any thread."""
    number = load().sim_hold()
    return lambda: load().sim_release(number)


@contextmanager
def held():
    """What is queued inside the block runs only after it."""
    release = hold()
    try:
        yield
    finally:
        release()


def lag(seconds):
    """From now on, whatever is queued on any stream starts at least this long after its call."""
    load().sim_set_lag(seconds)


def throttle(rate, directions=("to_device", "to_host")):
    """Limits copies to `rate` bytes a second. Each device has an engine for each direction."""
    for direction in directions:
        load().sim_throttle(DIRECTIONS.index(direction), rate or 0)


def break_device(reason="an illegal memory access was encountered", *, queued=False):
    """Every later call on the device raises: at once, or when the stream has come this far."""
    load().sim_break(reason.encode(), queued)


def fail_copy(direction, after=0, *, sticky=False):
    """Fails one copy, `after` good ones. Its call raises or, if sticky, it breaks the device."""
    load().sim_fail_copy(DIRECTIONS.index(direction), after, sticky)


def limit_memory(*, device=_NO_LIMIT, pinned=_NO_LIMIT):
    """An allocation fails if more bytes than this would be in use."""
    load().sim_limit_memory(device, pinned)


def counters():
    """Of the whole process. A pinned block's size is rounded up to a power of two."""
    return SimpleNamespace(**{name: load().sim_counter(n) for n, name in enumerate(COUNTERS)})


def copies_on(stream):
    return load().sim_copies(stream.device_index, stream.stream_id)


def adopt(host_address, size, device):
    """Returns a device address for this host memory, which from then on counts as a segment."""
    address = load().sim_adopt(host_address, size, device)
    _adopted.append({"device": device, "stream": 0, "address": address, "total_size": size})
    return address


def memory_snapshot():
    """The blocks that the caching allocator cuts its slices from."""
    segments = [*_adopted]

    def report(*fields):
        names = "device", "stream", "address", "total_size"
        segments.append(dict(zip(names, fields, strict=True)))

    load().sim_list_segments(_ReportSegment(report))
    return segments
