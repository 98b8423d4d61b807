"""The events that users see when a node's RDMA NICs change."""

from collections.abc import Iterator

from ranklink.errors import Cause
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Inventory, Nic


def between(before: Inventory, after: Inventory) -> Iterator[UserEvent]:
    """An event has a cause only if an active port was lost."""
    old, new = ({nic.name: nic for nic in each.nics} for each in (before, after))
    for name in old | new:
        if (was := old.get(name)) == (nic := new.get(name)):
            continue
        cause = Cause.LINK_DOWN if was and was.is_active and not (nic and nic.is_active) else ""
        if nic is None:
            yield UserEvent("nic_removed", f"RDMA port {name} is gone", cause=cause)
        else:
            on = f", on {', '.join(nic.addresses)}" if nic.addresses else ""
            message = f"RDMA port {name} is {nic.state}: MTU {nic.mtu}{on}"
            yield UserEvent(_kind(was, nic), message, cause=cause)


def _kind(was: Nic | None, nic: Nic) -> str:
    if was is None:
        return "nic_added"
    if was.is_active == nic.is_active:
        return "nic_changed"
    return "nic_up" if nic.is_active else "nic_down"
