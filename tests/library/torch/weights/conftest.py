import secrets

import pytest

from tests.library.torch.conftest import FORKED, leave_without_teardown


@pytest.fixture
def name():
    return f"policy-{secrets.token_hex(4)}"


@pytest.fixture
def apart(launch):
    """Starts a process that has the launcher's variables of a job of its own."""

    def apart(function, **options):
        def main():
            import atexit

            result = function()
            atexit.register(leave_without_teardown)
            return result

        return launch.start(main, 1, **FORKED, **options)

    return apart
