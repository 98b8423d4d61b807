import subprocess

import pytest

from tests.tools.daemons import PATIENCE, cli

# Calls the function that the script registered, as bash does at a tab.
PRESS_TAB = """
COMP_WORDS=(ranklink "$@") COMP_CWORD=$#
$(complete -p ranklink | sed 's/.*-F \\([^ ]*\\).*/\\1/')
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.fixture(scope="module")
def script():
    return cli("completion", "BASH").stdout


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["doc"], "doctor"),
        (["why", "--hi"], "--history"),
        (["bench", "--transport", "sh"], "shm"),
        (["run", "--rank-table", "ta"], "table.json"),
    ],
)
def test_bash_completes_commands_flags_choices_and_files(script, scratch, words, offered):
    (scratch / "table.json").touch()
    command = ["bash", "-c", script + PRESS_TAB, "bash", *words]
    said = subprocess.check_output(command, text=True, cwd=scratch, timeout=PATIENCE)
    assert said.split() == [offered]


def test_zsh_has_a_script_and_another_shell_is_refused():
    assert cli("completion", "zsh").stdout.startswith("#compdef ranklink")
    refused = cli("completion", "cmd")
    assert (refused.returncode, "'cmd'" in refused.stderr) == (2, True)
