"""This host's Ascend NPUs and their NICs, as the driver's files list them. It loads no library."""

import os
import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

_ADDRESS = re.compile(r"(?:ipv6)?address_(\d+)\s*=\s*(\S+)", re.IGNORECASE)


class Nic(NamedTuple):
    physical_id: int
    address: str


def config_file() -> Path:
    """Where `hccn_tool` keeps the NICs' settings."""
    return Path(os.environ.get("RANKLINK_HCCN_FILE", "").strip() or "/etc/hccn.conf")


def list_nics() -> list[Nic]:
    """Empty if the file cannot be read, as in many containers."""
    nics = []
    with suppress(OSError):
        for line in config_file().read_text("utf-8-sig", errors="replace").splitlines():
            with suppress(ValueError):
                if found := _ADDRESS.fullmatch(line.strip()):
                    nics.append(Nic(int(found[1]), str(ip_address(found[2]))))
    return sorted(nics)


def has_device() -> bool:
    return Path("/dev/davinci_manager").exists() or bool(list_nics())
