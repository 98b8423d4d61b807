import socket

from ranklink import _native


def test_the_binding_lists_each_device_with_its_address(cables):
    ports = {port.device: port for port in _native.list_ports()}
    for cable in cables:
        for device, interface in zip(cable.devices, cable.interfaces, strict=True):
            assert ports[device].mtu == 4096
            assert {g.interface for g in ports[device].gids} == {socket.if_nametoindex(interface)}
