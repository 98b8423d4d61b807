"""Recovery across a cut cable, on hosts in network namespaces."""

import numpy as np

import ranklink
from tests.tools.inside import raises
from tests.tools.ranks import each


def test_only_one_side_of_a_partition_goes_on(start_hosts, launch, flags):
    """The side that stops has the root, rank 0 and as many ranks, but fewer nodes."""

    def rank(group):
        inbox = group.allocate(8, "inbox")
        channel = group.create_channel(group.rank ^ 2, "t", memory=[inbox])
        remote = channel.remote("inbox")
        group.barrier()
        flags.meet("cut", group.rank, [*range(4), "test"])
        if is_cut_off := group.rank < 2:
            # TCP would deliver this once the cable is back.
            channel.put(b"too late", remote, async_op=True)
            with raises(ranklink.PeerLost, "cannot go on", cause="node_lost"):
                group.shrink(exclude=[2, 3])
        else:
            group = group.shrink()
        flags.meet("mended", group.rank + 2 * (not is_cut_off), [*range(4), "test"])
        if is_cut_off:
            with raises(ranklink.Error):
                group.shrink()
            with raises(ranklink.PeerLost):
                channel.put(b"too late", remote)
            flags.set(f"refused-{group.rank}")
            return None
        flags.wait(*each("refused", (0, 1)))
        group.all_reduce(total := np.ones(1))
        return group.lost, total[0], group.agree(True), inbox.array().any()

    root, *others = start_hosts(3, "--node-timeout=2")
    job = launch.start(rank, 4, on=[root, root, *others])
    job.wait_for(flags, *each("cut", range(4)))
    root.host.unplug()
    flags.set("cut-test")
    job.wait_for(flags, *each("mended", range(4)))
    root.host.plug_in()
    flags.set("mended-test")
    assert job.results() == [None, None, *[([0, 1], 2, True, False)] * 2]
