from contextlib import contextmanager

import pytest

from tests.tools.ranks import each


@pytest.fixture
def launch_and_stop_daemon(make_daemon, launch, flags):
    """Runs `function(group, no_daemon)`. The daemon is away while ranks are in `no_daemon()`."""

    def run(function, size):
        def rank(group):
            @contextmanager
            def no_daemon():
                flags.set(f"ready-{group.rank}")
                flags.wait("stopped")
                yield
                flags.set(f"done-{group.rank}")
                flags.wait("restarted")

            function(group, no_daemon)

        daemon = make_daemon().start()
        job = launch.start(rank, size, on=[daemon])
        job.wait_for(flags, *each("ready", range(size)))
        daemon.stop()
        flags.set("stopped")
        job.wait_for(flags, *each("done", range(size)))
        daemon.start()
        flags.set("restarted")
        job.results()

    return run
