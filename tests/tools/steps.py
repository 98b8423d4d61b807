"""A job that takes steps of 50 ms until it is told to stop, for `top` and `trace` to watch."""

import time
from contextlib import contextmanager

import numpy as np

from tests.tools.ranks import each


def take_steps(group, flags, *, late=False, nbytes=8, before=lambda: None):
    data = np.zeros(nbytes // 4, np.float32)
    while not data[0]:
        time.sleep(0.055 if late else 0.05)
        before()
        data[0] = flags.is_set("stop")
        group.all_reduce(data)
        flags.set(f"stepping-{group.rank}")


@contextmanager
def stepping(job, flags, ranks):
    job.wait_for(flags, *each("stepping", ranks))
    yield job
    flags.set("stop")
    job.results()


def named(sample):
    return [straggler["rank"] for straggler in sample["stragglers"]]
