"""Follows docs/tutorial.md: saves its Python files, runs its commands and checks their output."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.tools.paths import ROOT
from tests.tools.wheels import UNOPTIMISED, run

# Its daemons use the default port, so it gets a network of its own. Its processes end with it.
ISOLATED = [
    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"),
    'ip link set lo up && mount -t tmpfs none /run && exec bash -e -c "$0"',
]
SEPARATOR = "--- next block"


def blocks():
    """Each block's language and text, and the file name that the text before it gives."""
    page = (ROOT / "docs/tutorial.md").read_text()
    for before, language, text in re.findall(r"(.*?)```(\w+)\n(.*?)```", page, re.DOTALL):
        named = re.search(r"Save this as `(.*?)`", before)
        yield language, text, named and named[1]


def copy_checkout(to):
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, to / name)


@pytest.mark.timeout(900)
def test_the_tutorial_does_what_it_says(scratch):
    (_, install, _), *rest = blocks()
    copy_checkout(scratch)
    # pip finds PyTorch installed here, which saves unpacking gigabytes. Only torchrun is copied.
    (torch,) = ROOT.glob(".tools/torch/lib/python*/site-packages")
    environment = os.environ | {"PYTHONPATH": str(torch), "XDG_RUNTIME_DIR": "/run"}
    environment["PATH"] = os.defpath + ":/usr/sbin:/sbin"
    run("bash", "-e", "-c", install, cwd=scratch, env=environment | UNOPTIMISED)
    _, *entry_point = (ROOT / ".tools/torch/bin/torchrun").read_text().splitlines()
    torchrun = scratch / "tour/bin/torchrun"
    torchrun.write_text("\n".join([f"#!{scratch}/tour/bin/python", *entry_point]))
    torchrun.chmod(0o755)

    commands, expected = [], []
    for language, text, name in rest:
        if language == "python":
            (scratch / name).write_text(text)
        elif language == "sh":
            commands.append(text)
            expected.append([])
        else:
            expected[-1] = text.splitlines()
    script = f"echo '{SEPARATOR}'\n".join(commands)
    log = scratch / "output"
    with log.open("w") as output:
        options = {"cwd": scratch, "env": environment, "stdout": output, "stderr": output}
        status = subprocess.run([*ISOLATED, script], timeout=300, **options).returncode
    assert status == 0, "".join(map(Path.read_text, [log, *scratch.glob("tour/*.log")]))

    assert sum(map(len, expected)) >= 6
    for lines, printed in zip(expected, log.read_text().split(SEPARATOR), strict=True):
        for line in lines:
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed
