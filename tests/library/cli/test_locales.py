"""Both commands, with accented text, where Python would take everything for ASCII."""

import os
import subprocess
import sys

import pytest

from tests.library.cli.test_cli import write_table
from tests.tools.daemons import cli
from tests.tools.patience import PATIENCE

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0"}


@pytest.mark.parametrize(
    ("variables", "shown"), [(C_LOCALE, "nœud"), ({"PYTHONIOENCODING": "ascii"}, r"n\u0153ud")]
)
@pytest.mark.parametrize("source", ["--node-name=nœud", "--config=réglages.toml"])
def test_check_prints_an_accented_node_name(scratch, source, variables, shown):
    (scratch / "réglages.toml").write_text('node_name = "nœud"\nrun_dir = "exécution"\n')
    done = subprocess.run(
        ["ranklinkd", "--check", source],
        env=os.environ | variables,
        cwd=scratch,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.stdout, done.stderr) == (f"the settings are valid; this node is {shown}\n", "")


def test_every_command_takes_and_prints_accented_text(make_daemon, launch, flags, scratch):
    def rank(group):
        with group.create_channel(1 - group.rank, "étiquette"):
            flags.set(f"ready-{group.rank}")
            flags.wait("seen")

    daemon = make_daemon("--node-name=nœud").start()
    job = launch.start(rank, on=[daemon], job="tâche")
    job.wait_for(flags, "ready-0", "ready-1")
    table = write_table(scratch / "tablé.json", 2)
    table.write_text(table.read_text().replace("198.51.100.1", "hôte"))
    show_name = "import ranklink; print(ascii(ranklink.init().name))"
    for *arguments, shown in (
        ("status", "tâche"),
        ("channels", "--job=tâche", "étiquette"),
        ("why", "tâche", "tâche"),
        ("doctor", "nœud"),
        ("table", table, "hôte"),
        ("keygen", scratch / "clé", "clé"),
        ("run", "-n1", "--job=été", "--", sys.executable, "-c", show_name, ascii("été")),
    ):
        done = cli("--run-dir", daemon.run_dir, *arguments, env=C_LOCALE, prefix=["env"])
        assert shown in done.stdout, done
        assert not done.stderr
    flags.set("seen")
    job.results()
