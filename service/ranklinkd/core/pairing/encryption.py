"""Decides whether a channel is encrypted, and derives its key.

Both daemons derive it from their link's secret, so no key crosses the network. The Offer has a hash
of the key. If the link has been replaced meanwhile, the hashes differ and the ends pair again.
"""

import hmac
from hashlib import sha256

from ranklink.errors import Cause, Error, Unavailable
from ranklinkd.core.context import Context
from ranklinkd.core.network.links import Links
from ranklinkd.core.records.messages import Offer, Want
from ranklinkd.core.state.tables import End, Lease
from ranklinkd.core.transports.driver import Driver
from ranklinkd.core.wording import CANNOT_ENCRYPT

_SECRET_BYTES = 32


class Encryption:
    def __init__(self, context: Context, links: Links) -> None:
        self._context = context
        self._links = links
        self._own_secret = b""

    def is_required(self, lease: Lease) -> bool:
        return self._context.config.encrypt or lease.generation.roster.encrypted

    def is_possible(self, lease: Lease) -> bool:
        return self._context.config.can_encrypt and bool(lease.caller and lease.caller.can_encrypt)

    def check_ranks(self, end: End, want: Want) -> None:
        """At the server end of a channel that must be encrypted. Raises Unavailable."""
        if not self.is_possible(end.lease):
            raise _unable(end, end.lease.rank)
        if not want.can_encrypt:
            raise _unable(end, end.peer)

    def check_offer(self, end: End, offer: Offer, driver: Driver) -> None:
        """At the client end, since an older daemon offers a clear channel. Raises Unavailable."""
        is_clear = offer.ticket and not (offer.key_digest or driver.shares_memory)
        if is_clear and self.is_required(end.lease):
            raise _unable(end, end.peer)

    def derive_key(self, end: End, ticket: bytes) -> None:
        """The id and the ticket are random, and no rank has a say in them."""
        node = end.lease.generation.node_of(end.peer)
        # Within a node, and while a link is down, no other daemon needs the key.
        self._own_secret = self._own_secret or self._context.random.randbytes(_SECRET_BYTES)
        secret = self._links.secret(node) or self._own_secret
        channel = f"ranklink channel {end.key.generation} {end.id}\0".encode()
        end.is_encrypted, end.secret = True, hmac.digest(secret, channel + ticket, sha256)


def key_digest(end: End) -> bytes:
    return hmac.digest(end.secret, b"ranklink key digest", sha256) if end.secret else b""


def _unable(end: End, rank: int) -> Error:
    error = end.lease.generation.blame(Unavailable, Cause.UNAVAILABLE, rank, CANNOT_ENCRYPT)
    return error.reworded(f"channel {end.key.name!r} must be encrypted, but {error}")
