"""Prints, as JSON, the names that programs and operators use in the release that runs it."""

import argparse
import inspect
import json

import ranklink
from ranklink.cli.main import _parser


def parameters(function):
    return [
        [name, each.kind.name, each.default is not each.empty]
        for name, each in inspect.signature(function).parameters.items()
    ]


def names(prefix, owner, members):
    for name in members:
        path, member = f"{prefix}.{name}", getattr(owner, name)
        yield path, parameters(member) if inspect.isfunction(member) else []
        if inspect.isclass(member):
            public = [each for each in dir(member) if each == "__init__" or each[0] != "_"]
            yield from names(path, member, public)


def flags(prefix, parser):
    for action in parser._actions:
        yield from ((f"{prefix} {flag}", []) for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(f"{prefix} {name}", command)


found = [
    *names("ranklink", ranklink, ranklink.__all__),
    *names("ranklink.aio", ranklink.aio, ["init", "Group", "Channel"]),
    *flags("ranklink", _parser()),
]
print(json.dumps(dict(found)))
