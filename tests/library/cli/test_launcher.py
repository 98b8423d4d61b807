"""The launcher, run as a process of its own over real ranks."""

import contextlib
import fcntl
import itertools
import os
import pty
import signal
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from ranklink.cli.launch.launcher import launch
from ranklink.errors import InvalidArgument

DEADLINE = 60

DRIVER = """
import sys
from ranklink.cli.launch import launcher
size, launcher._STOP_SECONDS = int(sys.argv[1]), float(sys.argv[2])
sys.exit(launcher.launch(sys.argv[3:], [{"RANK": str(rank)} for rank in range(size)]))
"""

# Ranks and tests keep in step through files in their working directory.
PRELUDE = f"""
import os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])

def mark(name, pid=None):
    with open(name + ".new", "w") as file:
        file.write(str(pid or os.getpid()))
    os.rename(name + ".new", name)

def await_mark(name):
    deadline = time.monotonic() + {DEADLINE}
    while not os.path.exists(name):
        assert time.monotonic() < deadline, name
        time.sleep(0.005)

def start_child(**options):
    mark(f"child{{rank}}", subprocess.Popen(["sleep", "{10 * DEADLINE}"], **options).pid)

def idle():
    mark(f"ready{{rank}}")
    await_mark("go")
"""


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def finish(process):
    out, err = process.communicate(timeout=DEADLINE)
    return process.returncode, out, err


@pytest.fixture
def start(tmp_path):
    """Starts a launcher whose ranks run a script. Killing it at the end takes the ranks too."""
    with contextlib.ExitStack() as stack:

        def start(size, script, *, stop_seconds=DEADLINE, **options):
            command = [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script)]
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-W",
                    "error",
                    "-c",
                    DRIVER,
                    str(size),
                    str(stop_seconds),
                    *command,
                ],
                cwd=tmp_path,
                start_new_session=True,
                **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def marked(tmp_path):
    """Waits for the ranks to leave these marks, and returns the pids in them."""

    def marked(*names):
        assert eventually(lambda: all((tmp_path / name).exists() for name in names))
        return [int((tmp_path / name).read_text()) for name in names]

    return marked


def test_lines_are_labelled_on_their_own_stream(start):
    script = r"""
        os.write(1, b"one\n\n\xff\x00\r\nno newline")
        os.write(2, b"oops\n")
    """
    status, out, err = finish(start(1, script))
    assert (status, err) == (0, b"[0] oops\n")
    assert out == b"[0] one\n[0] \n[0] \xff\x00\r\n[0] no newline\n"


def test_each_rank_gets_its_environment_and_no_input(start):
    environment = os.environ | {"RANK": "9", "KEPT": "kept"}
    environment.pop("PYTHONUNBUFFERED", None)
    script = 'print(rank, os.getenv("KEPT"), os.getenv("PYTHONUNBUFFERED"), len(sys.stdin.read()))'
    process = start(2, script, env=environment, stdin=subprocess.PIPE)
    out, _ = process.communicate(b"for nobody", timeout=DEADLINE)
    assert sorted(out.splitlines()) == [b"[0] 0 kept 1 0", b"[1] 1 kept 1 0"]


def test_lines_written_in_pieces_never_interleave(start):
    script = r"""
        for line in range(100):
            for piece in range(4):
                os.write(1 + line % 2, b"%d" % rank * 2500)
            os.write(1 + line % 2, b"\n")
    """
    status, out, _ = finish(start(4, script, stderr=subprocess.STDOUT))
    assert status == 0
    assert sorted(out.splitlines()) == [
        b"[%d] " % rank + b"%d" % rank * 10_000 for rank in range(4) for _ in range(100)
    ]


def test_a_huge_line_shows_before_its_end_and_arrives_whole(start, tmp_path):
    log = tmp_path / "log"
    with log.open("wb") as file:
        process = start(1, 'sys.stdout.write("x" * (8 << 20)); idle(); print("!")', stdout=file)
    assert eventually(lambda: log.stat().st_size > 8 << 20)
    (tmp_path / "go").touch()
    assert finish(process)[0] == 0
    assert log.read_bytes() == b"[0] " + b"x" * (8 << 20) + b"!\n"


def test_a_progress_bar_shows_at_once_and_gives_way_to_other_ranks(start, tmp_path):
    script = r"""
        steps = {0: [(0, b"1%\r2%"), (1, b"\r"), (2, b"3%"), (4, b"\ndone\n")], 1: [(3, b"hi\n")]}
        for step, text in steps[rank]:
            await_mark(f"step{step}")
            os.write(1, text)
    """
    log = tmp_path / "log"
    with log.open("wb") as file:
        process = start(2, script, stdout=file)
    pieces = [b"[0] 1%\r[0] 2%", b"\r", b"[0] 3%", b"\n[1] hi\n", b"[0] done\n"]
    for step, expected in enumerate(itertools.accumulate(pieces)):
        (tmp_path / f"step{step}").touch()
        assert eventually(lambda expected=expected: log.stat().st_size >= len(expected))
        assert log.read_bytes() == expected
    assert finish(process)[0] == 0


