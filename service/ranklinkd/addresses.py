"""Network addresses as people write them."""

import ipaddress
import re

from ranklink.errors import InvalidArgument

MAX_PORT = 65535
_MAX_NAME_LENGTH = 253
_BRACKETED = re.compile(r"\[([^\]]*)\]\s*(?::(.*))?")
# Underscores are not legal in DNS host names, but container runtimes hand them out.
_LABEL = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_-]{0,61}[A-Za-z0-9_])?")
_ZONE = re.compile(r"[A-Za-z0-9_.@-]{1,128}")
_DIGITS = re.compile(r"[0-9]{1,5}")


def canonical_ip(text: str) -> str | None:
    """The one spelling of an IP address, or None if `text` is something else."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if address.version == 6:
        if address.scope_id and not _ZONE.fullmatch(address.scope_id):
            return None
        # The same host either way, and Python releases print the mapped form differently.
        return str(address.ipv4_mapped or address)
    return str(address)


def split_host_port(text: str) -> tuple[str, int | None]:
    """Parses HOST, HOST:PORT, [IPV6], [IPV6]:PORT or a bare IPv6 address.

    An IP address comes back in its canonical spelling and a name in lower case; nothing is
    resolved. Raises ValueError, saying what is wrong and how to write it.
    """
    text = text.strip()
    if text.startswith("["):
        return _split_bracketed(text)
    if text.count(":") > 1:
        return _bare_ipv6(text), None
    host, colon, port = text.partition(":")
    return _host(host.strip()), _port(port) if colon else None


def parse_daemon(operation: str, parameter: str, text: str) -> tuple[str, int | None]:
    """Parses the HOST[:PORT] of a daemon in a request. Raises InvalidArgument."""
    # MASTER_ADDR and a table's host_ip have no port, so a valid IPv6 address is never split.
    if address := canonical_ip(text.strip()):
        return address, None
    try:
        return split_host_port(text)
    except ValueError as error:
        raise InvalidArgument.of(operation, parameter, text, f"HOST[:PORT], but {error}") from error


def join_host_port(host: str, port: int) -> str:
    """The text that `split_host_port` reads back as (host, port)."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _split_bracketed(text: str) -> tuple[str, int | None]:
    match = _BRACKETED.fullmatch(text)
    address = canonical_ip(match[1].strip()) if match and ":" in match[1] else None
    if match is None or address is None:
        raise ValueError(f"{text!r} is not [IPV6] or [IPV6]:PORT, as in [fd00::2]:16600")
    return address, None if match[2] is None else _port(match[2])


def _bare_ipv6(text: str) -> str:
    address = canonical_ip(text)
    head, _, tail = text.rpartition(":")
    if _DIGITS.fullmatch(tail) and canonical_ip(head):
        alone = f", or [{text}] for an address alone" if address else ""
        raise ValueError(
            f"{text!r} is ambiguous; write [{head}]:{tail} for an address and a port{alone}"
        )
    if address is None:
        raise ValueError(f"{text!r} is not HOST, HOST:PORT, an IPv6 address or [IPV6]:PORT")
    return address


def _host(text: str) -> str:
    if not text:
        raise ValueError("the host is missing; write HOST or HOST:PORT")
    if address := canonical_ip(text):
        return address
    labels = text.removesuffix(".").split(".")
    # A numeric last label is a mistyped IPv4 address, which a resolver might read as another one.
    if (
        len(text) > _MAX_NAME_LENGTH
        or labels[-1].isdigit()
        or not all(map(_LABEL.fullmatch, labels))
    ):
        raise ValueError(f"{text!r} is not an IP address or a host name")
    return text.lower()


def _port(text: str) -> int:
    text = text.strip()
    if not _DIGITS.fullmatch(text) or int(text) > MAX_PORT:
        raise ValueError(f"the port {text!r} is not a number from 0 to {MAX_PORT}")
    return int(text)
