"""Whether one rank may read another's memory, which halves the copies of a large transfer."""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from ranklink.cli.doctor import sibling
from ranklink.cli.doctor.finding import Finding, fault, ok, warning

_TIMEOUT = 10.0
_SIBLING = (sys.executable, "-I", "-S", sibling.__file__)
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
_COST = "large transfers within this node take two copies"
_OR_ALLOCATE = "or use group.allocate(), whose memory needs no such call"
_ALLOW = "allow process_vm_readv and process_vm_writev in the container's or the unit's profile"


def check() -> Finding:
    try:
        own, other = _try_between_siblings()
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        if isinstance(error, subprocess.CalledProcessError) and error.returncode == -signal.SIGSYS:
            text = "a seccomp filter kills a rank that calls process_vm_readv"
            return fault("single_copy.seccomp", text, _ALLOW)
        fix = "check this user's limits on processes and descriptors"
        return warning("single_copy.untested", f"cannot run two test processes: {error}", fix)
    scope = int(_YAMA.read_text()) if _YAMA.exists() else 0
    is_filtered = "\nSeccomp:\t2" in Path("/proc/self/status").read_text()
    return explain(own, other, scope, is_filtered)


def _try_between_siblings() -> tuple[int, int]:
    """Siblings, as ranks are: Yama lets a parent do what it forbids them."""
    with subprocess.Popen(_SIBLING, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        try:
            assert target.stdout is not None
            if not select.select([target.stdout], [], [], _TIMEOUT)[0]:
                raise TimeoutError("one did not start")
            reader = [*_SIBLING, str(target.pid), str(int(target.stdout.readline()))]
            done = subprocess.run(reader, capture_output=True, timeout=_TIMEOUT, check=True)
        finally:
            target.kill()
    own, other = map(int, done.stdout.split())
    return own, other


def explain(own: int, other: int, yama_scope: int, is_filtered: bool) -> Finding:
    """`own` and `other` are errnos. No security module keeps a process from its own memory."""
    failure = f"process_vm_readv fails ({os.strerror(other)}), so {_COST}"
    if own and is_filtered:
        text = f"under a seccomp filter, {failure}"
        return warning("single_copy.seccomp", text, f"{_ALLOW}, {_OR_ALLOCATE}")
    if own:
        fix = f"run a kernel with CONFIG_CROSS_MEMORY_ATTACH, {_OR_ALLOCATE}"
        return warning("single_copy.unsupported", failure, fix)
    if yama_scope:
        effect = failure if other else f"for users without CAP_SYS_PTRACE, {_COST}"
        fix = "set kernel.yama.ptrace_scope=0 with sysctl"
        if yama_scope == 3:
            fix = "set kernel.yama.ptrace_scope=0 in /etc/sysctl.d and reboot"
        text = f"Yama's ptrace_scope is {yama_scope}: {effect}"
        return warning("single_copy.yama", text, f"{fix}, {_OR_ALLOCATE}")
    if other:
        fix = f"let ranks ptrace each other in the AppArmor or SELinux policy, {_OR_ALLOCATE}"
        return warning("single_copy.denied", failure, fix)
    return ok("single_copy.ok", "process_vm_readv works between sibling processes")
