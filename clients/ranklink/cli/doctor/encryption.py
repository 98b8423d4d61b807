"""Whether ranks and the daemon can encrypt, and whether the daemon does."""

from ranklink import tls
from ranklink._base.environment import variable
from ranklink.cli.doctor.finding import Finding, ok, text_and_fix, warning
from ranklink.v1.node_pb2 import GetStatusResponse

_INSTALL = "install OpenSSL 1.1.1 or later"


def check_library() -> Finding:
    if obstacle := tls.obstacle():
        text, fix = text_and_fix(obstacle, _INSTALL)
        return warning("openssl.missing", f"ranks cannot join an encrypted job: {text}", fix)
    setting = variable("RANKLINK_ENCRYPT")
    shown = f"; RANKLINK_ENCRYPT is {setting!r}" if setting else ""
    return ok("openssl.ok", f"ranks can encrypt, with {tls.openssl_version()}{shown}")


def check_daemon(status: GetStatusResponse) -> Finding:
    if status.encrypt:
        return ok("encryption.on", "the daemon encrypts its links, and every job")
    if status.can_encrypt:
        return ok("encryption.optional", "the daemon encrypts only the jobs that ask for it")
    text = "the daemon cannot serve an encrypted job: it is too old, or lacks OpenSSL"
    return warning("encryption.unavailable", text, f"upgrade it, or {_INSTALL} and restart it")
