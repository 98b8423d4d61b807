"""`doctor --bundle`: what a bug report needs, in one JSON file that holds no credential."""

import json
import os
import platform
import re
import subprocess
import tomllib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from ranklink.cli.doctor.finding import Finding
from ranklink.cli.output import plain
from ranklink.cli.query import ask
from ranklink.cli.reports import nodes
from ranklink.errors import Error, InvalidArgument
from ranklink.v1 import channel_pb2, node_pb2

_CONFIG = Path("/etc/ranklink/ranklinkd.toml")
_JOURNAL = ("journalctl", "--unit=ranklinkd", "--lines=2000", "--output=short-iso", "--no-pager")
_JOURNAL_SECONDS = 10
_PACKAGES = ("ranklink", "grpcio", "protobuf", "numpy", "torch")
_VARIABLES = re.compile(
    r"(RANKLINKD?|NCCL|HCCL|MASTER|TORCHELASTIC|SLURM_(JOB|STEP))_\w+"
    r"|(LOCAL_)?(RANK|WORLD_SIZE)|RANK_(ID|TABLE_FILE)"
)
_SECRET_NAME = re.compile("SECRET|TOKEN|KEY|PASSW|LEASE|CREDENTIAL", re.IGNORECASE)
# Keys, tokens and leases all look like this.
_CREDENTIAL = "[0-9a-fA-F]{32,}"
_HIDDEN = "[hidden]"
_MAX_JOBS, _MAX_CHANNELS = 16, 1000


def write(arguments: Namespace, findings: list[Finding]) -> None:
    """Raises InvalidArgument if the file cannot be written."""
    secrets = filter(None, [os.environ.get("RANKLINK_SECRET", "").strip()])
    credentials = re.compile("|".join([*map(re.escape, secrets), _CREDENTIAL]))
    text = json.dumps(_hide(_gather(arguments, findings), credentials), indent=2, default=str)
    try:
        with open(arguments.bundle, "w", encoding="ascii", opener=_open_private) as file:
            print(text, file=file)
    except OSError as error:
        raise InvalidArgument(
            f"doctor: cannot write {arguments.bundle}: {error.strerror}; "
            "name a file in an existing directory that you can write to"
        ) from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _gather(arguments: Namespace, findings: list[Finding]) -> dict[str, Any]:
    def rpc(request: Message, answer: type[Message]) -> Any:
        return _attempt(lambda: plain(ask(arguments.run_dir, request, answer)))

    status = rpc(node_pb2.GetStatusRequest(), node_pb2.GetStatusResponse)
    jobs = list(dict.fromkeys(job["name"] for job in status.get("jobs", ())))[:_MAX_JOBS]
    channels = rpc(channel_pb2.ListChannelsRequest(), channel_pb2.ListChannelsResponse)
    del channels.get("channels", [])[_MAX_CHANNELS:]
    return {
        "time": datetime.now(UTC).isoformat(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: _attempt(partial(metadata.version, name)) for name in _PACKAGES},
        "environment": {k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)},
        "findings": list(map(asdict, findings)),
        "status": status,
        "host": rpc(node_pb2.DescribeHostRequest(), node_pb2.DescribeHostResponse),
        "channels": channels,
        "diagnoses": [
            rpc(node_pb2.DiagnoseRequest(job=job, history=True), node_pb2.DiagnoseResponse)
            for job in jobs
        ],
        "peers": _attempt(partial(nodes.report, arguments)),
        "config": _attempt(lambda: tomllib.loads(_CONFIG.read_text("utf-8-sig"))),
        "log": _attempt(_journal),
    }


def _attempt(gather: Callable[[], Any]) -> Any:
    """A bundle matters most when something is broken, so a part that fails only says why."""
    try:
        return gather()
    except (Error, OSError, ValueError, ImportError, subprocess.SubprocessError) as error:
        return {"error": str(error)}


def _journal() -> list[str]:
    done = subprocess.run(_JOURNAL, capture_output=True, timeout=_JOURNAL_SECONDS, check=False)
    return (done.stdout + done.stderr).decode(errors="replace").splitlines()


def _hide(value: object, credentials: re.Pattern[str]) -> object:
    match value:
        case str():
            return credentials.sub(_HIDDEN, value)
        case list():
            return [_hide(item, credentials) for item in value]
        case dict():
            return {
                name: _HIDDEN
                if item and isinstance(item, str) and _SECRET_NAME.search(name)
                else _hide(item, credentials)
                for name, item in value.items()
            }
    return value
