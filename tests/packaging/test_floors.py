"""Runs under `make test-lowest`, whose other tests show that these versions work."""

from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

REQUIRED = [each for each in map(Requirement, requires("ranklink")) if not each.marker]


@pytest.mark.parametrize("requirement", REQUIRED, ids=str)
def test_the_installed_version_is_the_floor_itself(requirement):
    (floor,) = [each.version for each in requirement.specifier if each.operator == ">="]
    assert Version(version(requirement.name)) == Version(floor)
