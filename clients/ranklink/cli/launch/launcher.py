"""Starts a job's ranks on this node, labels their output and waits for them to end.

Each rank leads a session of its own. A terminal's signals therefore reach only the launcher, which
passes them on once, and a rank's process group stands for the rank with its children. A child that
starts its own session, as the private daemon does, is not part of the job.
"""

import contextlib
import errno
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

import psutil

from ranklink._linux import pidfd_open
from ranklink.cli.launch.relay import Relay
from ranklink.errors import InvalidArgument, Unavailable

# After a failure, the other ranks have this long to notice it and print their own errors.
_REPORT_SECONDS = 1.0
# From SIGTERM to SIGKILL, and from SIGKILL to giving up on a process stuck in the kernel.
_STOP_SECONDS = 5.0
# Nothing announces that a process group has emptied, so we look this often.
_TICK_SECONDS = 0.05

# Sent to a rank's whole group, as a terminal does.
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Sent to the rank alone: they would kill helpers, such as data loaders, that do not expect them.
_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_COMMAND_FAULTS = {
    errno.ENOENT: "a program on PATH, or the path of a file that exists (as must its #! program)",
    errno.ENOTDIR: "the path of a file that exists",
    errno.EACCES: "an executable file; run `chmod +x` on it, or put its interpreter first",
    errno.ENOEXEC: "an executable file; give it a #! line, or put its interpreter first",
}

# Reads process group ids until the launcher's death closes the pipe, then kills those groups.
# PR_SET_PDEATHSIG would reach only the first process of a rank, which is often a shell.
_GUARD = """
import os, sys
for group in sys.stdin.read().split():
    try: os.killpg(int(group), 9)
    except OSError: pass
"""


def launch(
    command: Sequence[str], environments: Sequence[Mapping[str, str]], restarts: int = 0
) -> int:
    """Runs `command` once per entry, with that entry's variables, until every rank has ended.

    The first `restarts` ranks that fail are replaced, while others run and none has finished.

    Returns 0, or the status of the first rank to fail for good (128 + the signal, if one killed
    it), or 128 + SIGPIPE if the job was stopped because its output's reader left. Nothing in the
    ranks' process groups outlives the call. Call it on the main thread: it handles signals.

    Raises InvalidArgument if the command cannot be run, and Unavailable if the host is out of
    processes or descriptors.
    """
    if not command or not command[0]:
        raise InvalidArgument.of("run", "the command", list(command), "a program to run")
    if not environments:
        raise InvalidArgument.of("run", "the number of ranks", 0, "at least 1")

    with contextlib.ExitStack() as stack:
        try:
            signals = stack.enter_context(_caught_signals())
            relay = stack.enter_context(contextlib.closing(Relay()))
            processes = _Processes(command, environments, restarts, relay, signals)
            stack.callback(processes.close)
            for rank in range(len(environments)):
                processes.start_rank(rank)
        except OSError as error:
            if error.errno in _COMMAND_FAULTS and error.filename == command[0]:
                expected = _COMMAND_FAULTS[error.errno]
                raise InvalidArgument.of("run", "the command", command[0], expected) from None
            raise Unavailable(
                f"run: cannot start {len(environments)} ranks of {command[0]!r}: {error.strerror}; "
                "check `ulimit -n` and `ulimit -u`, or start fewer"
            ) from None
        return processes.supervise()


@contextlib.contextmanager
def _caught_signals() -> Iterator[int]:
    """Yields a descriptor from which each signal that arrives can be read, as one byte."""
    numbers = {*_ENDING_SIGNALS, *_USER_SIGNALS, signal.SIGTSTP}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        numbers.remove(signal.SIGHUP)  # Under nohup, the ranks should ignore it too.
    # An inherited SIG_IGN for SIGCHLD would discard the ranks' statuses.
    handlers = {signal.SIGCHLD: signal.SIG_DFL} | dict.fromkeys(numbers, lambda *_: None)

    with contextlib.ExitStack() as stack:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield reader


