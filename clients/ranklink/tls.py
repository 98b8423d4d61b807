"""OpenSSL, which is loaded at run time. Ranks, the daemon and `doctor` all find it here."""

from ranklink._native import TlsCodec, openssl_version
from ranklink.errors import Unavailable

__all__ = ["TlsCodec", "obstacle", "openssl_version"]


def obstacle() -> str:
    """Why this process cannot encrypt, with the fix. Empty if it can."""
    try:
        openssl_version()
    except Unavailable as error:
        return str(error)
    return ""
