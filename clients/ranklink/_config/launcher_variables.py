"""What torchrun, mpirun and schedulers tell the processes that they start."""

import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ranklink._base.environment import Given, first_set, variable
from ranklink.errors import InvalidArgument

# Slurm numbers its batch, extern and interactive steps from here. They run no ranks.
_SPECIAL_STEPS = 0xFFFFFFF0
_RANGES = re.compile(r"\[(\d+)(?:[-,]\d+)*\]")
_HOST = re.compile(r"[\w.-]+")
# For each scheduler: a variable that shows it is in use, then those that name the allocation.
_ALLOCATIONS = {
    "slurm": ("SLURM_JOB_ID", "SLURM_JOB_ID"),
    "pbs": ("PBS_JOBID", "PBS_JOBID"),
    "lsf": ("LSB_JOBID", "LSB_JOBID", "LSB_JOBINDEX"),
    "sge": ("SGE_TASK_ID", "JOB_ID", "SGE_TASK_ID"),
}


class Launch(NamedTuple):
    job: str
    """The same at every rank, and different for launches that run at the same time."""
    rank: Given | None = None
    size: Given | None = None
    is_local: bool = False
    """Whether every rank is known to be on this node."""
    first_node: str = ""
    needs_root: bool = False


def find(*, has_rank: bool, size: int) -> Launch:
    """The innermost launcher, since each passes on the variables of those around it.

    `size` is 0 if it was not given. A process that has been told its rank takes only a name from
    mpirun or a scheduler, and a job of one rank needs none.
    """
    if launch := _torchrun():
        return launch
    if size != 1 and has_rank:
        return Launch("-".join(filter(None, (_enclosing(size), _master()))) or "default")
    launch = None if size == 1 else _open_mpi() or _hydra() or _srun()
    return launch or Launch(_master() or "default")


def _enclosing(size: int) -> str:
    """For ranks that are given their numbers: the smallest launch or allocation with them all."""
    if mpirun := _open_mpi() or _hydra():
        return mpirun.job
    if (step := _step()) and variable("SLURM_STEP_NUM_TASKS") == str(size):
        return step
    for scheduler, (sign, *ids) in _ALLOCATIONS.items():
        if variable(sign):
            return f"{scheduler}-{'.'.join(filter(None, map(variable, ids)))}"
    return ""


def _master() -> str:
    """Two launches on one host differ in their MASTER_PORT, though it is never dialled."""
    return ":".join(filter(None, map(variable, ("MASTER_ADDR", "MASTER_PORT"))))


def _digest(text: str) -> str:
    return sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def _torchrun() -> Launch | None:
    if not (run_id := variable("TORCHELASTIC_RUN_ID")):
        return None
    if variable("GROUP_WORLD_SIZE") != "1":
        # Each agent counts only the restarts that its own workers caused, so the counts differ.
        # The agents end their workers before they meet again, which keeps attempts apart.
        return Launch(f"torchrun-{_master()}-{_digest(run_id)}")
    attempt = variable("TORCHELASTIC_RESTART_COUNT")
    # Containers can have the same address, port and run id, but each agent makes a log directory.
    logs = variable("TORCHELASTIC_ERROR_FILE").rpartition("/attempt_")[0]
    return Launch(f"torchrun-{_master()}-{_digest(run_id + logs)}.{attempt}", is_local=True)


def _mpirun(name: str, rank: str, size: str, local_size: str) -> Launch:
    is_local = variable(local_size) == variable(size)
    return Launch(
        f"mpirun-{name}",
        first_set(rank, parse=int),
        first_set(size, parse=int),
        is_local=is_local,
        needs_root=bool(variable(local_size)) and not is_local,
    )


def _open_mpi() -> Launch | None:
    if not variable("OMPI_COMM_WORLD_RANK"):
        return None
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return _mpirun(variable("PMIX_NAMESPACE"), *names)


def _hydra() -> Launch | None:
    # srun --mpi=pmi2 sets PMI_RANK too, but not MPI_LOCALNRANKS.
    if not (variable("PMI_RANK") and variable("MPI_LOCALNRANKS")):
        return None
    return _mpirun(_hydra_control_port(), "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")


def _hydra_control_port() -> str:
    """Hydra names a launch in no variable, but tells each node's proxy where mpirun listens."""
    import psutil  # Imported here, so that other ranks start without it.

    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error, ValueError, IndexError):
            words = ancestor.cmdline()
            if Path(words[0]).name.endswith("pmi_proxy"):
                return words[words.index("--control-port") + 1]
    return "hydra"


def _step() -> str:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but no step.
    step = variable("SLURM_STEP_ID")
    if step.isdecimal() and int(step) < _SPECIAL_STEPS and variable("SLURM_PROCID"):
        return f"slurm-{variable('SLURM_JOB_ID')}.{step}"
    return ""


def _srun() -> Launch | None:
    if not (step := _step()):
        return None
    return Launch(
        step,
        first_set("SLURM_PROCID", parse=int),
        first_set("SLURM_STEP_NUM_TASKS", parse=int),
        is_local=variable("SLURM_STEP_NUM_NODES") == "1",
        first_node=first_host(variable("SLURM_STEP_NODELIST")),
    )


def first_host(nodes: str) -> str:
    """Of a Slurm node list: `rack[2-3]n[08-11,15],login` gives `rack2n08`."""
    host = _RANGES.sub(r"\1", nodes).partition(",")[0]
    if not _HOST.fullmatch(host):
        expected = "a node list such as node[01-04],other"
        raise InvalidArgument.of("init", "SLURM_STEP_NODELIST", nodes, expected)
    return host