class _Processes:
    """The ranks' processes. None is reaped before `close`, so their ids cannot be reused."""

    def __init__(
        self,
        command: Sequence[str],
        environments: Sequence[Mapping[str, str]],
        restarts: int,
        relay: Relay,
        signals: int,
    ) -> None:
        self._command = command
        self._environments = environments
        self._restarts_left = restarts
        self._relay = relay
        self._signals = signals
        self._started: list[subprocess.Popen[bytes]] = []
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}  # The latest process of each.
        self._running: dict[int, int] = {}  # By pidfd.
        self._sent: set[int] = set()
        self._interrupted = False
        self._status = 0
        # epoll lists descriptors in the order that they became ready, which tells who failed first.
        self._events = selectors.EpollSelector()
        self._events.register(signals, selectors.EVENT_READ)
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def start_rank(self, rank: int, **variables: str) -> None:
        assert self._guard.stdin
        guard = self._guard.stdin.fileno()
        process = subprocess.Popen(
            self._command,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **self._environments[rank], **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            # The child itself gives its id to the guard, so that it never runs unguarded.
            preexec_fn=lambda: os.write(guard, b"%d\n" % os.getpid()),
        )
        assert process.stdout
        assert process.stderr
        self._started.append(process)
        self._ranks[rank] = process
        self._relay.add(f"[{rank}] ", process.stdout, process.stderr)
        pidfd = pidfd_open(process.pid)
        self._running[pidfd] = rank
        self._events.register(pidfd, selectors.EVENT_READ)

    def supervise(self) -> int:
        self._relay.start()
        while self._running and not self._status and not self._relay.reader_left:
            self._poll()
        if not self._ends_within(_REPORT_SECONDS):
            self._stop()
        self._await_output()
        return self._status

    def close(self) -> None:
        self._signal_groups(signal.SIGKILL)
        with self._guard:
            self._guard.kill()
        deadline = time.monotonic() + _REPORT_SECONDS
        for process in self._started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())
        for pidfd in self._running:
            os.close(pidfd)
        self._events.close()

    def _stop(self) -> None:
        self._restarts_left = 0
        if self._running and not self._status:
            self._status = 128 + signal.SIGPIPE
        # A second SIGTERM may make a rank that is already shutting down skip its clean-up.
        if signal.SIGTERM not in self._sent:
            self._relay.say(f"stopping {self._survivors()} with SIGTERM")
            self._signal_groups(signal.SIGTERM)
        if self._ends_within(_STOP_SECONDS):
            return
        self._relay.say(f"killing {self._survivors()}: SIGTERM had no effect")
        self._signal_groups(signal.SIGKILL)
        if not self._ends_within(_STOP_SECONDS):
            self._relay.say(f"giving up on {self._survivors()}: SIGKILL had no effect")

    def _await_output(self) -> None:
        """Waits for a slow reader, such as a pager, unless a signal has asked us to end."""
        self._relay.finish()
        deadline = math.inf
        while not self._relay.ends_within(_TICK_SECONDS) and time.monotonic() < deadline:
            self._poll(0)
            if self._interrupted:
                deadline = min(deadline, time.monotonic() + _REPORT_SECONDS)

    def _ends_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._running or self._has_children_left():
            if time.monotonic() >= deadline:
                return False
            self._poll()
        return True

    def _poll(self, seconds: float = _TICK_SECONDS) -> None:
        for key, _ in self._events.select(seconds):
            if key.fd == self._signals:
                for number in os.read(self._signals, 256):
                    self._forward(number)
            else:
                self._note_exit(key.fd)

    def _forward(self, number: int) -> None:
        if number in _ENDING_SIGNALS:
            self._interrupted = True
            self._signal_groups(number)
        elif number in _USER_SIGNALS:
            for rank in self._running.values():
                with contextlib.suppress(PermissionError):
                    os.kill(self._ranks[rank].pid, number)
        elif number == signal.SIGTSTP:
            # The kernel discards SIGTSTP in a session that has no shell to resume it.
            self._signal_groups(signal.SIGSTOP)
            signal.raise_signal(signal.SIGSTOP)
            self._signal_groups(signal.SIGCONT)

    def _note_exit(self, pidfd: int) -> None:
        self._events.unregister(pidfd)
        os.close(pidfd)
        rank = self._running.pop(pidfd)
        result = os.waitid(os.P_PID, self._ranks[rank].pid, os.WEXITED | os.WNOWAIT)
        assert result
        if result.si_code == os.CLD_EXITED:
            status, how = result.si_status, f"exited with status {result.si_status}"
        else:
            status, how = 128 + result.si_status, f"was killed by {_name(result.si_status)}"
        is_our_doing = self._status and not self._sent.isdisjoint(_ENDING_SIGNALS)
        if status and not is_our_doing:
            self._relay.say(f"rank {rank} (pid {result.si_pid}) {how}")
        if not (status and self._replace(rank)):
            self._status, self._restarts_left = self._status or status, 0

    def _replace(self, rank: int) -> bool:
        if not self._restarts_left or not self._running or self._interrupted:
            return False
        self._restarts_left -= 1
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._ranks[rank].pid, signal.SIGKILL)
        try:
            self.start_rank(rank, RANKLINK_REPLACE="1")
        except OSError as error:
            self._relay.say(f"cannot start a replacement for rank {rank}: {error.strerror}")
            return False
        pid, left = self._ranks[rank].pid, self._restarts_left
        self._relay.say(f"pid {pid} replaces rank {rank}; restarts left: {left}")
        return True

    def _signal_groups(self, number: int) -> None:
        self._sent.add(number)
        for process in self._started:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _has_children_left(self) -> bool:
        groups = {process.pid for process in self._started}
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) in groups and psutil.Process(pid).status() != "zombie":
                    return True
        return False

    def _survivors(self) -> str:
        ranks = sorted(self._running.values())
        if not ranks:
            return "processes that the ranks left behind"
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
