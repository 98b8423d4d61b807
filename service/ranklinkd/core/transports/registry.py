"""The transports that the daemon can set up."""

from ranklinkd.core.transports.ascend import Ascend
from ranklinkd.core.transports.driver import Driver
from ranklinkd.core.transports.rdma import Rdma
from ranklinkd.core.transports.shm import Shm
from ranklinkd.core.transports.tcp import Tcp

DRIVERS: dict[str, Driver] = {}


def register(driver: Driver) -> None:
    DRIVERS[driver.name] = driver


register(Shm())
register(Tcp())
register(Rdma())
register(Ascend())
