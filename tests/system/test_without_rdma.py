"""A build that has the verbs headers, on hosts that lack the library or a device."""

import ctypes
from pathlib import Path

from tests.tools.daemons import free_port
from tests.tools.doctor import doctor, said
from tests.tools.inside import exchange


def library_in(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return next((line.split()[-1] for line in lines if "libibverbs" in line), None)


def with_classes(directory, *commands):
    script = " && ".join([f"mount --bind {directory} /sys/class", *commands, 'exec "$@"'])
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


def test_with_no_device_the_daemon_loads_no_library(make_daemon, scratch):
    daemon = make_daemon(prefix=with_classes(scratch)).start()
    assert daemon.report("nics") == {"nics": [], "absence": "its host has no RDMA device"}
    assert library_in(daemon.process.pid) is None


def test_everything_else_runs_without_the_library(make_daemon, launch, scratch, key_file):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        exchange(channel)
        return channel.transport

    ctypes.CDLL("libibverbs.so.1")
    (scratch / "infiniband/mlx5_0").mkdir(parents=True)
    prefix = with_classes(scratch, f"mount --bind /dev/null {library_in('self')}")
    daemons = [
        make_daemon(f"--key-file={key_file}", listen=[f"{host}:{free_port()}"], prefix=prefix)
        for host in ("127.0.0.2", "127.0.0.3")
    ]
    for daemon in [each.start(wait=False) for each in daemons]:
        daemon.wait_ready()
    assert launch(rank, on=daemons) == ["tcp", "tcp"]
    assert "libibverbs cannot be loaded" in daemon.report("nics")["absence"]
    found = doctor(daemon.run_dir, prefix=prefix)
    for code in ("rdma.unavailable", "rdma.unserved"):
        assert "libibverbs cannot be loaded" in said(found, code)
        assert found[code][0]["fix"].startswith("install rdma-core")
