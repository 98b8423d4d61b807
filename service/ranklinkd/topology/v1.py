"""Rank table version 1.0: a list of servers, each with a list of devices."""

from collections.abc import Iterator
from typing import Any

from ranklinkd.topology.fields import (
    Addresses,
    FilledList,
    Identifier,
    Integer,
    OptionalAddress,
    OptionalInteger,
    OptionalPort,
    Record,
    invalid,
)
from ranklinkd.topology.table import Device, RankTable, Server


class _Device(Record):
    rank_id: Integer
    device_id: Integer
    device_ip: Addresses = ()
    device_port: OptionalPort = None
    host_port: OptionalPort = None


class _Server(Record):
    server_id: Identifier
    host_ip: OptionalAddress = None
    device: FilledList[_Device]


class _Table(Record):
    server_count: OptionalInteger = None
    server_list: FilledList[_Server]


def read(document: dict[str, Any]) -> RankTable:
    table = _Table.read(document)
    servers = table.server_list
    if table.server_count not in (None, len(servers)):
        expected = f"{len(servers)}, the length of server_list"
        raise invalid("server_count", table.server_count, expected)
    _check_ids(servers)
    _check_ranks(servers)
    _check_addresses(servers)
    return RankTable("1.0", tuple(map(_to_model, servers)))


def _check_ids(servers: list[_Server]) -> None:
    owners: dict[str, int] = {}
    for index, server in enumerate(servers):
        owner = owners.setdefault(server.server_id, index)
        if owner != index:
            expected = f"a unique id, but server_list[{owner}] has it too"
            raise invalid(f"server_list[{index}].server_id", server.server_id, expected)


def _check_ranks(servers: list[_Server]) -> None:
    size = sum(len(server.device) for server in servers)
    present = {device.rank_id for server in servers for device in server.device}
    absent = next((rank for rank in range(size) if rank not in present), None)
    if absent is None:
        return
    # With a rank absent, some entry must be a repeat or out of range.
    expected = f"each of the ranks 0 to {size - 1} once, but rank {absent} is missing"
    seen: dict[int, str] = {}
    for _, path, device in _devices(servers):
        rank = device.rank_id
        if rank in seen:
            raise invalid(f"{path}.rank_id", rank, f"{expected} and {seen[rank]} has {rank} too")
        if rank >= size:
            raise invalid(f"{path}.rank_id", rank, expected)
        seen[rank] = path


def _check_addresses(servers: list[_Server]) -> None:
    """Ranks on one server may share an address; two servers may not."""
    owners: dict[str, tuple[_Server, str]] = {}
    for server, path, device in _devices(servers):
        for address in device.device_ip:
            owner, first = owners.setdefault(address, (server, path))
            if owner is not server:
                expected = f"an address of this server alone, but {first} has it too"
                raise invalid(f"{path}.device_ip", address, expected)


def _devices(servers: list[_Server]) -> Iterator[tuple[_Server, str, _Device]]:
    """Every device, with its server and its JSON path."""
    for index, server in enumerate(servers):
        for slot, device in enumerate(server.device):
            yield server, f"server_list[{index}].device[{slot}]", device


def _to_model(server: _Server) -> Server:
    devices = (
        Device(
            rank=device.rank_id,
            id=device.device_id,
            addresses=device.device_ip,
            device_port=device.device_port,
            host_port=device.host_port,
        )
        for device in sorted(server.device, key=lambda device: device.rank_id)
    )
    return Server(id=server.server_id, host_ip=server.host_ip, devices=tuple(devices))
