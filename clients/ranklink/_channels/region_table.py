"""A rank's open regions, by name."""

from collections import Counter

from ranklink._base import checks
from ranklink._channels.end import Registration
from ranklink._device.stager import Stager
from ranklink._native import Memory
from ranklink._state.runtime import Runtime
from ranklink.errors import InvalidArgument

MAX_NAME_LENGTH = 254
_MAX_REGION_BYTES = 2**62


class RegionTable:
    def __init__(self, runtime: Runtime, stager: Stager) -> None:
        self._runtime = runtime
        self._stager = stager
        self._devices: Counter[object] = Counter()
        """How many open regions each device has."""
        self._regions: dict[str, Registration] = {}
        self.get = self._regions.get

    def register(self, buffer: object, name: str) -> Registration:
        self._check_name("register", name)
        return self._add("register", name, Memory.pin(buffer))

    def allocate(self, nbytes: int, name: str) -> Registration:
        self._check_name("allocate", name)
        nbytes = checks.integer("allocate", "nbytes", nbytes, 0, _MAX_REGION_BYTES)
        return self._add("allocate", name, Memory.allocate(nbytes))

    def _check_name(self, operation: str, name: str) -> None:
        self._runtime.check(operation)
        if checks.text(operation, "name", name, MAX_NAME_LENGTH) in self._regions:
            expected = "a name that no open region of this group has; close that one first"
            raise InvalidArgument.of(operation, "name", name, expected)

    def _add(self, operation: str, name: str, memory: Memory) -> Registration:
        with self._runtime.lock:
            self._check_name(operation, name)
            region = self._regions[name] = Registration(name, memory)
            self._count(region, +1)
        return region

    def _count(self, region: Registration, change: int) -> None:
        if region.device is not None:
            self._devices[region.device] += change
            self._stager.set_region_devices(+self._devices)

    def close(self, region: Registration) -> None:
        if self._regions.get(region.name) is region:
            del self._regions[region.name]
            self._count(region, -1)
        region.drop_memory()

    def close_all(self) -> None:
        for region in list(self._regions.values()):
            self.close(region)
