"""A MkDocs hook that replaces each `<!-- generated: NAME -->` with text taken from the product."""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import yaml

from ranklink.cli.main import _parser
from ranklinkd.settings import Settings

_ROOT = Path(__file__).parent.parent
_ALERTS = _ROOT / "deploy/alerts.yml"
_TIMEOUT = 60


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda marker: _PARTS[marker[1]](), markdown)


def _commands() -> str:
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    return "\n".join(
        f"## `ranklink {name}`\n\n```text\n{command.format_help()}```\n"
        for name, command in commands.choices.items()
    )


def _settings() -> str:
    fields = Settings.model_fields.items()
    return _table(["Setting", "Meaning"], ((f"`{name}`", f.description) for name, f in fields))


def _methods() -> str:
    protos = "".join(each.read_text() for each in sorted(_ROOT.glob("protos/ranklink/v1/*.proto")))
    rows = (
        (f"`{service}/{method}`", " ".join(comment.replace("//", "").split()))
        for service, body in re.findall(r"(?ms)^service (\w+) \{(.*?)^\}", protos)
        for comment, method in re.findall(r"((?: *//.*\n)*) *rpc (\w+)", body)
    )
    return _table(["Method", "What it does"], rows)


def _metrics() -> str:
    served = _scrape()
    kinds = dict(re.findall(r"# TYPE (\w+) (\w+)", served))
    rows = []
    for name, meaning in re.findall(r"# HELP (\w+) (.*)", served):
        first_sample = re.search(rf"^{name}(?:_count)?\{{(.*)\}}", served, re.MULTILINE)
        labels = re.findall(r'(\w+)="', first_sample[1]) if first_sample else []
        rows.append((f"`{name}`", kinds[name], ", ".join(labels), meaning))
    return _table(["Metric", "Type", "Labels", "Meaning"], sorted(rows))


def _alerts() -> str:
    rules = yaml.safe_load(_ALERTS.read_text())["groups"][0]["rules"]
    rows = ((f"`{rule['alert']}`", *rule["annotations"].values()) for rule in rules)
    return _table(["Alert", "Meaning", "What to do"], rows)


def _scrape() -> str:
    """What a new daemon serves at /metrics."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory(dir="/tmp") as run_dir:
        flags = f"--run-dir={run_dir}", "--listen=127.0.0.1:0", f"--metrics={address}"
        command = sys.executable, "-m", "ranklinkd", f"--idle-exit={_TIMEOUT}", *flags
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                next(line for line in daemon.stderr if "] ready" in line)
                direct = build_opener(ProxyHandler({}))
                with direct.open(f"http://{address}/metrics", timeout=_TIMEOUT) as response:
                    return response.read().decode()
            finally:
                daemon.terminate()


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


_PARTS = {
    "commands": _commands,
    "settings": _settings,
    "methods": _methods,
    "metrics": _metrics,
    "alerts": _alerts,
}
