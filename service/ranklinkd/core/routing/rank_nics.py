"""The RDMA ports of its node that one rank may use."""

from ranklink.nic_filter import NicFilter
from ranklinkd.core.records.values import RdmaAddress, RdmaOptions, Roster


def port_of(address: RdmaAddress) -> tuple[str, int]:
    return address.nic.device, address.nic.port


class RankNics:
    def __init__(self, roster: Roster, rank: int, *, honours_nccl: bool) -> None:
        self._site, self.member = roster.site_of(rank), roster.members[rank]
        self._rank, self._options = rank, self.member.rdma or RdmaOptions()
        self.node = self._site.node
        self.ports = {each.address: each for each in self._site.rdma}
        self.excluded: dict[str, str] = {}
        """Why each of the node's other RDMA addresses is left out."""
        self.remarks: list[str] = []
        """On NCCL's variables that are ignored."""
        self.networks = {
            endpoint.address: subnet.network
            for endpoint, subnet in zip(self._site.endpoints, self._site.subnets, strict=False)
        }
        if self._options.devices and (honours_nccl or not self._options.devices_from_nccl):
            self._keep_devices()
        if self._options.gid_index is not None:
            if not self._options.gid_index_from_nccl:
                self._keep_gid_index()
            elif honours_nccl:
                self._prefer_gid_index()

    def backups(self, address: str) -> tuple[str, ...]:
        found = (each for each in self.member.interfaces if each.endpoint.address == address)
        return next((each.backups for each in found if each.backups), ())

    def spare(self, taken: list[str]) -> list[RdmaAddress]:
        """Of the ports that have none of these addresses, and that its address filter allows."""
        used = {port_of(self.ports[address]) for address in taken}
        hosts = () if self._options.ignores_hosts else self.member.hosts
        return [
            each
            for each in self.ports.values()
            if port_of(each) not in used and (each.prefix or not hosts or each.address in hosts)
        ]

    def node_has(self, address: str) -> bool:
        return address in self.networks or address in self.ports or address in self.excluded

    def is_near(self, address: str) -> bool:
        return self.ports[address].nic.device in self._options.nearest

    def _keep_devices(self) -> None:
        options = self._options
        devices = NicFilter.parse_as_nccl(options.devices)
        others = [each for each in self.ports.values() if not devices.allows(*port_of(each))]
        name = "NCCL_IB_HCA" if options.devices_from_nccl else "RANKLINK_RDMA_DEVICES"
        # A list of other hardware's names says nothing about these ports, but an exclusion does.
        if options.devices_from_nccl and not devices.excludes and len(others) == len(self.ports):
            self._ignore(name, f"it matches no active port of node {self.node}")
        else:
            self._exclude(others, name)

    def _keep_gid_index(self) -> None:
        self._exclude(self._with_other_gids(), "RANKLINK_RDMA_GID_INDEX")

    def _prefer_gid_index(self) -> None:
        """A port that lacks the index keeps its addresses, and so does a rank table."""
        others = self._with_other_gids()
        served = {port_of(each) for each in self.ports.values() if each not in others}
        tabled = {
            a for each in self.member.interfaces for a in (each.endpoint.address, *each.backups)
        }
        needless = [each for each in others if port_of(each) in served]
        self._exclude(
            [each for each in needless if each.address not in tabled], "NCCL_IB_GID_INDEX"
        )
        if lacking := dict.fromkeys(each.nic.device for each in others if each not in needless):
            why = f"it is no RoCE v2 address that the daemon serves on {', '.join(lacking)}"
            self._ignore("NCCL_IB_GID_INDEX", why)

    def _with_other_gids(self) -> list[RdmaAddress]:
        """An InfiniBand port has the same peers with any GID, so there the rank picks its own."""
        index = self._options.gid_index
        return [e for e in self.ports.values() if not e.prefix and e.nic.gid_index != index]

    def _exclude(self, addresses: list[RdmaAddress], variable: str) -> None:
        for each in addresses:
            del self.ports[each.address]
            self.excluded[each.address] = (
                f"rank {self._rank}'s {variable} leaves out {each.address} on {each.nic.device}"
            )

    def _ignore(self, variable: str, why: str) -> None:
        self.remarks.append(f"rank {self._rank}'s {variable} is ignored: {why}")
