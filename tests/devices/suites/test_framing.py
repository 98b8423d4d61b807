"""A rank with device buffers, against a peer that writes its own frames."""

import pytest

from tests.contract.test_framing import *  # noqa: F403


@pytest.fixture(name="ends")
def _ends():
    return "all"
