"""Parsers for the settings' values. Each raises ValueError with the fix."""

import math
import os
import re
from collections.abc import Callable
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

from ranklink import nic_filter
from ranklinkd.addresses import canonical_ip, join_host_port, split_host_port

DEFAULT_PORT = 16600

_MAX_NODE_NAME_LENGTH = 128
# sun_path holds 108 bytes with its NUL, and attach.sock is the longest name that we bind.
_MAX_RUN_DIR_BYTES = 107 - len("/attach.sock")

Address = tuple[str, int]
Network = IPv4Network | IPv6Network


def path(value: object) -> Path:
    text = str(value).strip() if isinstance(value, str | Path) else ""
    if not text or b"\0" in os.fsencode(text):
        raise ValueError("expected a path")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise ValueError("that home directory is unknown; write the path in full") from None
    except FileNotFoundError:
        raise ValueError("the working directory is gone; write the path in full") from None


def run_dir(value: object) -> Path:
    full = path(value)
    if (length := len(os.fsencode(full))) > _MAX_RUN_DIR_BYTES:
        raise ValueError(
            f"its full path has {length} bytes, too long to hold a Unix socket; "
            f"choose one of at most {_MAX_RUN_DIR_BYTES}"
        )
    return full


def _listen_address(text: str) -> Address:
    host, port = split_host_port(text)
    if canonical_ip(host) is None:
        raise ValueError(f"{host!r} is a name; write an IP address of this host, such as 127.0.0.1")
    return host, DEFAULT_PORT if port is None else port


def listen(value: object) -> tuple[Address, ...]:
    addresses: list[Address] = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, tuple):
            entry = join_host_port(*entry)
        if not isinstance(entry, str) or not entry.replace(",", "").strip():
            raise ValueError("expected ADDR or ADDR:PORT, such as '127.0.0.1:16600'")
        addresses += (_listen_address(part) for part in entry.split(",") if part.strip())

    seen: set[Address] = set()
    for ip, port in addresses:
        shown = join_host_port(ip, port)
        if (ip, port) in seen:
            raise ValueError(f"{shown} is listed twice; remove one")
        seen.add((ip, port))
        wildcard = "::" if ":" in ip else "0.0.0.0"
        if port and ip != wildcard and (wildcard, port) in addresses:
            raise ValueError(f"{join_host_port(wildcard, port)} already covers {shown}; remove one")
    return tuple(addresses)


def node_name(value: object) -> str:
    name = str(value).strip() if type(value) in (str, int) else ""
    if not (1 <= len(name) <= _MAX_NODE_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"expected 1 to {_MAX_NODE_NAME_LENGTH} printable characters")
    return name


def port_range(value: object) -> tuple[int, int]:
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"([0-9]{1,5})\s*-\s*([0-9]{1,5})", text.strip())
    if match is None or not 1 <= int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError("expected LOW-HIGH with 1 <= LOW <= HIGH <= 65535, such as '16600-19999'")
    return int(match[1]), int(match[2])


def rdma_devices(value: object) -> str:
    entries = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(entry, str) for entry in entries):
        raise ValueError(f"expected {nic_filter.EXPECTED}")
    return str(nic_filter.NicFilter.parse(",".join(map(str, entries))))


def seconds(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("expected a number of seconds above 0, such as 30 or 0.5")
    return number


def node_timeout(value: object) -> float:
    if (number := seconds(value)) < 1:
        raise ValueError("expected 1 second or more, since a shorter silence proves nothing")
    return number


def stall_after(value: object) -> float:
    if (number := seconds(value)) < 0.1:
        raise ValueError("expected 0.1 seconds or more, since ranks do not show shorter waits")
    return number


def switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("expected true or false")


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"expected one of {', '.join(words)}")
        return word

    return parse


def count(limit: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        digits = str(value).strip().replace("_", "")
        if not re.fullmatch("[0-9]{1,12}", digits) or not 1 <= int(digits) <= limit:
            raise ValueError(f"expected a whole number from 1 to {limit}")
        return int(digits)

    return parse


def probe_address(value: object) -> Address:
    host, port = value if isinstance(value, tuple) else split_host_port(str(value))
    if canonical_ip(host) is None or port is None:
        raise ValueError("expected an IP address and a port, such as 127.0.0.1:16598 or [::]:16598")
    return host, port


def networks(value: object) -> tuple[Network, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    parts = [part for entry in entries for part in str(entry).replace(",", " ").split()]
    if entries and not parts:
        raise ValueError("expected networks such as 10.0.0.0/8")
    return tuple(map(_network, parts))


def _network(text: str) -> Network:
    try:
        if "." not in text and ":" not in text:
            raise ValueError
        # An interface's address and prefix, as `ip address` prints them, stand for its network.
        return ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not a network such as 10.0.0.0/8 or fd00::/64") from None
