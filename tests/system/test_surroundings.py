"""All that start-up takes from its surroundings, missing, read-only and another user's.

Each case has a machine of its own, made of namespaces. Its ranks have no capabilities, so that
modes and owners hold for them.
"""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.tools.paths import ROOT
from tests.tools.patience import JOB_PATIENCE, PATIENCE

_NAMESPACES = ["--mount", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_MACHINE = f"""
set -e
ip link set lo up
for each in /tmp /var/tmp /dev/shm /run; do mount -t tmpfs none $each; done
# The checkout may be in one of those.
mkdir -p {shlex.quote(str(ROOT))}
mount --no-canonicalize --rbind . {shlex.quote(str(ROOT))}
cd /
freeze() {{ for each; do mount -o remount,ro,bind $each; done; }}
hide() {{ for each; do mount -t tmpfs -o ro none $each; done; }}
own() {{ mkdir -p -m 700 "$@"; }}
foreign() {{ own "$@"; chown 54321 "$@"; }}
frozen() {{ own $1; mount --bind $1 $1; freeze $1; }}
"""
_POWERLESS = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
TMP, SHM = "/tmp/ranklink-0", "/dev/shm/ranklink-0"


def run(shell="", python="", *, then="", interpreter=sys.executable):
    """`shell` prepares the machine, and `python` each rank. Also gives what `then` prints."""
    program = ROOT / "tests/tools/surrounded.py"
    ranks = shlex.join(map(str, [*_POWERLESS, interpreter, "-P", program, python, PATIENCE]))
    done = subprocess.run(
        ["unshare", *_NAMESPACES, "bash", "-c", f"{_MACHINE}\n{shell}\n{ranks}\n{then}"],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=JOB_PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes, _, afterwards = done.stdout.partition("\n")
    return json.loads(outcomes), afterwards


def started(*arguments, **options):
    """The directory, the transport and the job's name, which both ranks must agree on."""
    (one, other), _ = run(*arguments, **options)
    assert one == other
    assert isinstance(one, list), one
    return one


def refused(*arguments):
    (one, other), _ = run(*arguments)
    assert isinstance(one, str)
    assert isinstance(other, str)
    return one


_FILL_TMP = "mount -o remount,size=4k /tmp; seq 1000 >/tmp/filler"
DIRECTORIES = {
    "runtime directory missing": ("export XDG_RUNTIME_DIR=/run/user/0", TMP),
    "runtime directory read-only": ("frozen /run/0; export XDG_RUNTIME_DIR=/run/0", TMP),
    "runtime directory foreign": (
        "foreign /run/1; chmod 777 /run/1; export XDG_RUNTIME_DIR=/run/1",
        TMP,
    ),
    "runtime directory too long": (
        f"export XDG_RUNTIME_DIR=/run/{'x' * 90}; own $XDG_RUNTIME_DIR",
        TMP,
    ),
    "/tmp read-only": ("freeze /tmp", SHM),
    "/tmp read-only since an earlier job": (f"own {TMP}; freeze /tmp", SHM),
    "/tmp full": (_FILL_TMP, SHM),
    "/tmp full since an earlier job": (f"own {TMP}; {_FILL_TMP}", TMP),
    "names taken": (f"foreign {TMP}; own /run/0; ln -s /run/0 {SHM}", "/var/tmp/ranklink-0"),
    "only TMPDIR is left": (
        "foreign /tmp /dev/shm; chmod 755 /tmp /dev/shm; hide /var; own /run/t;"
        "export TMPDIR=/run/t",
        "/run/t/ranklink-0",
    ),
}


@pytest.mark.parametrize("case", DIRECTORIES)
def test_the_private_daemon_takes_the_first_directory_that_will_do(case):
    shell, directory = DIRECTORIES[case]
    assert started(shell)[:2] == [directory, "shm"]


def test_ranks_whose_runtime_directories_differ_share_a_daemon():
    directory, *_ = started("own /run/0 /run/1", "os.environ['XDG_RUNTIME_DIR'] = f'/run/{rank}'")
    assert directory in ("/run/0/ranklink", "/run/1/ranklink")


def test_another_user_who_holds_the_ranks_socket_is_not_believed():
    holder = (
        "import os, socket; from ranklink._lifecycle.shared_run_dir import _name;"
        "s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET);"
        "s.bind(_name('default', '')); os.setuid(54321); s.listen(); os.fork() and os._exit(0);"
        "os.close(1); os.close(2)\n"
        "while True: socket.send_fds(s.accept()[0], [b'/run/bait'], [s.fileno()])"
    )
    assert started(shlex.join([sys.executable, "-c", holder]))[0] == TMP


def test_with_nowhere_to_write_each_obstacle_is_named():
    said = refused(f"foreign {SHM}; freeze /tmp; hide /var")
    assert f"{TMP}: read-only, {SHM}: not a directory of this user's" in said
    assert "set XDG_RUNTIME_DIR" in said


def test_an_installed_daemon_s_directory_that_is_closed_is_named():
    assert "may not open /run/ranklink/attach.sock" in refused("foreign /run/ranklink")


# None of these may matter, so a case has several at once.
IRRELEVANT = {
    "missing": (
        "hide /sys; hostname no-such-host.invalid; export HOME=/nowhere TMPDIR=/nowhere;"
        "own /run/etc /run/cwd; cp /etc/ld.so.cache /run/etc; mount --bind /run/etc /etc;"
        "export PATH=$PATH:/nowhere MASTER_ADDR=0.0.0.0",
        "os.environ.pop('PATH'); own = f'/run/cwd/{rank}'; os.mkdir(own); os.chdir(own);"
        "os.rmdir(own); os.closerange(0, 3)",
    ),
    "read-only": (
        f"frozen /run/home; cd /run/home; export HOME=$PWD; freeze {shlex.quote(str(ROOT))} /",
        "",
    ),
    "foreign": (
        "own /run/home; cd /run/home; foreign .; export HOME=$PWD; own /run/etc;"
        "cp /etc/ld.so.cache /run/etc; cd /run/etc; touch machine-id hosts passwd;"
        "chmod 0 machine-id hosts passwd; mount --bind /run/etc /etc; cd /run/home",
        "",
    ),
    "a host name that is not UTF-8": (
        f"{sys.executable} -c 'import socket; socket.sethostname(bytes([99, 233]))'",
        "",
    ),
    "signals, umask and soft limits": (
        "umask 0; ulimit -Sn 64; ulimit -Sf 64",
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    ),
}


@pytest.mark.parametrize("case", IRRELEVANT)
def test_the_rest_of_the_surroundings_do_not_matter(case):
    assert started(*IRRELEVANT[case])[:2] == [TMP, "shm"]


def test_a_job_s_name_and_secret_are_utf_8_in_the_c_locale():
    shell = "export LC_ALL=C PYTHONUTF8=0 RANKLINK_JOB=été RANKLINK_SECRET=clé"
    assert started(shell)[2] == "été"


def test_packages_that_are_only_on_sys_path_are_enough():
    """As Bazel and pex leave it, beside a program whose files have the names of the daemon's."""
    shell = (
        f"{sys.executable} -m venv --without-pip /run/bare; own /run/job; cd /run/job;"
        "echo 1/0 >structlog.py"
    )
    python = (
        "import ranklink._native, shutil; to = f'/run/runfiles{rank}';"
        "shutil.copytree(os.path.dirname(ranklink.__file__), to + '/ranklink');"
        "shutil.copy(ranklink._native.__file__, to + '/ranklink');"
        "sys.path[:0] = ['', to]; sys.executable = '/run/bare/bin/python'"
    )
    assert started(shell, python)[0] == TMP


def test_an_interpreter_that_cannot_be_run_is_named():
    said = refused("", "sys.executable = '/nowhere/python'")
    assert said.startswith("Unavailable: cannot start a private daemon")
    assert "/nowhere/python" in said


def test_the_private_daemon_takes_nothing_that_was_meant_for_the_job():
    python = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]);"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "sys.path.append('/run/job');"
        "os.environ.update(RANKLINK_SECRET='hush', API_TOKEN='hush', PYTHONPATH='/run/job',"
        "PYTHONWARNINGS='error', PYTHONINSPECT='1', GRPC_TRACE='all', RANKLINKD_TYPO='1',"
        "NOTIFY_SOCKET='/run/hush', LD_PRELOAD='/run/hush.so')"
    )
    (one, other), said = run(
        "own /run/job; echo 'import os; os._exit(1)' >/run/job/sitecustomize.py",
        python,
        then=f"cd /proc/$(cat {TMP}/lock); tr '\\0' '\\n' <environ; cat status; readlink cwd",
    )
    assert one == other == [TMP, "shm", "default"]
    lines = said.splitlines()
    assert [line.partition("=")[0] for line in lines if "=" in line] == ["RANKLINK_MODULES"]
    status = dict(line.split(":\t") for line in lines if ":\t" in line)
    assert int(status["SigBlk"], 16) == 0
    assert int(status["Cpus_allowed"].replace(",", ""), 16).bit_count() >= len(
        os.sched_getaffinity(0)
    )
    assert lines[-1] == "/"


def test_under_a_limit_on_file_size_ranks_use_tcp():
    assert started("ulimit -f 1024")[1] == "tcp"


def test_a_limit_on_file_size_that_leaves_no_page_is_named():
    assert "`ulimit -f`" in refused("ulimit -f 0")


@pytest.mark.parametrize(
    ("shell", "named"),
    [("ip link set lo down; ip address flush lo", "127.0.0.1"), ("hide /proc", "needs /proc")],
)
def test_what_the_daemon_cannot_do_without_is_named(shell, named):
    assert named in refused(shell)
