import os
import re
import signal
import socket
import struct

import grpc
import pytest
import yaml

import ranklink
from docs.generate import on_page_markdown
from ranklink._linux import memfd_create
from ranklink.v1 import attach_pb2, job_pb2
from tests.tools.daemons import Daemon, eventually, free_port
from tests.tools.inside import raises
from tests.tools.paths import ROOT
from tests.tools.probes import Probes
from tests.tools.ranks import each
from tests.tools.raw_rank import RawRank

ALERTS = ROOT / "deploy/alerts.yml"


@pytest.fixture(scope="module")
def metered(session_scratch):
    probes = Probes()
    daemon = Daemon(session_scratch / "metered", *probes.flags).start()
    yield daemon, probes
    daemon.stop()


def reaches(probes, expected, name, **labels):
    eventually(lambda: probes.value(name, **labels) == expected)


def test_metrics_follow_a_job_across_two_nodes(make_daemon, key_file, launch, flags):
    probes, port = Probes(), free_port()
    nodes = [
        make_daemon(f"--key-file={key_file}", *extra, listen=[f"127.0.0.{n + 2}:{port}"])
        for n, extra in enumerate((probes.flags, ()))
    ]
    for node in [node.start(wait=False) for node in nodes]:
        node.wait_ready()
    series = {(sample.name, *sample.labels.items()) for sample in probes.samples()}

    def rank(group):
        channel = group.create_channel(1 - group.rank, "private-tag")
        assert group.create_channel(1 - group.rank, "private-tag").reused
        if group.rank == 1:
            channel.recv(bytearray(1000))
            channel.send(bytes(30))
            flags.set("moved-1")
            signal.pause()
        channel.send(bytes(1000))
        channel.recv(bytearray(30))
        with raises(ranklink.Timeout, cause="not_calling"):
            group.create_channel(1, "unanswered", timeout=0.1)
        with raises(ranklink.Timeout, cause="not_calling"):
            channel.wait(0, timeout=0.1)
        flags.set("moved-0")
        with raises(ranklink.PeerLost):
            group.create_channel(1, "waiting")

    job = launch.start(rank, on=nodes)
    job.wait_for(flags, *each("moved", range(2)))
    reaches(probes, 1, "channels", state="waiting")
    for name, labels in (
        ("jobs", {"state": "running"}),
        ("ranks", {"state": "running"}),
        ("links", {"state": "up"}),
        ("channels", {"transport": "tcp", "state": "ready"}),
        ("channels_created_total", {"transport": "tcp"}),
        ("setup_seconds_count", {"call": "join"}),
        ("setup_seconds_count", {"call": "create_channels"}),
        ("failures_total", {"kind": "call", "cause": "not_calling"}),
        ("failures_total", {"kind": "wait", "cause": "not_calling"}),
    ):
        assert probes.value(name, **labels) == 1, (name, labels)
    assert probes.value("channels_reused_total", transport="tcp") == 1
    nodes[1].stop()
    reaches(probes, 1, "links", state="down")
    nodes[1].start()
    job.ranks[1].kill()
    job.results()
    for name in ("jobs", "ranks", "channels"):
        reaches(probes, 0, name)
    assert probes.value("failures_total", kind="rank", cause="died") == 1
    assert probes.value("transfer_bytes_total", direction="out") == 1000
    assert probes.value("transfer_bytes_total", direction="in") == 30
    assert {(sample.name, *sample.labels.items()) for sample in probes.samples()} == series


def test_a_hostile_rank_cannot_spoil_the_metrics(metered):
    daemon, probes = metered
    page = memfd_create("page")

    def show(operations, bytes_out):
        os.pwrite(page, struct.pack("<I4x5Q", 1, operations, 0, bytes_out, 0, 0).ljust(8192), 0)

    with RawRank(daemon.run_dir) as rank:
        rank.attach()
        show(1000, 5000)
        packet = attach_pb2.FromRank(page=attach_pb2.Page()).SerializeToString()
        socket.send_fds(rank.socket, [packet], [page])
        rank.join("hostile", 0, 1)
        # What the page held at first was moved under an earlier daemon.
        show(1001, 5100)
        reaches(probes, 100, "transfer_bytes_total")
        show(1002, 0)
        reaches(probes, 2, "operations_total")
        show(1003, 2**64 - 1)
        fault = {"type": "PeerLost", "cause": 'my "own"\ncause', "ranks": [0]}
        rank.jobs.Leave(job_pb2.LeaveRequest(lease=rank.lease, fault=fault))
        reaches(probes, 1, "failures_total", cause="other")
        os.ftruncate(page, 3)
        assert probes.value("transfer_bytes_total") == 100
    os.close(page)
    assert probes.value("transfer_bytes_total") == 100
    assert not re.search("hostile|own", probes.get("/metrics")[1].replace("down", ""))


def test_each_refused_call_counts_once_wherever_it_is_refused(metered):
    daemon, probes = metered
    with RawRank(daemon.run_dir) as rank:
        rank.attach()
        with raises(grpc.RpcError, "is not a ranklink.v1.JoinRequest"):
            rank.api.unary_unary("/ranklink.v1.JobService/Join")(b"\xff" * 9)
        with raises(grpc.RpcError, "timeout"):
            rank.join("refused", 0, 1, timeout=-1)
        with raises(grpc.RpcError, "rank"):
            rank.join("refused", 7, 1)
    reaches(probes, 3, "failures_total", kind="call", cause="invalid")


def test_alerts_and_docs_name_what_is_served(metered):
    _, probes = metered
    samples = probes.samples()
    manual = on_page_markdown((ROOT / "docs/guides/monitoring.md").read_text())
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert f"`{rule['alert']}`" in manual
        assert f"alertname: {rule['alert']}\n" in ALERTS.with_name("alerts_test.yml").read_text()
        for name, selector in re.findall(r"(ranklink_\w+)(\{.*?\})?", rule["expr"]):
            labels = set(re.findall(r'(\w+)="(.*?)"', selector))
            assert any(s.name == name and labels <= s.labels.items() for s in samples), rule
    served = re.findall(r"# TYPE (\w+)", probes.get("/metrics")[1])
    assert set(served) == set(re.findall(r"`((?:ranklink|process)_\w+)`", manual))


def test_the_process_metrics_have_their_standard_names_too(metered):
    values = {sample.name: sample.value for sample in metered[1].samples()}
    for name in ("process_start_time_seconds", "process_max_fds"):
        assert values[name] == values[f"ranklink_{name}"] > 0
    assert values["process_resident_memory_bytes"] > 0
