"""Collectives that mismatch, time out or lose a rank, on device buffers."""

import pytest

from tests.library.collectives.test_failures import *  # noqa: F403

pytestmark = pytest.mark.soak
