"""A wait that timed out, and then succeeded, is not held against anyone."""

from functools import partial

import pytest

import ranklink
from tests.tools.daemons import eventually
from tests.tools.inside import raises


@pytest.mark.parametrize("again", ["wait", "done", "remote"])
def test_a_rank_that_then_leaves_passes_no_time_out_on(launch, flags, again):
    def rank(group):
        channel = group.create_channel(1 - group.rank, "t")
        if group.rank == 1:
            flags.wait("timed out")
            channel.update_mem(add=[group.allocate(8, "r")])
            channel.notify(0)
            flags.set("answered")
            with raises(ranklink.PeerLost, cause="left", ranks=[0]):
                channel.wait(0)
            return
        work = channel.wait(0, async_op=True)
        call = partial(channel.remote, "r") if again == "remote" else work.wait
        with raises(ranklink.Timeout):
            call(timeout=0.05)
        flags.set("timed out")
        eventually(work.done) if again == "done" else call()
        assert not group._member.page._lapsed
        flags.wait("answered")

    launch(rank)