def test_a_reader_that_leaves_ends_the_job_quietly(start):
    process = start(2, 'while True: print("again"); time.sleep(0.001)')
    assert process.stdout.readline().endswith(b"] again\n")
    process.stdout.close()
    assert process.wait(DEADLINE) == 128 + signal.SIGPIPE
    assert process.stderr.read() == b"ranklink run: stopping ranks 0, 1 with SIGTERM\n"


def test_a_reader_that_stalls_does_not_hold_up_a_signal(start, marked):
    process = start(1, 'print("x" * 100_000); idle()')
    (pid,) = marked("ready0")
    process.terminate()
    assert process.wait(DEADLINE) == 128 + signal.SIGTERM
    assert is_gone(pid)


def test_a_slow_reader_loses_nothing(start, marked):
    process = start(1, 'print("x" * 100_000); mark("done")')
    (pid,) = marked("done")
    assert eventually(lambda: is_gone(pid))
    assert finish(process) == (0, b"[0] " + b"x" * 100_000 + b"\n", b"")


def test_output_that_cannot_be_written_is_reported(start):
    with Path("/dev/full").open("wb") as full:
        _, _, err = finish(start(1, "print(1)", stdout=full))
    assert err == b"ranklink run: some output was lost: No space left on device\n"


@pytest.mark.parametrize(
    ("ending", "status", "how"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_a_failure_stops_the_rest_and_their_children(start, marked, ending, status, how):
    script = f"""
        start_child()
        if rank == 0:
            idle()
        await_mark("ready0")
        mark("ready1")
        print("last words", file=sys.stderr)
        {ending}
    """
    returncode, _, err = finish(start(2, script))
    pids = marked("ready1", "ready0", "child0", "child1")
    assert returncode == status
    assert err.decode().splitlines() == [
        "[1] last words",
        f"ranklink run: rank 1 (pid {pids[0]}) {how}",
        "ranklink run: stopping rank 0 with SIGTERM",
    ]
    assert all(map(is_gone, pids))


def test_the_first_failure_decides_even_when_both_are_seen_at_once(start, marked, tmp_path):
    script = 'print(); mark(f"ready{rank}"); await_mark(f"go{rank}"); sys.exit(10 + rank)'
    process = start(2, script)
    pids = marked("ready0", "ready1")
    # Output shows that the launcher has started watching every rank.
    assert process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    for rank in (1, 0):
        (tmp_path / f"go{rank}").touch()
        assert eventually(lambda rank=rank: is_gone(pids[rank]))
    process.send_signal(signal.SIGCONT)
    status, _, err = finish(process)
    assert status == 11
    assert err.decode().splitlines() == [
        f"ranklink run: rank {rank} (pid {pids[rank]}) exited with status {10 + rank}"
        for rank in (1, 0)
    ]


def test_what_ignores_sigterm_is_killed(start, marked):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        start_child()
        if rank == 0:
            idle()
        await_mark("ready0")
        sys.exit(3)
    """
    status, _, err = finish(start(2, script, stop_seconds=0.2))
    assert status == 3
    assert b"killing rank 0" in err
    assert all(eventually(lambda pid=pid: is_gone(pid)) for pid in marked("child0", "child1"))


def test_a_rank_that_succeeds_early_stops_nobody(start, marked, tmp_path):
    process = start(2, 'mark("done") if rank else (idle(), print("still here"))')
    (pid,) = marked("done")
    assert eventually(lambda: is_gone(pid))
    (tmp_path / "go").touch()
    assert finish(process) == (0, b"[0] still here\n", b"")


def test_a_child_left_behind_is_stopped(start, marked):
    status, _, err = finish(start(1, "start_child()"))
    assert status == 0
    assert b"left behind" in err
    assert is_gone(*marked("child0"))


def test_a_daemon_that_holds_the_pipes_is_neither_awaited_nor_killed(start, marked):
    process = start(1, 'start_child(start_new_session=True); print("bye", end="")')
    daemon = psutil.Process(*marked("child0"))
    try:
        assert finish(process) == (0, b"[0] bye\n", b"")
        assert not is_gone(daemon.pid)
    finally:
        daemon.kill()


def test_nothing_outlives_a_killed_launcher(start, marked):
    process = start(2, f'start_child(); mark(f"ready{{rank}}"); time.sleep({10 * DEADLINE})')
    marked("ready0", "ready1")
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert {child.pid for child in descendants} > set(marked("ready0", "child0", "child1"))
    os.killpg(process.pid, signal.SIGKILL)
    assert eventually(lambda: all(is_gone(child.pid) for child in descendants))


# The wake-up descriptor gets a byte per delivery, where a Python handler would merge two.
COUNT_SIGNALS = """
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(writer)
    for name in "INT", "TERM", "HUP", "QUIT", "USR1", "USR2":
        signal.signal(getattr(signal, "SIG" + name), lambda number, _: mark(f"got{rank}-{number}"))
    idle()
    print(*os.read(reader, 99))
"""


def test_each_signal_reaches_each_rank_once(start, marked, tmp_path):
    numbers = [
        getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")
    ]
    process = start(
        2, COUNT_SIGNALS, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    marked("ready0", "ready1")
    for number in numbers:
        process.send_signal(number)
        marked(f"got0-{number}", f"got1-{number}")
    (tmp_path / "go").touch()
    status, out, _ = finish(process)
    assert status == 0
    assert sorted(out.decode().splitlines()) == [
        f"[{rank}] {' '.join(map(str, numbers))}" for rank in (0, 1)
    ]


def test_ctrl_c_on_a_terminal_reaches_each_rank_once(start, marked, tmp_path):
    keyboard, terminal = pty.openpty()
    try:
        process = start(
            2,
            COUNT_SIGNALS,
            stdin=terminal,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        marked("ready0", "ready1")
        os.write(keyboard, b"\x03")
        marked("got0-2", "got1-2")
        # Signals are forwarded in order, so a second SIGINT would come before this one.
        process.send_signal(signal.SIGUSR1)
        marked(f"got0-{signal.SIGUSR1}", f"got1-{signal.SIGUSR1}")
        (tmp_path / "go").touch()
        _, out, _ = finish(process)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert sorted(out.decode().splitlines()) == [f"[{rank}] 2 {signal.SIGUSR1}" for rank in (0, 1)]


def test_a_user_signal_spares_the_children_of_a_rank(start, marked):
    process = start(1, "    start_child()" + COUNT_SIGNALS)
    child, _ = marked("child0", "ready0")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        process.send_signal(number)
        marked(f"got0-{number}")
    assert not is_gone(child)


def test_under_nohup_the_ranks_ignore_a_hangup(start):
    script = "print(signal.getsignal(signal.SIGHUP).name)"
    process = start(1, script, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert finish(process) == (0, b"[0] SIG_IGN\n", b"")


def test_suspending_the_launcher_suspends_the_ranks(start, marked, tmp_path):
    process = start(2, "idle()")
    pids = [process.pid, *marked("ready0", "ready1")]
    process.send_signal(signal.SIGTSTP)
    assert eventually(lambda: all(map(is_stopped, pids)))
    process.send_signal(signal.SIGCONT)
    (tmp_path / "go").touch()
    assert finish(process) == (0, b"", b"")


@pytest.fixture
def _leaves_no_trace():
    def state():
        me = psutil.Process()
        return me.num_fds(), me.children(), signal.getsignal(signal.SIGINT)

    before = state()
    yield
    assert state() == before


@pytest.mark.usefixtures("_leaves_no_trace")
def test_a_call_cleans_up_after_itself(capfd):
    assert launch(["sh", "-c", "echo $WORD"], [{"WORD": "hello"}]) == 0
    assert capfd.readouterr() == ("[0] hello\n", "")


@pytest.mark.usefixtures("_leaves_no_trace")
@pytest.mark.parametrize(("mode", "fix"), [(None, "exists"), (0o644, "chmod"), (0o755, "#! line")])
def test_a_command_that_cannot_run_is_invalid(tmp_path, mode, fix):
    path = tmp_path / "train.py"
    if mode:
        path.write_text("print()\n")
        path.chmod(mode)
    with pytest.raises(InvalidArgument, match=f"the command is '{path}'; expected .*{fix}"):
        launch([str(path)], [{}, {}])


@pytest.mark.usefixtures("_leaves_no_trace")
def test_a_failed_start_ends_the_ranks_before_it(tmp_path):
    with pytest.raises(InvalidArgument, match="on PATH"):
        launch(["sleep", str(DEADLINE)], [{}, {"PATH": str(tmp_path)}])


@pytest.mark.parametrize(("command", "environments"), [([], [{}]), ([""], [{}]), (["true"], [])])
def test_nothing_to_run_is_invalid(command, environments):
    with pytest.raises(InvalidArgument, match="run: the"):
        launch(command, environments)
