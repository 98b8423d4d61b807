"""Keeps a large version 2.0 table small while it is parsed.

Such a table has most of a million address entries, which but for the address itself come in a few
shapes. Each list of them is folded into its addresses and one shared copy of the rest.
"""

import marshal
from typing import Any

KEY = "rank_addr_list"


class Folded:
    __slots__ = ("addresses", "shape")

    def __init__(self, addresses: list[Any], shape: bytes) -> None:
        self.addresses, self.shape = addresses, shape

    def unfold(self) -> list[dict[str, Any]]:
        items = zip(marshal.loads(self.shape), self.addresses, strict=True)
        return [item | {"addr": address} for item, address in items]

    def __repr__(self) -> str:
        return "[...]"


class Folder:
    def __init__(self) -> None:
        self._shapes: dict[bytes, bytes] = {}

    def fold(self, values: dict[str, Any]) -> dict[str, Any]:
        """Changes a JSON object in place, if it has a list that can be folded."""
        if KEY not in values or type(items := values[KEY]) is not list:
            return values
        try:
            addresses = [item["addr"] for item in items]
        except (KeyError, TypeError):
            return values
        for item in items:
            del item["addr"]
        # Version 2 writes equal values alike, whichever objects they share.
        shape = marshal.dumps(items, 2)
        values[KEY] = Folded(addresses, self._shapes.setdefault(shape, shape))
        return values
