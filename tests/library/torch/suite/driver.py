"""Runs the distributed tests that ship in PyTorch's wheel. test_suite.py starts it.

BACKEND=reference is Gloo under another name, so it meets the same skips as any third-party
back end. expected.txt lists the tests that it passes.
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
from torch.testing._internal.common_distributed import DistTestCases

if BACKEND == "reference":
    dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=["cpu"])
else:
    import ranklink.torch  # noqa: F401  (registers the back end)

for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add(BACKEND)

from torch.testing._internal.distributed import distributed_test

gc.freeze()
gc.enable()


class TestBackend(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A forked rank starts in milliseconds, and one that imports PyTorch in seconds.
        self._start_processes(multiprocessing.get_context("fork").Process)
