"""The registry of transports. tests/toy proves a whole driver against the contract suite."""

import pytest

import ranklink
from ranklink._channels import drivers
from ranklink._channels.drivers.interface import Driver
from ranklink._config.options import resolve
from ranklink.v1.attach_pb2 import MakeQueues


class Pigeon(Driver):
    name = "pigeon"
    prepares_paths = True


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(
        drivers, "_registry", {n: drivers._registry[n] for n in drivers.names()[:3]}
    )


def test_a_transport_is_accepted_once_it_is_registered(monkeypatch):
    monkeypatch.setenv("RANKLINK_TRANSPORT", "Pigeon")
    with pytest.raises(ranklink.InvalidArgument, match=r"one of shm, tcp, rdma$"):
        resolve()
    drivers.register(Pigeon)
    assert resolve().transport == "pigeon"


def test_the_daemon_is_told_which_drivers_answer_make_queues():
    drivers.register(Pigeon)
    attach = drivers.advertise(drivers.load(), {})
    assert (attach.drives_rdma, attach.transports) == (True, ["pigeon"])
    orders = MakeQueues(), MakeQueues(transport="pigeon")
    assert [drivers.transport_of(order) for order in orders] == ["rdma", "pigeon"]


def test_a_name_has_one_driver():
    with pytest.raises(ValueError, match="'tcp' has a driver already"):
        drivers.register(type("Other", (Pigeon,), {"name": "tcp"}))
