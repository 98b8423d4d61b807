"""Follows docs/guides/operations.md on two hosts. It is one test, as each install takes seconds."""

import json
import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.tools import clusters
from tests.tools.daemons import eventually
from tests.tools.network import ip
from tests.tools.paths import ROOT
from tests.tools.systemd import AS_USER, SystemdHost
from tests.tools.wheels import build_wheel

INSTALL = ROOT / "deploy/install.sh"
CONFIG = "/etc/ranklink/ranklinkd.toml"
KEY = "/etc/ranklink/cluster.key"
PYTHON = "/opt/ranklink/current/bin/python"
ADDRESSES = ("10.77.0.1", "10.77.0.2")

# For each line of input: uses its first channel, and a new one, which takes both daemons.
RANK = """
import sys, ranklink
with ranklink.init(timeout=60) as group:
    first = group.create_channel(1 - group.rank, "first")
    for line in sys.stdin:
        for channel in (first, group.create_channel(1 - group.rank, line.strip())):
            inbox = bytearray(len(line))
            sending = channel.send(line.encode(), async_op=True)
            channel.recv(inbox)
            sending.wait()
            assert inbox.decode() == line
        print(first.transport, line, end="", flush=True)
"""


class Job:
    """An ordinary user's, with a rank on each host."""

    def __init__(self, hosts):
        variables = {"WORLD_SIZE": 2, "MASTER_ADDR": ADDRESSES[0]}
        self._ranks = {
            host: host.start(*AS_USER, PYTHON, "-c", RANK, RANK=rank, **variables)
            for rank, host in enumerate(hosts)
        }

    def works(self, when):
        for rank in self._ranks.values():
            print(when, file=rank.stdin, flush=True)
        for host, rank in self._ranks.items():
            said = rank.stdout.readline()
            assert said == f"tcp {when}\n", said + host.finish(rank, succeeds=False)

    def finish(self):
        for rank in self._ranks.values():
            rank.stdin.close()
            rank.stdin = None
        assert [host.finish(rank) for host, rank in self._ranks.items()] == ["", ""]


# Groups start first, and this is the longest test.
@pytest.mark.xdist_group("systemd")
@pytest.mark.timeout(900)
def test_from_nothing_to_two_nodes_and_on():
    wheel = build_wheel()
    with SystemdHost("node-a") as a, SystemdHost("node-b") as b:
        cable(a, b)
        mistakes_install_nothing(a, wheel)
        install_both(a, b, wheel)
        the_versions_are_the_locked_ones(a)
        the_unit_is_sound(a)
        both_nodes_check_out(a, b)
        the_unit_lets_a_child_parse_a_table(a)
        run_dir = a.path("/run/ranklink").stat().st_ino
        job = Job([a, b])
        job.works("at first")
        for step in (install_again, reload, restart, watchdog, upgrade, restrict):
            step(a, wheel)
            job.works(f"after {step.__name__}")
        rotate_the_key([a, b], job)
        job.finish()
        assert a.path("/run/ranklink").stat().st_ino == run_dir
        for host in (a, b):
            assert "Traceback" not in host.journal()


def cable(a, b):
    other_end = ["peer", "name", "eth0", "netns", str(b.pid)]
    ip("link", "add", "eth0", "netns", str(a.pid), "type", "veth", *other_end)
    for host, address in zip((a, b), ADDRESSES, strict=True):
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")


def start_install(host, wheel, *flags):
    # A strict umask must not lock users out. Compiling every module would double the time.
    command = ["sh", "-c", 'umask 077 && exec "$@"', "sh", INSTALL, *flags, wheel]
    return host.start(*command, PIP_NO_INDEX=1, PIP_FIND_LINKS=wheel.parent, PIP_COMPILE=0)


def install(host, wheel, *flags, succeeds=True):
    return host.finish(start_install(host, wheel, *flags), succeeds)


def mistakes_install_nothing(host, wheel):
    at_home = host.path("/home/python")
    at_home.write_text("#!/bin/sh\necho /home/someone/.pyenv/python\n")
    at_home.chmod(0o755)
    for flag, complaint in {
        "--python=/home/python": "the service cannot see",
        "--python=/bin/false": "not Python 3.11 or later",
        "--key=/nowhere": "'/nowhere' is not a file",
        "--key=": "--key needs a path",
        "--force": "unknown option '--force'",
        "/etc/passwd": "not a ranklink wheel",
    }.items():
        assert complaint in install(host, wheel, flag, succeeds=False)
    assert not host.path("/opt/ranklink").exists()


