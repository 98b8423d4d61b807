"""It imports PyTorch only in ranks, since pytest-xdist's controller loads it too."""

import atexit
import os
import sys
from datetime import timedelta
from functools import partial
from importlib.metadata import version

import pytest

# These take seconds, so a single fork server imports them for all ranks.
FORKED = {
    "preload": (
        "torch._dynamo",
        "torch.distributed.algorithms.ddp_comm_hooks",
        "torch.distributed.checkpoint.state_dict",
        "ranklink.torch",
    ),
    "OMP_NUM_THREADS": 1,
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
}
# A rank that prints fails its test. Other releases of PyTorch print messages of their own.
QUIET_RELEASE = "2.13."


def leave_without_teardown():
    """Freeing PyTorch's modules takes most of a second, which is more than most tests do."""
    sys.modules["ranklink.torch"]._stop()
    sys.stdout.flush()
    os._exit(0)


@pytest.fixture
def start(launch, scratch):
    """Starts ranks that call `function(rank, init)`. They know of each other only by the store.

    One that returns goes through the whole of the interpreter's exit only with `teardown`.
    """

    def start(function, size=2, *, teardown=False, **options):
        def main():
            import torch.distributed as dist

            # PyTorch 2.13 renamed these, and warns of the old names.
            for name in ("all_gather", "reduce_scatter"):
                old = "all_gather_into_tensor" if name == "all_gather" else f"{name}_tensor"
                vars(dist).setdefault(f"{name}_single", getattr(dist, old))
            rank = int(os.environ.pop("RANK"))
            for name in ("WORLD_SIZE", "RANKLINK_JOB", "RANKLINK_ROOT"):
                del os.environ[name]

            def init(backend="ranklink", seconds=60):
                store, timeout = dist.FileStore(f"{scratch}/store"), timedelta(seconds=seconds)
                dist.init_process_group(backend, None, timeout, size, rank, store)

            result = function(rank, init)
            if not teardown:
                atexit.register(leave_without_teardown)
            return result

        job = launch.start(main, size, GLOO_SOCKET_IFNAME="lo", **FORKED, **options)
        if not version("torch").startswith(QUIET_RELEASE):
            job.results = partial(job.results, quiet=False)
        return job

    return start


@pytest.fixture
def spawn(start):
    """Runs `function(rank)` in the default group, which is never destroyed."""

    def spawn(function, size=2, **options):
        return start(lambda rank, init: init() or function(rank), size, **options).results()

    return spawn
