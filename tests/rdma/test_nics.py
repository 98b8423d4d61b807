"""The daemon's inventory of NICs, and what `doctor` makes of them."""

import json

from tests.tools.daemons import cli, eventually, free_port, watching
from tests.tools.doctor import doctor, faults, said
from tests.tools.probes import Probes, check
from tests.tools.soft_roce import run


def test_a_daemon_lists_only_what_its_addresses_cover(nodes, daemon):
    (nic,) = nodes[1].report("nics")["nics"]
    gids = nic.pop("gids")
    assert nic == {
        "device": "rxe1",
        "port": 1,
        "state": "active",
        "link_layer": "ethernet",
        "mtu": 4096,
        "speed": 10000,
        "numa_node": None,
        "lid": 0,
        "manager_lid": 0,
        "addresses": ["192.0.2.2"],
    }
    expected = {"index": 1, "type": "roce_v2", "text": "::ffff:192.0.2.2", "address": "192.0.2.2"}
    assert expected in gids
    row = cli("nics", "--run-dir", nodes[1].run_dir).stdout.splitlines()[1]
    assert " ".join(row.split()) == "rxe1:1 active ethernet 4096 10 - - 192.0.2.2"
    assert "listen addresses cover no RDMA device" in daemon.report("nics")["absence"]


def test_a_port_is_followed_from_its_arrival_to_its_removal(make_daemon, key_file):
    def hear(kind):
        events = (json.loads(line) for line in reader.stdout)
        return next(e for e in events if e["kind"] == kind and "late0:1" in e["message"])

    def states():
        return {nic["device"]: nic["state"] for nic in daemon.status()["nics"]}

    probes = Probes()
    listen = [f"0.0.0.0:{free_port()}"]
    daemon = make_daemon(f"--key-file={key_file}", *probes.flags, listen=listen).start()
    run("link add late-a type veth peer name late-b", "link set late-a up")
    try:
        with watching(daemon, "--json") as reader:
            run("link add late0 type rxe netdev late-a", tool="rdma")
            hear("nic_added")
            assert states().items() >= {"rxe0": "active", "rxe1": "active", "late0": "down"}.items()
            eventually(lambda: probes.value("rdma_ports", state="spare") == 1)
            assert probes.get("/healthz") == (200, "ok\n")

            run("link set late-b up")
            hear("nic_up")
            run("address add 10.79.0.1/24 dev late-a")
            eventually(lambda: "10.79.0.1" in hear("nic_changed")["message"])
            run("link set late-b down")
            assert hear("nic_down")["cause"] == "link_down"
            warning = "RDMA ports are down: late0:1"
            assert daemon.report("health") == {
                "healthy": True,
                "problems": [],
                "warnings": [warning],
            }
            assert probes.get("/readyz") == (200, f"ok\nwarning: {warning}\n")
            with probes.grpc() as channel:
                assert check(channel) == "SERVING"
            eventually(lambda: probes.value("rdma_ports", state="down") == 1)

            run("link set late-b up")
            hear("nic_up")
            run("link delete late0", tool="rdma")
            hear("nic_removed")
            assert "late0" not in states()
            eventually(lambda: probes.value("rdma_port_failures_total") == 2)
            assert probes.get("/healthz") == (200, "ok\n")
    finally:
        run("link delete late-a")


def test_doctor_finds_what_would_fail_a_rank(nodes, cables):
    with cables[1].down(0):
        old_and_limited = ["setarch", "--uname-2.6", "prlimit", "--memlock=65536"]
        found = doctor(nodes[0].run_dir, prefix=old_and_limited)
    assert faults(found) == {"memlock.low"}
    assert "rxe0 port 1 is active: Ethernet, MTU 4096, 10 Gbit/s" in said(found, "rdma.ok")
    assert "rxe2 port 1 is down" in said(found, "rdma.down")
    assert "RDMAV_FORK_SAFE=1" in said(found, "fork.unsafe")
    assert "rdma.unserved" not in found