def install_both(a, b, wheel):
    b.path("/root/cluster.key").write_text("not a key\n")
    first, second = start_install(a, wheel), start_install(b, wheel, "--key", "/root/cluster.key")
    assert "made a new key" in a.finish(first)
    assert "not a hex digit" in b.finish(second, succeeds=False)
    assert not b.path("/etc/ranklink").exists()
    shutil.copyfile(a.path(KEY), b.path("/root/cluster.key"))
    install(b, wheel, "--key", "/root/cluster.key")
    for host in (a, b):
        assert (host.show("ActiveState"), host.show("UnitFileState")) == ("active", "enabled")
        assert "Permission denied" in host.run(*AS_USER, "cat", KEY, succeeds=False)


def the_versions_are_the_locked_ones(host):
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    locked = {f"{each['name'].replace('-', '_')}-{each['version']}" for each in packages}
    release = host.path(host.path("/opt/ranklink/current").readlink())
    installed = {path.stem.lower() for path in release.glob("lib/*/site-packages/*.dist-info")}
    assert {name.partition("-")[0] for name in installed - locked} <= {"pip", "setuptools"}
    assert len(installed & locked) > 10


def the_unit_is_sound(host):
    assert host.show("OOMScoreAdjust") == "-900"
    assert host.run("systemd-analyze", "verify", "--recursive-errors=no", "ranklinkd.service") == ""
    unit = "/etc/systemd/system/ranklinkd.service"
    host.run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)
    process = f"/proc/{host.show('MainPID')}"
    assert host.run("stat", "--format=%U", process) == "ranklink"
    # What the daemon reads must be there as it sees the files, and for its user.
    as_daemon = ["nsenter", f"--mount={process}/ns/mnt", "setpriv", "--reuid=ranklink"]
    host.run(*as_daemon, "cat", "/proc/1/stat")
    host.run(*as_daemon, "ls", "/sys/class/net")


def both_nodes_check_out(a, b):
    for host, peer in ((a, ADDRESSES[1]), (b, ADDRESSES[0])):
        host.run(*AS_USER, "ranklink", "health")
        host.run("ranklink", "doctor", "--peer", peer)
    shutil.copyfile(ROOT / "clients/examples/demo.py", a.path("/opt/demo.py"))
    a.path("/opt/demo.py").chmod(0o644)
    said = a.run(*AS_USER, "ranklink", "run", "-n", "2", "--", PYTHON, "/opt/demo.py")
    assert "2 ranks moved and checked their data" in said


def the_unit_lets_a_child_parse_a_table(host):
    """A table of over 256 KiB takes a memfd, a fork and an exec."""
    table = host.path("/opt/table.json")
    assert table.write_text(json.dumps(clusters.cluster(512))) > 256 << 10
    table.chmod(0o644)
    assert "512 ranks on 64 servers" in host.run(*AS_USER, "ranklink", "table", "/opt/table.json")


def install_again(host, wheel):
    host.path(CONFIG).write_text("node_timeout = 20\n")
    before = (host.show("MainPID"), host.path(KEY).read_text(), host.path(CONFIG).read_text())
    install(host, wheel)
    assert "differs" in install(host, wheel, "--key", "/etc/passwd", succeeds=False)
    after = (host.show("MainPID"), host.path(KEY).read_text(), host.path(CONFIG).read_text())
    assert after == before


def reload(host, wheel):
    pid, good = host.show("MainPID"), host.path(CONFIG).read_text()
    host.path(CONFIG).write_text('log_level = "loud"\n')
    host.run("systemctl", "reload", "ranklinkd", succeeds=False)
    eventually(lambda: "'loud'" in host.journal())
    # The daemon has tried too, or its metric and the alert would never show the failure.
    eventually(lambda: "reload failed" in host.journal())
    assert "the service is as it was" in install(host, wheel, succeeds=False)
    host.path(CONFIG).write_text(f'{good}log_level = "debug"\n')
    host.path(CONFIG).chmod(0o600)
    host.run("systemctl", "reload", "ranklinkd", succeeds=False)
    host.path(CONFIG).chmod(0o644)
    assert "reloaded" not in host.journal()
    host.run("systemctl", "reload", "ranklinkd")
    eventually(lambda: "reloaded" in host.journal())
    assert host.show("MainPID") == pid


def restart(host, _wheel):
    host.run("systemctl", "stop", "ranklinkd")
    assert host.show("Result") == "success"
    assert host.path("/run/ranklink").is_dir()
    alone = {"RANK": 0, "WORLD_SIZE": 1, "RANKLINK_TIMEOUT": 0.1, "succeeds": False}
    advice = host.run(PYTHON, "-c", "import ranklink; ranklink.init()", **alone)
    assert "`systemctl start ranklinkd`" in advice
    host.run("systemctl", "start", "ranklinkd")
    # No wait: systemd has heard that the daemon is ready.
    assert host.path("/run/ranklink/api.sock").is_socket()
    status = json.loads(host.run("ranklink", "status", "--json"))
    assert status["node"].startswith("node-a")


