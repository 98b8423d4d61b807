"""Staged transfers over TCP connections that are reset."""

import numpy as np

from tests.devices.tensors import holds, on_device
from tests.tools.resets import resetting

SIZES = (100_000, 6 << 20)


def test_staged_payloads_are_sent_again(launch):
    def main(group):
        peer, target = 1 - group.rank, on_device(max(SIZES), 0)
        channel = group.create_channel(peer, "t", memory=[group.register(target, "target")])
        remote, done, seed = channel.remote("target"), np.zeros(1), 0
        with resetting(seed=group.rank) as resets:
            while done < 20 or seed < len(SIZES):
                size, seed = SIZES[seed % len(SIZES)], seed + 1
                source, inbox, back = on_device(size, seed), on_device(size, 0), on_device(size, 0)
                sending = channel.send(source, async_op=True)
                channel.recv(inbox)
                sending.wait()
                channel.put(source, remote)
                channel.get(back, remote)
                assert holds(inbox, size, seed)
                assert holds(back, size, seed)
                done[0] = len(resets)
                group.all_reduce(done)
        group.barrier()

    launch(main, RANKLINK_TRANSPORT="tcp", RANKLINK_STAGING_MIB=8)
