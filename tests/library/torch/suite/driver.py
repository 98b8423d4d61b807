"""A pytest plug-in that runs PyTorch's own tests on another back end. test_suite.py loads it.

BACKEND=reference is Gloo under another name, so it meets the same skips as any third-party
back end. The wheel's tests are those that it passes, and the source's those that BACKEND=gloo does.
"""
# PyTorch's modules read the environment as they load.
# ruff: noqa: E402

import gc
import multiprocessing
import os
import tempfile

BACKEND = os.environ.setdefault("BACKEND", "ranklink")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
if "TEMP_DIR" not in os.environ:
    os.environ["TEMP_DIR"] = tempfile.mkdtemp()

# Imports make many objects, little garbage, and nothing that a rank's collector need visit.
gc.disable()
import torch.distributed as dist
from torch.testing._internal.common_distributed import DistTestCases, MultiProcessTestCase

if BACKEND == "reference":
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu"])
elif BACKEND == "ranklink":
    import ranklink.torch  # noqa: F401  (once, and not in each rank)

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add(BACKEND)

FORK = multiprocessing.get_context("fork")
# A forked rank starts in milliseconds, and one that imports PyTorch in seconds.
MultiProcessTestCase._spawn_processes = lambda test: test._start_processes(FORK.Process)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
