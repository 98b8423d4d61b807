import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.tools.daemons import PATIENCE, cli


@contextmanager
def watching(daemon, *arguments, stdout=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "ranklink", *arguments, "--run-dir", daemon.run_dir]
    with subprocess.Popen(
        command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_json_lines_carry_on_across_a_restart(make_daemon):
    daemon = make_daemon().start()
    with watching(daemon, "status", "--json", "--watch", "0.1") as watch:
        assert json.loads(watch.stdout.readline())["pid"] == daemon.process.pid
        daemon.stop()
        assert watch.stderr.readline().startswith("ranklink: ")
        daemon.start()
        while json.loads(watch.stdout.readline())["pid"] != daemon.process.pid:
            pass
        watch.send_signal(signal.SIGINT)
        assert "Traceback" not in watch.communicate(timeout=PATIENCE)[1]
        assert watch.returncode == 130


def test_a_pipe_gets_plain_text_and_its_end_is_noticed_at_once(daemon):
    with watching(daemon, "channels", "--job", "none", "--watch", "3600") as watch:
        when, report = watch.stdout.readline(), watch.stdout.readline()
        assert (when[:4].isdigit(), report) == (True, "no channels\n")
        watch.stdout.close()
        assert (watch.wait(PATIENCE), watch.stderr.read()) == (141, "")


def test_a_terminal_is_redrawn_within_its_height(daemon):
    screen, terminal = pty.openpty()
    try:
        with watching(daemon, "status", "--watch", "0.05", stdout=terminal, LINES="5"):
            shown = b""
            while shown.count(b"\x1b[H") < 3:
                shown += os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    frame = shown.decode().split("\x1b[H")[2]
    assert frame.count("\n") == 4
    assert f"pid {daemon.process.pid}" in frame
    assert "more lines" in frame


def test_a_watch_needs_a_daemon_to_begin_with(scratch):
    done = cli("status", "--watch", "--run-dir", scratch)
    assert (done.returncode, "no daemon is running" in done.stderr) == (1, True)
