"""The suites in suites/ prove something only if their buffers are on the device, and late."""

from unittest.mock import patch

import numpy as np
import torch

import ranklink
from tests.devices import accelerator, lending
from tests.tools.inside import raises


def test_a_lent_buffer_is_on_the_device_and_no_copy_may_overtake_its_stream(launch):
    def main():
        with patch.object(ranklink.Group, "send", send):
            lending.lend_buffers("sim:1")
            array = np.arange(6, dtype=np.int32)
            with accelerator.held():
                tensor = ranklink.Group.__new__(ranklink.Group).send(array[2:])
                with torch.Stream("sim:1"), raises(torch.AcceleratorError, "overtook"):
                    tensor.cpu()
        assert (str(tensor.device), tensor.tolist()) == ("sim:1", [2, 3, 4, 5])
        tensor.add_(10).cpu()
        return array.tolist()

    def send(_group, buffer):
        return buffer

    assert launch(main, 1) == [[0, 1, 12, 13, 14, 15]]
