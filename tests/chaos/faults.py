"""Each function injects one fault into a running job, and checks the verdicts that follow.

It starts and ends with no operation in flight. It returns False if the job has no room for it.
"""

import signal
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from tests.chaos.calls import Call, Failure, Style
from tests.chaos.model import SLOTS, TAGS, Step
from tests.tools.daemons import eventually
from tests.tools.inside import freeze, thaw

# The shortest time-out that the daemons explain is 0.1 s.
_EXPLAINED = {"timeout": 0.12}
_POLL = {"timeout": 0.0001}


def _step(*call, **fields):
    return Step(Call(*call, **fields), frozenset())


def _recv(rank, src, group="job", **options):
    return _step(rank, group, "recv", (np.zeros(8, np.uint8), src, 0), options)


def _plain(steps):
    return [replace(step, call=replace(step.call, style=Style.PLAIN)) for step in steps]


def _expect(job, steps, kind, cause, ranks):
    failures = job.failures(job.start(steps))
    assert failures == [Failure(kind, cause, tuple(ranks))] * len(steps)


def _strike(job, **options):
    """Starts traffic, and returns at a random moment of it."""
    steps = job.start(job.model.traffic(**options))
    time.sleep(0.02 * job.random.random() ** 3)
    return steps


def _grave(culprits):
    """On a busy machine, a rank that has not had the processor yet is truly not calling."""
    return {(rank, cause) for rank, cause in culprits if cause != "not_calling"}


def none(job):
    steps = _strike(job)
    assert not _grave(job.culprits())
    job.finish(steps)
    assert not job.culprits()
    # Nothing has arrived twice.
    probes = [
        _step(rank, channel.name, "wait", (slot,), _POLL)
        for channel in job.model.channels
        for rank in channel.memory
        for slot in range(SLOTS)
    ]
    src, dst = job.random.sample(job.model.live, 2)
    probes += [_step(dst, "job", "recv", (bytearray(1), src, tag), _POLL) for tag in range(TAGS)]
    assert {failure and failure.kind for failure in job.failures(job.start(probes))} == {"Timeout"}


def cancellations(job):
    """Every receive of a burst is cancelled or times out until its message is there."""
    model, steps = job.model, []
    src, dst = job.random.sample(model.live, 2)
    for _ in range(job.random.randint(5, 30)):
        send, recv = model.message("job", src, dst, model.size())
        recv.call.style = model.impatient_style(dst)
        steps += [send, recv]
    job.run(steps)


def _chain(job, ranks):
    """Has each rank but the last wait for the next. Returns what releases them."""
    messages = [_plain(job.model.message("job", src, dst, 8)) for dst, src in pairwise(ranks)]
    receives = job.start([recv for _, recv in messages])
    job.wait_until_waiting(ranks[:-1])

    def release():
        sends = job.start([send for send, _ in messages])
        job.finish(receives)
        job.finish(sends)

    return release


def late_rank(job):
    first, *others = job.random.sample(job.model.live, job.random.randint(2, len(job.model.live)))
    release = _chain(job, others)
    _expect(job, [_recv(first, others[0], **_EXPLAINED)], "Timeout", "not_calling", others[-1:])
    release()


def deadlock(job):
    ranks = job.random.sample(job.model.live, job.random.randint(2, len(job.model.live)))
    release = _chain(job, ranks)
    _expect(job, [_recv(ranks[-1], ranks[0], **_EXPLAINED)], "Timeout", "deadlock", ranks)
    release()


def frozen_while_idle(job):
    waiter, victim = job.random.sample(job.model.live, 2)
    freeze(job.ranks[victim].pid)
    _expect(job, [_recv(waiter, victim, **_EXPLAINED)], "Timeout", "frozen", [victim])
    thaw(job.ranks[victim].pid)


def frozen_in_traffic(job):
    steps, victim = _strike(job), job.random.choice(job.model.live)
    freeze(job.ranks[victim].pid)
    culprits = job.culprits()
    thaw(job.ranks[victim].pid)
    assert _grave(culprits) == {(victim, "frozen")}
    job.finish(steps)


def stopped_daemon(job):
    steps, daemon = _strike(job), job.random.choice(job.daemons)
    freeze(daemon.process.pid)
    time.sleep(0.03 * job.random.random())
    thaw(daemon.process.pid)
    job.finish(steps)


def _restart(job, meanwhile=lambda: None):
    daemon = job.random.choice(job.daemons)
    daemon.stop(job.random.choice([signal.SIGKILL, signal.SIGTERM]))
    meanwhile()
    daemon.start()


def restarted_daemon(job):
    steps = _strike(job)
    _restart(job)
    job.finish(steps)
    job.wait_until_restored()


def reset_connections(job):
    """Some ranks' TCP connections are reset again and again, and no call may notice."""
    ranks = job.random.sample(job.model.live, job.random.randint(1, 2))
    job.run([_step(r, "process", "start_resets", (job.random.getrandbits(32),)) for r in ranks])
    steps = _strike(job)
    if job.random.random() < 0.15:
        _restart(job)
    job.finish(steps)
    job.run([_step(rank, "process", "stop_resets") for rank in ranks])
    job.wait_until_restored()


def _new_subgroup(job):
    ranks = job.random.sample(job.model.live, job.random.randint(2, len(job.model.live)))
    name, steps = job.model.subgroup(ranks)
    job.run(steps)
    return name, ranks


