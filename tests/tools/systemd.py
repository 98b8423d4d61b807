"""Throwaway hosts: each is a real systemd over a private copy of this machine's files."""

import os
import subprocess
from pathlib import Path

import psutil

from tests.tools.daemons import PATIENCE

_SYSTEMD_NS = Path(__file__).with_name("systemd-ns")
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
AS_USER = ("setpriv", "--reuid=4321", "--regid=4321", "--clear-groups")


class SystemdHost:
    def __init__(self, name):
        self.name = name
        # Credentials need shared mounts, which systemd sets up only on a machine that it boots.
        script = f"mount --make-rshared / && hostname {name} && mkfifo /run/halt"
        script += " && echo up && cat /run/halt"
        self._process = subprocess.Popen(
            [_SYSTEMD_NS, "sh", "-c", script],
            env=os.environ | {"SYSTEMD_NS_TIMEOUT": "900"},
            stdout=subprocess.PIPE,
        )
        self._started = []

    def __enter__(self):
        assert self._process.stdout.readline() == b"up\n"
        family = psutil.Process(self._process.pid).children(recursive=True)
        self.pid = next(process.pid for process in family if process.name() == "systemd")
        return self

    def __exit__(self, *_):
        self.path("/run/halt").write_text("")
        for process in self._started:
            with process:
                process.kill()
        self._process.communicate(timeout=PATIENCE)

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def start(self, *command, **environment):
        process = subprocess.Popen(
            ["nsenter", f"--target={self.pid}", "--all", *map(str, command)],
            env={"PATH": _PATH} | {name: str(value) for name, value in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._started.append(process)
        return process

    def finish(self, process, succeeds=True):
        said, _ = process.communicate(timeout=300)
        assert (process.returncode == 0) == succeeds, f"{said}\n{self.journal()}"
        return said.strip()

    def run(self, *command, succeeds=True, **environment):
        return self.finish(self.start(*command, **environment), succeeds)

    def journal(self):
        reader = self.start("journalctl", "--unit=ranklinkd", "--output=cat")
        return reader.communicate(timeout=PATIENCE)[0]

    def show(self, name):
        """A property of the service."""
        return self.run("systemctl", "show", "--value", f"--property={name}", "ranklinkd")
