"""Finds the RDMA devices that are nearest to this rank. It reads files, and opens no device."""

import os
from contextlib import suppress
from pathlib import Path

from ranklink._base.environment import variable

_LOCAL_RANKS = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"


def nearest_devices(root: Path = Path("/")) -> list[str]:
    """Those nearest to the rank's GPU or, with none, to its CPUs. Empty if all are equally near."""
    links = sorted(root.glob("sys/class/infiniband/*/device"))
    if len(links) < 2:
        return []
    gpu, cpus = _gpu(root), os.sched_getaffinity(0)

    def nearness(nic: Path) -> tuple[int, bool]:
        if gpu:
            # A sysfs path lists the PCI bridges above its device.
            return len(Path(os.path.commonpath((nic, gpu))).parts), _cpus(nic) == _cpus(gpu)
        return 0, cpus <= _cpus(nic)

    scores = {link.parent.name: nearness(link.resolve()) for link in links}
    best = max(scores.values())
    nearest = [name for name, score in scores.items() if score == best]
    return nearest if len(nearest) < len(scores) else []


def _gpu(root: Path) -> Path | None:
    """By custom, a rank takes the visible GPU whose index is its local rank."""
    # Unlike sysfs, this lists only a container's own GPUs. Their names are PCI addresses.
    gpus = sorted(root.glob("proc/driver/nvidia/gpus/*"))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = _visible(gpus, visible)
    local_rank = next(filter(None, map(variable, _LOCAL_RANKS)), "0" if len(gpus) == 1 else "")
    if not (gpus and local_rank.isdecimal()):
        return None
    device = root / "sys/bus/pci/devices" / gpus[int(local_rank) % len(gpus)].name.lower()
    return device.resolve() if device.exists() else None


def _visible(gpus: list[Path], listed: str) -> list[Path]:
    """As in CUDA, the list ends at the first entry that names no GPU."""
    found: list[Path] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            named = gpus[int(entry) :][:1]
        else:
            named = [
                g for g in gpus if entry.startswith("GPU-") and entry in _read(g / "information")
            ]
        if len(named) != 1:
            break
        found += named
    return found


def _cpus(device: Path) -> set[int]:
    """Those of the device's NUMA node."""
    cpus: set[int] = set()
    for span in filter(None, _read(device / "local_cpulist").split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace").strip()
    return ""
