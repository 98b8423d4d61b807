"""The asyncio API, on device buffers."""

import pytest

from tests.devices import accelerator


def test_the_asyncio_tests_pass(launch):
    """Their ranks live in pytest's own process, so a rank runs a pytest of its own."""

    def main():
        from tests.devices.lending import lend_buffers

        lend_buffers("sim:1")
        assert pytest.main(["tests/library/test_aio.py", "-p", "no:cacheprovider"]) == 0
        return accelerator.counters().bytes_to_device

    (uploaded,) = launch.start(main, 1).results(quiet=False)
    assert uploaded > 0
