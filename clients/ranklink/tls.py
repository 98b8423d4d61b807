"""OpenSSL, which is loaded at run time. Ranks, the daemon and `doctor` all find it here."""

from functools import cache

from ranklink._native import TlsCodec, openssl_version
from ranklink.errors import Error, Unavailable

__all__ = ["TlsCodec", "is_installed", "obstacle", "openssl_version"]

_KEY_BYTES = 32


def is_installed() -> bool:
    """Quicker than `obstacle`, for a rank that may never encrypt."""
    return not _absence()


@cache
def obstacle() -> str:
    """Why this process cannot encrypt, with the fix. Empty if it can."""
    return _absence() or _prohibition()


def _absence() -> str:
    try:
        openssl_version()
    except Unavailable as error:
        return str(error)
    return ""


def _prohibition() -> str:
    """A host's policy may forbid what its OpenSSL has, which only a handshake shows."""
    try:
        client, server = (TlsCodec(bytes(_KEY_BYTES), is_server=each) for each in (False, True))
        for sender, receiver in ((client, server), (server, client), (client, server)):
            receiver.decrypt(sender.encrypt(b""))
    except Error:
        return (
            f"{openssl_version()} fails a handshake with itself; let its openssl.cnf allow "
            "TLS 1.3 with TLS_AES_128_GCM_SHA256, or name another file in OPENSSL_CONF"
        )
    return ""
