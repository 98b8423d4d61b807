"""Resource limits: the daemon's, and those that ranks would inherit from this shell."""

import resource

from ranklink.cli.doctor.finding import Finding, fault, ok, warning

# A rank holds a descriptor or two for each channel, and the daemon a few for each rank.
_MIN_RANK_DESCRIPTORS = 256
_ENOUGH_FOR_A_RANK = 4096
_MIN_DAEMON_DESCRIPTORS = 1024
_ENOUGH_FOR_A_DAEMON = 16384
_NEARLY_ALL = 0.9
_MIN_LOCKED_BYTES = 1 << 30


def daemon_descriptors(used: int, limit: int) -> Finding:
    text = f"the daemon has {used} of {limit} descriptors open"
    fix = "raise LimitNOFILE in its unit, or `ulimit -Hn` where it starts, and restart it"
    if used >= _NEARLY_ALL * limit:
        return fault("daemon_files.exhausted", text, fix)
    if limit < _ENOUGH_FOR_A_DAEMON:
        kind = fault if limit < _MIN_DAEMON_DESCRIPTORS else warning
        return kind("daemon_files.low", f"{text}; a busy node needs {_ENOUGH_FOR_A_DAEMON}", fix)
    return ok("daemon_files.ok", text)


def own_descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"this user's ranks may each open {soft} descriptors"
    if soft >= _ENOUGH_FOR_A_RANK:
        return ok("files.ok", text)
    fix = (
        f"run `ulimit -n {hard}` before the job"
        if hard >= _ENOUGH_FOR_A_RANK
        else f"raise nofile to {_ENOUGH_FOR_A_RANK} or more in /etc/security/limits.conf, or in "
        "the scheduler's or the container's settings"
    )
    kind = fault if soft < _MIN_RANK_DESCRIPTORS else warning
    return kind("files.low", f"{text}, and every channel takes some", fix)


def memlock(*, has_rdma: bool) -> Finding:
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft == resource.RLIM_INFINITY:
        return ok("memlock.ok", "this user's ranks may lock any amount of memory")
    text = f"this user's ranks may each lock {soft >> 10} KiB of memory"
    if not has_rdma:
        return ok("memlock.ok", f"{text}, which matters only with RDMA")
    fix = (
        "set memlock to unlimited for the ranks: in /etc/security/limits.conf, with "
        "LimitMEMLOCK=infinity in the unit that starts them, or with docker's --ulimit memlock=-1"
    )
    kind = fault if soft < _MIN_LOCKED_BYTES else warning
    return kind("memlock.low", f"{text}, and RDMA locks all that it registers", fix)
