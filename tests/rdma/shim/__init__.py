"""A stand-in for hardware NICs: a shim over libibverbs gives Soft-RoCE their limits and faults.

It acts only in a process that has the variable which `environment` makes:

    launch(rank, **shim.environment(shim.HNS, shim.on("rxe2", late_ms=500)))

| Setting | Effect |
| --- | --- |
| max_qp_wr, max_sge, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom, max_srq, max_srq_wr,
  max_srq_sge | Reported by ibv_query_device, and enforced. max_srq=0 means that there are none. |
| max_inline | A queue pair that asks for more is refused, or with clamps_inline=1 is given less. |
| infiniband=1 | rxeN has the LID N + 1, and one GID, with the prefix `subnet`. |
| grh_required=1, sm_lid, pkey0 to pkey3 | For InfiniBand. sm_lid is 1 and pkey0 0xffff if unset. |
| late_ms | A write completes at once, but lands this much later, or when anything other than a
  write follows it on its queue pair. |
| vendor_err | Is in every failed completion. |
| fork_safe=1 | As RDMAV_FORK_SAFE=1 before Linux 5.12: a child lacks the registered pages. |
| hidden=1 | The device is not listed. |
| events=1 | Lets `kill` and `revive` raise asynchronous events. |

Under any settings, a queue holds exactly what was asked for, and a slot is free only once its
completion has been polled. A completion queue that overruns can no longer be polled.
"""

import ctypes
import errno
import os
from unittest import mock

from tests.tools.paths import ROOT

LIBRARY = ROOT / "build/rdma/libverbs_shim.so"
_VARIABLE = "TEST_VERBS_SHIM"

ALWAYS = -1
DEVICE_FATAL, PORT_ACTIVE, PORT_ERR = 8, 9, 10
REMOTE_ACCESS_ERROR, RETRY_EXCEEDED = 10, 12


def on(device="", **settings):
    """Settings for one device, which override those for all."""
    return {(device, name): value for name, value in settings.items()}


def failing(call, code=errno.EIO, *, times=1, after=0, device=""):
    """Settings under which a verb, such as "ibv_post_send", fails with an errno.

    "rtr" is the move to that state. "completion" is that of a send, write or read, and its code is
    a status: the work has been done, as when an acknowledgement is lost, and the queue pair stops.
    """
    return on(device, **{f"{call}.code": code, f"{call}.after": after, f"{call}.times": times})


# The first hns NIC with RoCE v2 has no shared receive queues in early kernels.
HNS = on(max_inline=32, max_qp_wr=32768, max_sge=2, max_srq=0, vendor_err=0x16)
MLX5 = on(max_qp_wr=32768, max_sge=30, max_qp_rd_atom=16, max_qp_init_rd_atom=16, vendor_err=0x81)
INFINIBAND = MLX5 | on(infiniband=1, grh_required=1)
PROFILES = {"hns": HNS, "mlx5": MLX5, "infiniband": INFINIBAND}


def only(*devices):
    """Hides the other devices, as if this node did not have them."""
    return on(hidden=1) | {(device, "hidden"): 0 for device in devices}


def environment(*groups, **settings):
    """With no arguments, the shim only counts and keeps queues to their sizes."""
    merged = {key: value for group in (*groups, on(**settings)) for key, value in group.items()}
    words = (f"{device}:{name}={ctypes.c_long(n).value}" for (device, name), n in merged.items())
    return {_VARIABLE: " ".join(words)}


def applied(*groups, **settings):
    """The daemons and commands that start within this context have the settings."""
    return mock.patch.dict(os.environ, environment(*groups, **settings))


# The rest act on the calling process, which is a rank.


def _library():
    assert _VARIABLE in os.environ, "start this process with shim.environment()"
    library = ctypes.CDLL(None)
    library.shim_get.restype = ctypes.c_long
    return library


def change(settings):
    for (device, name), value in settings.items():
        _library().shim_set(device.encode(), name.encode(), ctypes.c_long(value))


def fail(call, code=errno.EIO, **when):
    change(failing(call, code, **when))


def count(name, device=""):
    """The calls of a verb or of "rtr", or one of: live_registrations, locked_bytes,
    relaxed_registrations, late_writes, empty_writes, sent_bytes, global_routes, and
    queues_at_pkey0 to queues_at_pkey3."""
    return _library().shim_get(device.encode(), name.encode())


def kill(device, event=None):
    """Its port is down, it answers no peer, and it completes nothing, not even a flush."""
    change(on(device, dead=1))
    _raise_event(device, event)


def revive(device, event=None):
    """New queue pairs work. The old ones stay in the error state, and give up their flushes."""
    change(on(device, dead=0))
    _raise_event(device, event)


def _raise_event(device, event):
    if event is not None:
        assert count("events") or count("events", device), "start this process with events=1"
        _library().shim_raise_event(device.encode(), event)
