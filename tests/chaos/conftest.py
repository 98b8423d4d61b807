import pytest

pytest.register_assert_rewrite("tests.chaos.faults", "tests.chaos.job")
