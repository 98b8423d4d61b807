"""Two daemons prove the cluster key to each other.

    dialler   hello ->           proof ->
    listener           <- hello           <- proof

A proof covers its sender's role and both hellos, with their node names and fresh nonces, so it
is of no use on any other connection. The listener proves nothing to a stranger. If either hello
asks for encryption, TLS follows. Nobody can strip that request, since the proofs cover it.
"""

import hmac
import secrets
from dataclasses import dataclass, field
from enum import StrEnum
from hashlib import sha256
from importlib.metadata import version

from google.protobuf.message import DecodeError

from ranklink.errors import Cause, Error, Mismatch, PermissionDenied, Timeout, Unavailable
from ranklink.tls import TlsCodec
from ranklinkd.peers.frames import Framer
from ranklinkd.peers.v1.peers_pb2 import Greeting, Hello

VERSION = 1
OLDEST_VERSION = 1
MAX_GREETING_BYTES = 4096
RELEASE = version("ranklink")

_NONCE_BYTES = 32
_SAME_KEY = "give every node the same --key-file, made by `ranklink keygen`"


@dataclass(frozen=True, slots=True)
class Identity:
    node: str
    boot: str
    keys: tuple[bytes, ...] = field(repr=False)
    """The daemon dials with the first key, and answers with the key that the dialler proved."""
    encrypt: bool = False
    can_encrypt: bool = False


class Reason(StrEnum):
    """Why a handshake failed, from the dialler's side. The values are outcomes of a PeerCheck."""

    MALFORMED = "not_ranklink"
    NO_KEY = "peer_has_no_key"
    KEY = "key_differs"
    NAME = "same_name"
    INCOMPATIBLE = "incompatible"
    ENCRYPTION = "cannot_encrypt"


class Refused(Exception):
    """The handshake has failed. `reply` tells the other side why, unless that side refused."""

    def __init__(self, error: Error, reason: Reason, *, has_reply: bool = True) -> None:
        super().__init__(str(error))
        self.error = error
        self.reason = reason
        refusal = Greeting(refusal=str(error), reason=reason)
        self.reply = refusal.SerializeToString() if has_reply else b""


class Handshake:
    """Takes each greeting and returns the answer, until `framer` is set."""

    def __init__(
        self,
        identity: Identity,
        *,
        dialling: bool,
        expected: str | None = None,
        is_check: bool = False,
        with_summary: bool = False,
    ) -> None:
        self._identity = identity
        self._dialling = dialling
        self._expected = expected
        self._is_check = is_check
        hello = Hello(
            version=VERSION,
            oldest_version=OLDEST_VERSION,
            node=identity.node,
            boot=identity.boot,
            nonce=secrets.token_bytes(_NONCE_BYTES),
            release=RELEASE,
            is_check=is_check,
            takes_parts=True,
            relays=True,
            with_summary=with_summary,
            can_encrypt=identity.can_encrypt,
            encrypt=identity.encrypt,
        )
        self._hello = Greeting(hello=hello).SerializeToString()
        self._transcript = b""
        self.key = identity.keys[0] if identity.keys else b""
        self.peer = Hello()
        self.framer: Framer | None = None

    @property
    def is_encrypted(self) -> bool:
        return self._identity.encrypt or self.peer.encrypt

    @property
    def secret(self) -> bytes:
        """For deriving channels' keys, once the handshake has passed."""
        is_usable = self._identity.can_encrypt and self.peer.can_encrypt
        return self._derive("channels", dialler=True) if is_usable else b""

    def start_tls(self) -> TlsCodec:
        return TlsCodec(self._derive("tls", dialler=True), is_server=not self._dialling)

    def start(self) -> bytes:
        return self._hello if self._dialling else b""

    def receive(self, data: bytes) -> bytes:
        """Raises Refused."""
        try:
            greeting = Greeting.FromString(data)
        except DecodeError:
            greeting = Greeting()
        kind = greeting.WhichOneof("kind")
        if kind == "refusal":
            text = "".join(filter(str.isprintable, greeting.refusal))
            reason = next((r for r in Reason if r == greeting.reason), Reason.INCOMPATIBLE)
            error_type = Unavailable if reason is Reason.ENCRYPTION else PermissionDenied
            raise Refused(error_type(f"it refused: {text}"), reason, has_reply=False)
        if kind == "hello" and not self._transcript:
            return self._on_hello(greeting.hello, data)
        if kind == "proof" and self._transcript:
            return self._on_proof(greeting.proof)
        raise Refused(PermissionDenied("the handshake is malformed"), Reason.MALFORMED)

    def _on_hello(self, hello: Hello, data: bytes) -> bytes:
        me, self.peer = self._identity, hello
        if not me.keys:
            message = f"node {me.node!r} has no cluster key, so it links to no other; {_SAME_KEY}"
            raise Refused(PermissionDenied(message), Reason.NO_KEY)
        if hello.is_check != self._is_check:
            raise Refused(PermissionDenied("a check and a link are mixed up"), Reason.MALFORMED)
        if hello.version < OLDEST_VERSION or hello.oldest_version > VERSION:
            message = (
                f"link version differs: node {hello.node!r} speaks {hello.oldest_version} to "
                f"{hello.version}, and node {me.node!r} {OLDEST_VERSION} to {VERSION}; "
                "upgrade the older daemon"
            )
            raise Refused(Mismatch(message), Reason.INCOMPATIBLE)
        if self._expected not in (None, hello.node):
            # Another of the node's addresses may still reach it, so this is not final.
            message = f"node {hello.node!r} answered where node {self._expected!r} was expected"
            raise Refused(Timeout(message, cause=Cause.LINK_DOWN), Reason.NAME)
        if hello.node == me.node and hello.boot != me.boot:
            message = f"two daemons are named {me.node!r}; give each its own --node-name"
            raise Refused(PermissionDenied(message), Reason.NAME)
        if self.is_encrypted and not (me.can_encrypt and hello.can_encrypt):
            asking, unable = (me.node, hello.node) if me.encrypt else (hello.node, me.node)
            message = (
                f"node {asking!r} has encrypt = true, but node {unable!r} is of an older release "
                "or lacks OpenSSL; upgrade it, or run `ranklink doctor` there"
            )
            raise Refused(Unavailable(message), Reason.ENCRYPTION)
        hellos = (self._hello, data) if self._dialling else (data, self._hello)
        self._transcript = b"".join(sha256(part).digest() for part in hellos)
        return self._proof() if self._dialling else self._hello

    def _on_proof(self, proof: bytes) -> bytes:
        for key in (self.key,) if self._dialling else self._identity.keys:
            self.key = key
            if hmac.compare_digest(proof, self._derive("proof", dialler=not self._dialling)):
                break
        else:
            message = (
                f"nodes {self.peer.node!r} and {self._identity.node!r} have different cluster "
                f"keys; {_SAME_KEY}"
            )
            raise Refused(PermissionDenied(message), Reason.KEY)
        self.framer = Framer(
            sending_key=self._derive("frames", dialler=self._dialling),
            receiving_key=self._derive("frames", dialler=not self._dialling),
        )
        return b"" if self._dialling else self._proof()

    def _proof(self) -> bytes:
        return Greeting(proof=self._derive("proof", dialler=self._dialling)).SerializeToString()

    def _derive(self, use: str, *, dialler: bool) -> bytes:
        label = f"ranklink {use} of the {'dialler' if dialler else 'listener'}\0".encode()
        return hmac.digest(self.key, label + self._transcript, sha256)
