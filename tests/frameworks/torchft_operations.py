"""torchft's own checks of each operation, whose ranks are threads of one process."""

from datetime import timedelta

from torchft import process_group_test as theirs

from ranklink.torch.ft import ProcessGroupRanklink


class Checks(theirs.MultiPgBaseTest):
    WORLD_SIZE = 3

    @classmethod
    def _create_pg(cls, _backend):
        return ProcessGroupRanklink(timedelta(seconds=60))


Checks.setUpClass()
for operation in theirs._COLLECTIVE_TO_FUNC:
    Checks()._run_parallel(operation)
    print("passed", operation)
Checks.tearDownClass()
