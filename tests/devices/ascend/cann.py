"""Jobs on the stand-in for CANN, and the controls that their ranks have over it.

Rank r has NPU 4r or 4r+1 as its device 0 or 1, so a mix-up of the two kinds of id is refused.
The NICs' addresses are only names: the stand-in sends everything between the hosts' addresses.
"""

import ctypes
import json
import os

from tests.devices import accelerator
from tests.devices.ranks import DeviceLauncher
from tests.tools.paths import ROOT

BUILT = ROOT / "build/devices"
WITH_CANN = {"LD_LIBRARY_PATH": BUILT, "LD_PRELOAD": BUILT / "libtorch_npu.so"}
WITH_OLD_CANN = {"LD_LIBRARY_PATH": f"{BUILT}/old-cann:{BUILT}", "LD_PRELOAD": ""}
WITHOUT_CANN = {"LD_LIBRARY_PATH": "", "LD_PRELOAD": ""}
FAILED = 503900


def nic_of(rank, *, backup=False):
    """Tests that run at once have NICs of their own."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return f"127.{100 + worker}.{int(backup)}.{rank + 1}"


def device_of(rank):
    return f"npu:{rank % 2}"


def set_up():
    os.environ["STAND_IN_FIRST_NPU"] = str(4 * int(os.environ["RANK"]))
    accelerator.install("npu")


def write_table(path, size, servers, *, backups=False, **fields):
    def device(rank):
        spare = {"backup_device_ip": nic_of(rank, backup=True)} if backups else {}
        own = {"rank_id": str(rank), "device_id": str(rank), "device_ip": nic_of(rank)}
        return own | spare | fields

    listed = [
        {"server_id": f"server{n}", "device": ranks}
        for n in range(servers)
        if (ranks := [device(rank) for rank in range(size) if rank * servers // size == n])
    ]
    path.write_text(json.dumps({"version": "1.0", "status": "completed", "server_list": listed}))
    return path


def write_hccn(path, size):
    lines = (f"address_{4 * r + r % 2}={nic_of(r)}\nnetmask_{r}=255.0.0.0\n" for r in range(size))
    path.write_text("".join(lines))
    return path


class AscendLauncher(DeviceLauncher):
    """Gives each job a rank table. `table` has the options of `write_table`."""

    def start(self, function, size=2, *, table=None, **options):
        servers = len(options.get("on") or self._daemons())
        path = self._directory / f"table{len(self._started)}.json"
        usual = {
            "setup": set_up,
            "RANK_TABLE_FILE": write_table(path, size, servers, **table or {}),
            "RANKLINK_HCCN_FILE": write_hccn(self._directory / f"hccn{len(self._started)}", size),
            **WITH_CANN,
        }
        return super().start(function, size, **usual | options)


def count(name):
    """One of the stand-in's counters, or how often this process has called a function of CANN."""
    function = ctypes.CDLL(BUILT / "libascendcl.so").stand_in_count
    function.restype = ctypes.c_int64
    return function(name.encode())


def nic_bytes():
    """Those of the transfers that this process has started."""
    return count("bytes_put") + count("bytes_got")


def staged_bytes():
    counters = accelerator.counters()
    return counters.bytes_to_device + counters.bytes_to_host


def fail(call, status=FAILED):
    """With 0, the call works again."""
    ctypes.CDLL(BUILT / "libascendcl.so").stand_in_fail(call.encode(), status)


def cut(address, *, waits=False):
    """This process's transfers from and to that NIC fail from now on, or wait for ever."""
    ctypes.CDLL(BUILT / "libcann_hixl.so").stand_in_cut(address.encode(), waits)
