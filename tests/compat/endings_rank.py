"""Rank 0 is today's and rank 1 the release's, which knows no Refuse. Rank 0 ends subgroups."""

import numpy as np

import ranklink

LARGE = 1 << 20


def error_of(call, *arguments, **options):
    with np.testing.assert_raises(ranklink.Error) as caught:
        call(*arguments, **options)
    return caught.exception.cause


def check_default_channel(job):
    inbox = np.zeros(LARGE, np.uint8)
    sending = job.isend(np.full_like(inbox, 1 + job.rank), 1 - job.rank)
    job.recv(inbox)
    sending.wait()
    assert (inbox == 2 - job.rank).all()
    job.barrier()


def close_with_messages_unreceived(job):
    group = job.new_group([0, 1])
    if job.rank == 1:
        for size in (8, LARGE):
            group.isend(bytes(size), 0)
    job.barrier()
    return group.close() if job.rank == 0 else error_of(group.recv, bytearray(1), 0)


def give_up_a_collective(job):
    group, buffer = job.new_group([0, 1]), np.ones(LARGE)
    cause = error_of(group.all_reduce, buffer, timeout=0.01) if job.rank == 0 else None
    job.barrier()
    return cause or error_of(group.barrier)


job = ranklink.init()
causes = [close_with_messages_unreceived(job)]
check_default_channel(job)
causes.append(give_up_a_collective(job))
check_default_channel(job)
print(*causes)
# Neither rank's large message will be answered, and today's rank must not wait for that.
if job.rank == 0:
    job.close(timeout=3600)
else:
    assert error_of(job.recv, bytearray(1), 0) == "left"