def subgroup_closed_early(job):
    """Unreceived messages fill the window, and a peer still waits for one."""
    model = job.model
    name, (closer, peer, *_) = _new_subgroup(job)
    sizes = [64 << 10] * job.random.choice([1, 31]) + [1 << 10] * 32
    sends = [_step(peer, name, "isend", (model.data(n), 0, 1), keep="unread") for n in sizes]
    job.run(sends)
    waiting = job.start([_recv(peer, 0, name)])
    job.run([_step(closer, name, "close")])
    assert job.failures(waiting) == [Failure("PeerLost", "left", (closer,))]
    job.run(model.close(name))
    # With no credit, this send would wait for a receive that comes only afterwards.
    job.run(model.message("job", closer, peer, 8))
    for step in _plain(model.message("job", peer, closer, 1 << 10)):
        job.run([step])


def subgroup_mismatch(job):
    model = job.model
    name, ranks = _new_subgroup(job)
    operation = job.random.choice(["all_reduce", "all_gather", "all_to_all", "message"])
    nbytes = model.size() + 4 * len(ranks)
    if operation == "message":
        ours, theirs = (model.message(name, *ranks[:2], n) for n in (nbytes, nbytes + 1))
        send, recv = _plain([ours[0], theirs[1]])
        failures = job.failures(job.start([recv, send]))[:1]
    else:
        ours, theirs = (model.collective(name, operation, n) for n in (nbytes, 2 * nbytes + 64))
        failures = job.failures(job.start(_plain(ours[:1] + theirs[1:])))
    assert all(f and f.kind == "Mismatch" and {*f.ranks} <= {*ranks} for f in failures), failures
    job.run(model.close(name))


def subgroup_time_out(job):
    name, ranks = _new_subgroup(job)
    impatient, *patient, _ = _plain(job.model.collective(name, "all_reduce", job.model.size()))
    job.start(patient)
    job.wait_until_waiting(ranks[1:-1])
    impatient.call.options = _EXPLAINED
    _expect(job, [impatient], "Timeout", "not_calling", ranks[-1:])
    job.run([_step(ranks[0], name, "close")])
    assert job.failures(patient) == [Failure("Timeout", "not_calling", (ranks[-1],))] * len(patient)
    job.run(job.model.close(name))


def subgroup_send_given_up(job):
    """It times out while it waits for its receive, beside other groups' traffic."""
    name, (src, dst, *_) = _new_subgroup(job)
    ranks = job.model.groups.pop(name)
    send = _step(src, name, "send", (job.model.data(1 << 20), 1), {"timeout": 0.002})
    traffic = job.model.traffic()
    job.start([send])
    job.start(traffic)
    assert job.failures([send]) == [Failure("Timeout", "not_calling", (dst,))]
    job.finish(traffic)
    job.run([_step(rank, name, "close") for rank in ranks])


def killed_rank(job):
    # A receive from any source would fail, and leave its sender waiting.
    steps, victim = _strike(job, any_source=False), job.random.choice(job.model.live)
    kill = partial(job.kill, victim)
    _restart(job, kill) if job.random.random() < 0.15 else kill()
    job.finish(steps)
    job.wait_until_restored()
    failures = job.failures(job.start([_recv(rank, victim) for rank in job.model.live]))
    assert all(f and job.is_death(f) and victim in f.ranks for f in failures), failures
    eventually(lambda: job.diagnose().ranks[victim].state == "died")


def _vote(job, steps):
    """One more rank may die, or a daemon restart, before the last survivor has voted."""
    *early, last = job.random.sample(steps, len(steps))
    job.start(early)
    time.sleep(0.005 * job.random.random())
    if early and job.random.random() < 0.3:
        job.kill(job.random.choice(early).call.rank)
    job.start([last])
    if job.random.random() < 0.15:
        _restart(job)
    return [step for step in steps if step.call.rank in job.model.live]


def replaced_rank(job):
    """The survivors may first agree, and go on without it for a while."""
    model = job.model
    if len(model.live) + len(job.dead) < len(job.ranks):
        return False  # The process of a rank that has left is still there.
    killed_rank(job)
    if job.random.random() < 0.5:
        flags = {rank: job.random.random() < 0.8 for rank in model.live}
        votes = [_step(rank, "job", "agree", (flag,)) for rank, flag in flags.items()]
        job.run([replace(step, returns=all(flags.values())) for step in votes])
    if job.random.random() < 0.6:
        survivors = [*model.live]
        job.finish(_vote(job, [_step(rank, "job", "shrink", keep="job") for rank in survivors]))
        # The daemons may have decided before they saw the last death.
        if model.live != survivors:
            job.run([_step(rank, "job", "shrink", keep="job") for rank in model.live])
        model.regroup(model.live)
        if len(model.live) > 1:
            assert not any(job.failures(job.start(model.collective("job", "barrier", 0))))
            job.run(model.traffic())
    steps = _vote(job, [_step(rank, "first", "recover", keep="job") for rank in model.live])
    job.replace_the_dead()
    job.finish(steps)
    job.wait_until_restored()
    none(job)
    return True


def leaving_rank(job):
    rank = job.random.choice(job.model.live)
    if job.dead:
        return False  # It would pass the death on, and not just leave.
    job.model.forget(rank)
    waiting = job.start([_recv(other, rank) for other in job.model.live])
    job.run([_step(rank, "job", "close")])
    assert job.failures(waiting) == [Failure("PeerLost", "left", (rank,))] * len(waiting)
    return True


WEIGHTS = {
    cancellations: 20,
    late_rank: 5,
    deadlock: 2,
    frozen_while_idle: 3,
    frozen_in_traffic: 12,
    stopped_daemon: 12,
    restarted_daemon: 6,
    reset_connections: 10,
    subgroup_closed_early: 10,
    subgroup_mismatch: 6,
    subgroup_time_out: 4,
    subgroup_send_given_up: 6,
    killed_rank: 10,
    replaced_rank: 8,
    leaving_rank: 3,
}
