"""When a channel gets the transport and on which ports, and what users are told if it cannot."""

import asyncio
import json
import signal
import socket
from functools import partial

import pytest

import ranklink
from tests.devices.ascend import cann
from tests.devices.ascend.cann import WITH_CANN, WITH_OLD_CANN, WITHOUT_CANN, nic_bytes, nic_of
from tests.devices.ascend.test_transfers import MIB, swap
from tests.tools.daemons import cli, free_port
from tests.tools.inside import freeze, raises, thaw
from tests.tools.rail_tables import note_of
from tests.tools.ranks import Launcher, each

NEEDED = "CANN 9.1 or later"
UNUSABLE = {
    "libcann_hixl.so cannot be loaded": WITHOUT_CANN,
    "libcann_hixl.so is too old": WITH_OLD_CANN,
}


def ports_of(channel):
    listener = channel._end.info.paths[0].listener
    return listener.port, listener.nic_port


@pytest.fixture
def on_hosts(nodes, scratch):
    """Ranks with a rank table and without PyTorch."""
    table = cann.write_table(scratch / "table.json", 2, 2)
    launcher = Launcher(scratch, lambda: nodes, {"RANK_TABLE_FILE": table})
    yield launcher
    launcher.close()


@pytest.mark.parametrize("problem", UNUSABLE)
def test_a_rank_without_a_usable_cann_is_told_what_it_needs(on_hosts, problem):
    def rank():
        with ranklink.init() as group:
            if group.rank == 1:
                with raises(ranklink.Unavailable, problem, NEEDED):
                    ranklink.init(transport="ascend")
            with raises(ranklink.Unavailable, "rank 1's client", "libcann_hixl.so", NEEDED):
                group.create_channel(1 - group.rank, "t", transport="ascend")
            channel = group.create_channel(1 - group.rank, "u")
            group.barrier()
            return channel.transport, channel.device_path, note_of(channel)

    first = on_hosts.start(rank, ranks=[0], **WITH_CANN)
    second = on_hosts.start(rank, ranks=[1], job=first.name, **UNUSABLE[problem])
    for transport, device_path, note in first.results() + second.results():
        assert (transport, device_path) == ("tcp", "staged")
        assert "not Ascend NICs: rank 1's client does not drive" in note


def test_without_a_table_the_transport_is_passed_over_or_refused(on_hosts):
    def rank(group):
        with raises(ranklink.Unavailable, "rank 0 has no Ascend NIC in a rank table"):
            group.create_channel(1 - group.rank, "t", transport="ascend")
        channel = group.create_channel(1 - group.rank, "u")
        return channel.transport, note_of(channel)

    assert on_hosts(rank, RANK_TABLE_FILE="", **WITH_CANN) == [("tcp", "")] * 2


def test_an_encrypted_job_stages_its_tensors_over_tcp_and_says_why(launch):
    def rank(group):
        with raises(ranklink.Unavailable, "cannot use ascend", "no encryption"):
            group.create_channel(1 - group.rank, "t", transport="ascend")
        channel = group.create_channel(1 - group.rank, "u")
        swap(channel, group.rank, 0)
        assert "not Ascend NICs: it has no encryption" in note_of(channel)
        return channel.transport, channel.device_path, channel.encrypted

    assert launch(rank, RANKLINK_ENCRYPT=1) == [("tcp", "staged", True)] * 2


def test_host_traffic_starts_nothing_in_cann_and_asyncio_sees_the_path(on_hosts):
    async def main():
        async with ranklink.aio.init() as group:
            channel = await group.create_channel(1 - group.rank, "t")
            await (channel.recv if group.rank else channel.send)(bytearray(MIB))
            return channel.transport, channel.role, channel.device_path, cann.count("aclInit")

    assert on_hosts(lambda: asyncio.run(main()), **WITH_CANN) == [
        ("ascend", role, "direct", 0) for role in ("server", "client")
    ]


