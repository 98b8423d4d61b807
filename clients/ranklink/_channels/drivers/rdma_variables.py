"""A rank's RDMA variables: ours, else HCCL's, else NCCL's.

NCCL's may be set for NCCL's sake alone, so one that cannot be used gives a note and no error.
"""

import re
from functools import partial
from typing import NamedTuple

from ranklink import nic_filter
from ranklink._base import checks
from ranklink._base.environment import first_set, variable
from ranklink.errors import InvalidArgument
from ranklink.nic_filter import NicFilter
from ranklink.v1.types_pb2 import RdmaOptions

# NCCL reads numbers with C's strtoll, in base 0.
_C_INTEGER = re.compile(r"([+-]?)(?:0[xX]([0-9a-fA-F]{1,32})|(0[0-7]{0,32})|([0-9]{1,32}))")
_NCCL_UNSET = -1
_MAX_GID_INDEX = 255
_PARTITION_BITS = 0x7FFF
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


class Settings(NamedTuple):
    queue_pairs: int
    traffic_class: int
    service_level: int
    timeout: int
    """A packet is sent again after 4.096 us times two to this power."""
    retry_count: int


# With 7 retries, Soft-RoCE never gives up.
DEFAULTS = Settings(queue_pairs=1, traffic_class=0, service_level=0, timeout=18, retry_count=6)
# The switches of an HCCL cluster give lossless service by this class and level.
HCCL_DEFAULTS = DEFAULTS._replace(traffic_class=132, service_level=4, timeout=20, retry_count=7)


class RdmaVariables:
    """Raises InvalidArgument if one of ours, or of HCCL's, is wrong."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        found = {
            "queue_pairs": nic_setting("QUEUE_PAIRS", "QPS_PER_CONNECTION", 1, 32),
            "traffic_class": self._number("TRAFFIC_CLASS", "TC", 0, 255),
            "service_level": self._number("SERVICE_LEVEL", "SL", 0, 15),
            # With 0, a NIC would never give up.
            "timeout": self._number("TIMEOUT", "TIMEOUT", 1, 31),
            "retry_count": self._number("RETRY_COUNT", "RETRY_CNT", 0, 7),
        }
        self.given = {name: value for name, value in found.items() if value is not None}
        """The fields of `Settings` that a variable sets."""
        self.partition_key = _partition_key()
        self.relaxed_ordering = _relaxed_ordering()
        self.options = RdmaOptions()
        """What the daemons need in order to pair the ports."""
        self._read_devices()
        self._read_gid_index()

    def _read_devices(self) -> None:
        if ours := first_set("RANKLINK_RDMA_DEVICES"):
            try:
                self.options.devices = str(NicFilter.parse(str(ours[1])))
            except ValueError:
                raise InvalidArgument.of("init", *ours, nic_filter.EXPECTED) from None
        elif text := variable("NCCL_IB_HCA"):
            if len(text) <= nic_filter.MAX_LENGTH and text.isprintable():
                self.options.devices, self.options.devices_from_nccl = text, True
            else:
                self._ignore("NCCL_IB_HCA", nic_filter.EXPECTED)

    def _read_gid_index(self) -> None:
        if ours := first_set("RANKLINK_RDMA_GID_INDEX", parse=int):
            self.options.gid_index = checks.integer("init", *ours, 0, _MAX_GID_INDEX)
        elif (index := self._nccl_number("NCCL_IB_GID_INDEX", 0, _MAX_GID_INDEX)) is not None:
            self.options.gid_index, self.options.gid_index_from_nccl = index, True

    def _number(self, ours: str, theirs: str, lowest: int, highest: int) -> int | None:
        number = nic_setting(ours, theirs, lowest, highest)
        return self._nccl_number(f"NCCL_IB_{theirs}", lowest, highest) if number is None else number

    def _nccl_number(self, name: str, lowest: int, highest: int) -> int | None:
        if not (text := variable(name)) or (number := _c_integer(text)) == _NCCL_UNSET:
            return None
        if number is not None and lowest <= number <= highest:
            return number
        self._ignore(name, f"a number from {lowest} to {highest}")
        return None

    def _ignore(self, name: str, expected: str) -> None:
        self.notes.append(f"{name} is {variable(name)[:80]!r}, and is ignored; expected {expected}")


def nic_setting(ours: str, hccl: str, lowest: int, highest: int) -> int | None:
    named = first_set(f"RANKLINK_RDMA_{ours}", f"HCCL_RDMA_{hccl}", parse=int)
    return checks.integer("init", *named, lowest, highest) if named else None


def _c_integer(text: str) -> int | None:
    if not (found := _C_INTEGER.match(text)):
        return None
    sign, *forms = found.groups()
    return next(
        int(sign + form, base) for form, base in zip(forms, (16, 8, 10), strict=True) if form
    )


def _partition_key() -> int:
    name = "RANKLINK_RDMA_PARTITION_KEY"
    if not (named := first_set(name, parse=partial(int, base=0))):
        return 0
    if isinstance(key := named[1], int) and 0 < key <= 0xFFFF and key & _PARTITION_BITS:
        return key
    expected = "a key from 0x0001 to 0xffff other than 0x8000, such as 0x8012"
    raise InvalidArgument.of("init", name, variable(name), expected)


def _relaxed_ordering() -> bool:
    name = "RANKLINK_RDMA_RELAXED_ORDERING"
    if (text := variable(name) or "0").lower() not in _SWITCH:
        raise InvalidArgument.of("init", name, text, "1 or 0")
    return _SWITCH[text.lower()]
