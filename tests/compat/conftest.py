import pytest

from tests.compat import release


@pytest.fixture(scope="session", autouse=True)
def _needs_the_release():
    assert release.is_built(), f"release {release.COMMIT} is not built; run `make release`"
