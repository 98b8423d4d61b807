"""The transports' drivers, one in each module, and their registry.

No code outside this package names a transport. To add one, implement `Driver` and `register` it.
The daemon chooses each channel's transport, and the channel then uses the driver of that name.
"""

from collections.abc import Mapping

from ranklink import tls
from ranklink._base import checks
from ranklink._channels.drivers.ascend import Ascend
from ranklink._channels.drivers.interface import Driver
from ranklink._channels.drivers.rdma import Rdma
from ranklink._channels.drivers.shm import Shm
from ranklink._channels.drivers.tcp import Tcp
from ranklink.errors import Unavailable
from ranklink.v1.attach_pb2 import Attach, MakeQueues
from ranklink.v1.types_pb2 import Channel

ON_EVERY_HOST = (Shm.name, Tcp.name)

_registry: dict[str, type[Driver]] = {}


def register(driver: type[Driver]) -> None:
    """Makes a transport available to every later `init`."""
    if _registry.setdefault(driver.name, driver) is not driver:
        raise ValueError(f"the transport {driver.name!r} has a driver already")


def names() -> tuple[str, ...]:
    return tuple(_registry)


def check_name(operation: str, parameter: str, value: object) -> str:
    """Returns a transport's name, or "" if the daemon is to choose."""
    return "" if value is None else checks.choice(operation, parameter, value, names())


def load(required: str = "", *, encrypt: bool = False) -> dict[str, Driver]:
    """One rank's drivers. Raises if a driver's settings are wrong, or `required` cannot work."""
    loaded = {name: driver() for name, driver in _registry.items()}
    if encrypt and (obstacle := tls.obstacle()):
        raise Unavailable(f"init: encryption is asked for, but {obstacle}")
    if encrypt and required and not (loaded[required].encrypts or loaded[required].is_local):
        raise Unavailable(
            f"init: encryption is asked for, but the transport {required} has none; "
            "leave the choice of transport to the daemon"
        )
    if required and (obstacle := loaded[required].obstacle):
        raise Unavailable(f"init: the transport {required} cannot be used: {obstacle}")
    return loaded


def advertise(drivers: Mapping[str, Driver], labels: Mapping[str, str]) -> Attach:
    """Tells the daemon which drivers answer MakeQueues. RDMA has a field of its own."""
    answering = [
        name for name, each in drivers.items() if each.prepares_paths and not each.obstacle
    ]
    others = [name for name in answering if name != Rdma.name]
    return Attach(
        drives_rdma=Rdma.name in answering,
        transports=others,
        heals=True,
        can_encrypt=tls.is_installed(),
        labels=labels,
    )


def transport_of(request: MakeQueues) -> str:
    return request.transport or Rdma.name


def display_name(channel: Channel) -> str:
    """A channel's transport as reports show it. The daemon may know more transports than this."""
    driver = _registry.get(channel.transport)
    return driver.display_name(channel) if driver else channel.transport


register(Shm)
register(Tcp)
register(Rdma)
register(Ascend)