def test_reuse_indexes_get_ports_of_their_own_which_are_given_back(launch, daemon):
    """The ranks are on one node here, and have no hccn.conf."""

    def rank(group):
        create = partial(group.create_channel, 1 - group.rank, "t")
        channels = [create(reuse_index=index) for index in (0, 5)]
        for channel in channels:
            swap(channel, group.rank, 0)
        assert create(reuse_index=5).reused
        group.barrier()
        ports = list(map(ports_of, channels))
        for _ in range(8):
            channels[1].destroy()
            channels[1] = create(reuse_index=5)
            swap(channels[1], group.rank, 0)
        group.barrier()
        return ports, ports_of(channels[1]), nic_bytes()

    results = launch(rank, on=[daemon], table={"device_port": "17777"}, RANKLINK_HCCN_FILE="/none")
    assert len({port for ports, _, _ in results for port, _ in ports}) == 4
    for (first, second), last, moved in results:
        assert (first[1], second[1], moved) == (17777, second[0], 10 * MIB)
        assert last[0] > second[0] - 8


def test_two_jobs_share_the_npus_even_while_a_restarted_daemon_knows_only_one(
    launch, start_nodes, flags
):
    highest = free_port()
    nodes = start_nodes(2, f"--port-range={highest - 50}-{highest}")

    def rank(group, name):
        channel = group.create_channel(1 - group.rank, "t")
        swap(channel, group.rank, 0)
        flags.set(f"{name}-{group.rank}")
        flags.wait("end")
        swap(channel, group.rank, 2)
        return ports_of(channel), nic_bytes(), note_of(channel)

    def start(name):
        job = launch.start(lambda g: rank(g, name), on=nodes, table={"device_port": "16666"})
        job.wait_for(flags, *each(name, (0, 1)))
        return job

    # Another program has the port that the daemon plans first.
    with socket.create_server((nodes[0].address.partition(":")[0], highest)):
        jobs = [start("a"), start("b")]
        frozen = [rank.pid for job in jobs for rank in job.ranks]
        for pid in frozen:
            freeze(pid)
        for node in nodes:
            node.stop(signal.SIGKILL)
            node.start()
        jobs.append(start("c"))
        for pid in frozen:
            thaw(pid)
        flags.set("end")
        results = [job.results() for job in jobs]
    for on_npu in zip(*results, strict=True):
        host_ports, nic_ports = zip(*(ports for ports, _, _ in on_npu), strict=True)
        assert len(set(host_ports)) == len(set(nic_ports)) == 3
        assert nic_ports[0] == 16666
        assert [rest for _, *rest in on_npu] == [[2 * MIB, ""]] * 3


@pytest.fixture
def npu_host(scratch):
    file = scratch / "hccn.conf"
    file.write_bytes(f"\ufeffaddress_0 = {nic_of(0)} \r\nnetmask_0=1\r\naddress_9=x\r\n".encode())
    return {"RANKLINK_HCCN_FILE": str(file)}


def findings(daemon, environment):
    environment = {name: str(value) for name, value in environment.items()}
    done = cli("doctor", "--json", f"--run-dir={daemon.run_dir}", env=environment, prefix=["env"])
    listed = json.loads(done.stdout)["findings"]
    return {f["code"]: f"{f['text']}; {f['fix']}" for f in listed if f["code"].startswith("ascend")}


def test_doctor_checks_cann_and_the_nics(daemon, npu_host):
    assert list(findings(daemon, {"RANKLINK_HCCN_FILE": "/none"})) == ["ascend.none"]
    for problem, environment in UNUSABLE.items():
        text = findings(daemon, npu_host | environment)["ascend.unavailable"]
        assert problem in text
        assert NEEDED in text
    allocator = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True", "ASCEND_HOME_PATH": ""}
    found = findings(daemon, npu_host | WITH_CANN | allocator)
    assert f"NPU 0 has a NIC at {nic_of(0)}" in found.pop("ascend.ok")
    assert "hccn_tool -i 1" in found.pop("ascend.no_address")
    assert list(found) == ["ascend.no_home", "ascend.expandable"]


def test_nics_lists_the_npus(daemon, npu_host):
    nics = partial(cli, "nics", f"--run-dir={daemon.run_dir}", env=npu_host)
    assert json.loads(nics("--json").stdout)["npus"] == [{"physical_id": 0, "address": nic_of(0)}]
    assert nics().stdout.split()[-4:] == ["NPU", "ADDRESS", "0", nic_of(0)]
