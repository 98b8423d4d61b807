"""How ranks agree on a private daemon's directory. No daemon is started."""

import math
import os
import secrets
import threading
from contextlib import ExitStack

import pytest

from ranklink._async.background import Background
from ranklink._async.steps import run
from ranklink._config import options as _options
from ranklink._lifecycle import shared_run_dir
from tests.tools.daemons import holdings


@pytest.fixture
def arrive(scratch, monkeypatch):
    """A rank that would choose the directory `own`. Returns what it takes, and its background."""
    job, before = secrets.token_hex(8), holdings()

    def arrive(own, secret="s"):
        (scratch / own).mkdir()
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(scratch / own))
        options = _options.resolve(rank=0, world_size=9, job=job, secret=secret)
        stack.callback((background := Background()).stop)
        run_dir = run(shared_run_dir.choose(options, background, math.inf))
        return run_dir.path.parent.name, background

    with ExitStack() as stack:
        yield arrive
    assert holdings()[0] <= before[0]


def test_the_choice_lasts_as_long_as_any_rank_and_binds_no_other_job(arrive):
    (a, first), (b, second) = arrive("a"), arrive("b")
    first.stop()
    c, third = arrive("c")
    assert (a, b, c, arrive("d", secret="other")[0]) == ("a", "a", "a", "d")
    second.stop()
    third.stop()
    assert arrive("e")[0] == "e"


def test_a_directory_that_this_rank_lacks_is_not_taken(arrive, scratch):
    arrive("a")
    (scratch / "a").rmdir()
    assert arrive("b")[0] == "b"


def test_a_rank_that_does_not_answer_is_given_up(arrive, monkeypatch):
    _, first = arrive("a")
    frozen, thawed = threading.Event(), threading.Event()
    first.call(lambda: frozen.set() or thawed.wait())
    frozen.wait()
    monkeypatch.setattr(shared_run_dir, "_ANSWER_SECONDS", 0.05)
    try:
        assert arrive("b")[0] == "b"
    finally:
        thawed.set()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_name(arrive):
    _, first = arrive("a")
    (has_forked, forked), (is_over, over) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        os.write(forked, b"1")
        os._exit(len(os.read(is_over, 1)))
    try:
        os.read(has_forked, 1)
        first.stop()
        assert (arrive("b")[0], arrive("c")[0]) == ("b", "b")
    finally:
        os.write(over, b"1")
        os.waitpid(child, 0)
        for number in (has_forked, forked, is_over, over):
            os.close(number)
