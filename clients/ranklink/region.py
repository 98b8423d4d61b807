"""Named memory that peers can put to and get from."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from ranklink._async.steps import run
from ranklink._channels.end import Registration
from ranklink._lifecycle.member import Member
from ranklink.errors import InvalidArgument, StaleHandle

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class BaseRegion:
    def __init__(self, member: Member, registration: Registration) -> None:
        self._member = member
        self._registration = registration
        self.name = registration.name
        self.nbytes = registration.nbytes
        self.location = "host" if registration.device is None else "device"
        """`host` or `device`."""

    def array(self, dtype: "DTypeLike" = "uint8") -> "NDArray[Any]":
        """Returns a flat NumPy view of host memory. The view outlives the region."""
        import numpy as np  # Imported here, so that the daemon and the CLI start without it.

        memory: Any = self._registration.live_memory("array")
        if self.location == "device":
            raise InvalidArgument(
                f"array: region {self.name!r} is on {self._registration.device}, which NumPy "
                "cannot read; use the tensor that was registered"
            )
        try:
            return np.frombuffer(memory, dtype)
        except (TypeError, ValueError):
            expected = f"a NumPy dtype of numbers whose size divides {self.nbytes} bytes"
            raise InvalidArgument.of("array", "dtype", dtype, expected) from None

    def __repr__(self) -> str:
        return f"<Region {self.name!r}, {self.nbytes} bytes>"


class Region(BaseRegion):
    """Memory that peers can put to and get from, with `name`, `nbytes` and `location`.

    `Group.register` and `Group.allocate` make one. It lasts until it or its group is closed.
    `with` closes it; dropping the handle does not.
    """

    def close(self, *, timeout: float | None = None) -> None:
        """Withdraws the region from every channel. Once this returns, no peer's write lands in it.

        If a peer is frozen in the middle of a copy, it raises `Timeout`. The memory is then kept
        alive and may still change; call it again.
        """
        run(self._member.publisher.close(self._registration, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def registration_of(member: Member, operation: str, parameter: str, given: object) -> Registration:
    if not isinstance(given, BaseRegion):
        expected = "a Region, from group.register() or group.allocate()"
        raise InvalidArgument.of(operation, parameter, type(given), expected)
    if given._member is member:
        return given._registration
    if given._member.runtime.is_closed:
        raise StaleHandle(f"{operation}: region {given.name!r} belongs to a group that is closed")
    raise InvalidArgument.of(operation, parameter, given, "a region of this group")


def listed(operation: str, parameter: str, given: object) -> list[object]:
    """One region or name stands for a list of one."""
    if isinstance(given, BaseRegion | str):
        return [given]
    if not isinstance(given, Iterable):
        raise InvalidArgument.of(operation, parameter, given, "a list of regions")
    return list(given)


def open_registrations(
    member: Member, operation: str, parameter: str, given: object
) -> list[Registration]:
    if isinstance(given, tuple) and not given:
        return []
    regions = [
        registration_of(member, operation, f"an entry of {parameter}", region)
        for region in listed(operation, parameter, given)
    ]
    for region in regions:
        region.live_memory(operation)
    return regions