def watchdog(host, _wheel):
    drop_in = host.path("/run/systemd/system/ranklinkd.service.d/quick.conf")
    drop_in.parent.mkdir()
    drop_in.write_text("[Service]\nWatchdogSec=2\n")
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "restart", "ranklinkd")
    pid, fed = host.show("MainPID"), set()
    eventually(lambda: fed.add(host.show("WatchdogTimestampMonotonic")) or len(fed) > 2)
    assert host.show("MainPID") == pid
    host.run("systemctl", "kill", "--signal=STOP", "ranklinkd")
    eventually(lambda: host.show("MainPID") != pid and host.show("ActiveState") == "active")
    assert "Watchdog timeout" in host.journal()
    drop_in.unlink()


def upgrade(host, wheel):
    newer = Path("/root", wheel.name)
    for each in wheel.parent.iterdir():
        shutil.copy(each, host.path("/root"))
    with zipfile.ZipFile(host.path(newer), "a") as archive:
        archive.comment = b"another build"
    pid, old = host.show("MainPID"), host.path("/opt/ranklink/current").readlink()
    install(host, newer)
    new = host.path("/opt/ranklink/current").readlink()
    assert new != old
    assert host.show("MainPID") != pid
    assert host.path(f"/proc/{host.show('MainPID')}/cmdline").read_text().startswith(str(new))
    assert host.path(old).is_dir()
    a_release_that_does_not_start_is_rolled_back(host, wheel, old, new)
    only_unused_releases_are_removed(host, newer, old)


def a_release_that_does_not_start_is_rolled_back(host, wheel, broken, working):
    host.path(broken / "bin/ranklinkd").write_text('#!/bin/sh\necho "$@" | grep -q -e --check\n')
    unit = host.path("/etc/systemd/system/ranklinkd.service")
    unit.write_text(its_unit := f"{unit.read_text()}# of the working release\n")
    assert f"{working.name} is running again" in install(host, wheel, succeeds=False)
    assert host.path("/opt/ranklink/current").readlink() == working
    assert (host.show("ActiveState"), unit.read_text()) == ("active", its_unit)


def only_unused_releases_are_removed(host, wheel, used_by_ranks):
    releases = host.path("/opt/ranklink/releases")
    for name in ("unused", "previous"):
        (releases / name).mkdir()
    host.run("ln", "-sfn", "/opt/ranklink/releases/previous", "/opt/ranklink/current")
    before = {path.name for path in releases.iterdir()}
    assert f"keeping {used_by_ranks.name}" in install(host, wheel)
    assert {path.name for path in releases.iterdir()} == before - {"unused"}


def restrict(host, _wheel):
    host.run("systemd-sysusers", "--inline", "g trainers 4321")
    drop_in = host.path("/run/systemd/system/ranklinkd.service.d/group.conf")
    drop_in.write_text("[Service]\nGroup=trainers\nRuntimeDirectoryMode=0750\n")
    host.run("systemctl", "daemon-reload")
    for action in ("restart", "reload"):
        host.run("systemctl", action, "ranklinkd")
        assert host.run("stat", "--format=%a %G", "/run/ranklink") == "750 trainers"


def rotate_the_key(hosts, job):
    hosts[0].run("ranklink", "keygen", "/root/new.key")
    old, new = (hosts[0].path(name).read_text() for name in (KEY, "/root/new.key"))
    a_reload_takes_the_key_or_says_so(hosts[0], old + new)
    for step, keys in enumerate((old + new, new + old, new), 1):
        for host in hosts:
            host.path(KEY).write_text(keys)
            host.run("systemctl", "restart", "ranklinkd")
            assert credential(host) == keys
            job.works(f"after step {step} on {host.name}")


def a_reload_takes_the_key_or_says_so(host, keys):
    """Which of the two depends on the version of systemd."""
    host.path(KEY).write_text(keys)
    if host.run("sh", "-c", "systemctl reload ranklinkd || echo failed"):
        eventually(lambda: "takes: systemctl restart ranklinkd" in host.journal())
    else:
        assert credential(host) == keys


def credential(host):
    inside = "/run/credentials/ranklinkd.service/cluster.key"
    return host.path(f"/proc/{host.show('MainPID')}/root{inside}").read_text()
