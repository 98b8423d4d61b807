"""The cgroup freezer, which is what `docker pause` uses."""

import secrets
from contextlib import contextmanager
from pathlib import Path

import psutil

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import raises
from tests.tools.ranks import each

# For each version: the file that freezes, what freezes and thaws, and where to see that it is done.
_CONTROLS = {
    "cgroup": ("freezer.state", "FROZEN", "THAWED", "freezer.state", "FROZEN"),
    "cgroup2": ("cgroup.freeze", "1", "0", "cgroup.events", "frozen 1"),
}


def freezers():
    mounts = psutil.disk_partitions(all=True)
    return [m for m in mounts if m.fstype == "cgroup2" or "freezer" in m.opts.split(",")]


@contextmanager
def paused(pid, mount):
    """It freezes the parent of the process's cgroup, as for a pod."""
    control, freeze, thaw, events, done = _CONTROLS[mount.fstype]
    root = Path(mount.mountpoint)
    pod = root / f"ranklink-{secrets.token_hex(3)}"
    (pod / "rank").mkdir(parents=True)
    try:
        (pod / "rank/cgroup.procs").write_text(str(pid))
        (pod / control).write_text(freeze)
        eventually(lambda: done in (pod / events).read_text())
        yield
    finally:
        (pod / control).write_text(thaw)
        (root / "cgroup.procs").write_text(str(pid))
        # A process that was killed meanwhile cannot move, and takes a moment to go.
        eventually(lambda: not (pod / "rank/cgroup.procs").read_text())
        (pod / "rank").rmdir()
        pod.rmdir()


def test_a_rank_that_its_cgroup_has_frozen_is_frozen(daemon, launch, flags):
    def rank(group):
        group.barrier()
        flags.set(f"ready-{group.rank}")
        for number in range(len(mounts) if group.rank == 0 else 0):
            flags.wait(f"paused-{number}")
            with raises(ranklink.Timeout, cause="frozen", ranks=[1]):
                group.recv(bytearray(1), 1, timeout=0.3)
            flags.set(f"seen-{number}")
        flags.wait("over")

    mounts = freezers()
    assert mounts, "this machine has no cgroup freezer"
    job = launch.start(rank)
    job.wait_for(flags, *each("ready", range(2)))
    for number, mount in enumerate(mounts):
        with paused(job.ranks[1].pid, mount):
            flags.set(f"paused-{number}")
            job.wait_for(flags, f"seen-{number}")
            culprits = daemon.report("why", job.name)["culprits"]
            assert [(c["rank"], c["cause"]) for c in culprits] == [(1, "frozen")]
        assert daemon.report("why", job.name)["culprits"] == []
    flags.set("over")
    job.results()
