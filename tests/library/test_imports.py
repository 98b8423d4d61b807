"""What importing the package loads, and what it offers before anything else has loaded."""

import sys

import pytest

import ranklink
from tests.tools.wheels import run


def python(code):
    return run(sys.executable, "-P", "-c", code).split()


@pytest.mark.parametrize("module", ["errors", "rules", "v1.node_pb2"])
def test_the_light_modules_load_neither_the_native_module_nor_numpy(module):
    loaded = python(f"import sys, ranklink.{module}; print(*sys.modules)")
    assert f"ranklink.{module}" in loaded
    assert not {"ranklink._native", "numpy"} & set(loaded)


def test_importing_the_package_itself_leaves_init_nothing_to_load():
    assert "ranklink._lifecycle.join" in python("import sys, ranklink; print(*sys.modules)")


def test_the_daemon_does_not_load_the_library():
    assert "ranklink.group" not in python("import sys, ranklinkd.main; print(*sys.modules)")


def test_every_name_is_listed_before_it_loads_and_loads_on_first_use():
    code = "import ranklink.errors, ranklink as r; print(*dir(r)); [getattr(r, n) for n in dir(r)]"
    assert {*ranklink.__all__, "channel", "errors", "group"} <= set(python(code))
    assert not hasattr(ranklink, "Groop")


def test_an_exit_handler_from_before_init_can_still_use_the_group(daemon):
    code = f"""
import atexit, ranklink
atexit.register(lambda: print(group.allocate(8, "r").nbytes))
group = ranklink.init(run_dir={str(daemon.run_dir)!r})
"""
    assert python(code) == ["8"]
