"""Print a script that completes this command in a shell. To use it, put
`source <(ranklink completion bash)` in ~/.bashrc, or the same for zsh in ~/.zshrc after compinit.
"""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from typing import Any

SHELLS = "bash", "zsh"


def main(arguments: Namespace) -> int:
    # Here, so that the other commands do not pay for the import.
    import shtab

    _mark_paths(arguments.parser, {"FILE": shtab.FILE, "DIR": shtab.DIRECTORY})
    print(shtab.complete(arguments.parser, arguments.shell))
    return 0


def _mark_paths(parser: ArgumentParser, completers: dict[Any, Any]) -> None:
    for action in parser._actions:
        if isinstance(action, _SubParsersAction):
            for command in action.choices.values():
                _mark_paths(command, completers)
        elif action.metavar in completers:
            vars(action)["complete"] = completers[action.metavar]
