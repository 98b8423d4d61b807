"""Stores the address lists of a version 2.0 table compactly while it is parsed.

A large table has nearly a million address entries, and most differ only in the address. So each
list is stored as its addresses and a shared copy of the other fields, which is called its shape.
"""

import marshal
from typing import Any

KEY = "rank_addr_list"


class CompactList:
    __slots__ = ("addresses", "shape")

    def __init__(self, addresses: list[Any], shape: bytes) -> None:
        self.addresses, self.shape = addresses, shape

    def expand(self) -> list[dict[str, Any]]:
        items = zip(marshal.loads(self.shape), self.addresses, strict=True)
        return [item | {"addr": address} for item, address in items]

    def __repr__(self) -> str:
        return "[...]"


class Compactor:
    def __init__(self) -> None:
        self._shapes: dict[bytes, bytes] = {}

    def compact(self, values: dict[str, Any]) -> dict[str, Any]:
        """Replaces the address list of a JSON object, if it has one, with a CompactList."""
        if KEY not in values or type(items := values[KEY]) is not list:
            return values
        try:
            addresses = [item["addr"] for item in items]
        except (KeyError, TypeError):
            return values
        for item in items:
            del item["addr"]
        # Version 2 of marshal gives equal values equal bytes, even if they share objects.
        shape = marshal.dumps(items, 2)
        values[KEY] = CompactList(addresses, self._shapes.setdefault(shape, shape))
        return values
