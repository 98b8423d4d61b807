import os
from datetime import timedelta

import pytest
import torch.distributed as dist

import ranklink.torch  # noqa: F401

PRELOAD = ("torch", "torch._dynamo", "torch.distributed.tensor", "ranklink.torch")


@pytest.fixture
def start(launch, scratch):
    """Starts ranks that call `function(rank, init)`. They know of each other only by the store."""

    def start(function, size=2, **options):
        def main():
            rank = int(os.environ.pop("RANK"))
            for name in ("WORLD_SIZE", "RANKLINK_JOB", "RANKLINK_ROOT"):
                del os.environ[name]

            def init(backend="ranklink", seconds=60):
                store, timeout = dist.FileStore(f"{scratch}/store"), timedelta(seconds=seconds)
                dist.init_process_group(backend, None, timeout, size, rank, store)

            return function(rank, init)

        environment = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        return launch.start(main, size, preload=PRELOAD, **environment, **options)

    return start


@pytest.fixture
def spawn(start):
    """Runs `function(rank)` in the default group, which is never destroyed."""

    def spawn(function, size=2, **options):
        return start(lambda rank, init: init() or function(rank), size, **options).results()

    return spawn
