"""The distributed tests that ship in PyTorch's wheel, which leaves their class to the caller."""

from torch.testing._internal.distributed import distributed_test


class TestBackend(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
