"""NCCL's variables, lists of devices, and what a rank tells its daemon about NICs."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklink._channels.drivers.nic_affinity import nearest_devices
from ranklink._channels.drivers.rdma import Rdma
from ranklink._channels.drivers.rdma_variables import DEFAULTS, RdmaVariables
from ranklink.nic_filter import NicFilter
from ranklink.v1.attach_pb2 import MakeQueues
from ranklink.v1.job_pb2 import JoinRequest
from ranklink.v1.types_pb2 import GidSlot, Path

PORTS = "mlx5_1:1", "mlx5_1:2", "mlx5_10:1", "hns_0:1"


@pytest.fixture
def joined(monkeypatch):
    def join(rank_table=b"", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        driver, request = Rdma(), JoinRequest(rank_table=rank_table)
        driver.on_join(request)
        return driver, request.rdma

    return join


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("=mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,,hns_0,", "mlx5_1:2 hns_0:1"),
        ("^mlx5_1", "hns_0:1"),
        ("^=mlx5_1:1", "mlx5_1:2 mlx5_10:1 hns_0:1"),
    ],
)
def test_a_list_means_what_it_does_to_nccl(text, expected):
    listed = NicFilter.parse_as_nccl(text)
    assert [p for p in PORTS if listed.allows(p[:-2], int(p[-1]))] == expected.split()
    assert NicFilter.parse(" ".join(text.partition(",")) + "\r") == listed


@pytest.mark.parametrize("text", ["^", "=^a", "a,^b", "a b", "a:0", "a:1:2", '"a"', "a" * 1025])
def test_our_lists_refuse_what_nccl_would_misread(text):
    with pytest.raises(ValueError, match="joined by commas"):
        NicFilter.parse(text)


@settings(derandomize=True, max_examples=200)
@given(st.text("ab1:,^= -", max_size=10))
def test_a_list_that_we_accept_is_read_alike_by_the_daemon(text):
    NicFilter.parse_as_nccl(text)
    try:
        listed = NicFilter.parse(text)
    except ValueError:
        return
    assert NicFilter.parse_as_nccl(str(listed)) == listed


def test_a_rank_table_brings_hccls_defaults_and_each_variable_beats_the_next(joined):
    assert joined()[0].settings == (1, 0, 0, 18, 6)
    assert joined(b"{}")[0].settings == (1, 132, 4, 20, 7)
    nccl = {"TC": "0x6a", "SL": "010", "TIMEOUT": " 22 s", "RETRY_CNT": "5"}
    driver, _ = joined(b"{}", **{f"NCCL_IB_{name}": value for name, value in nccl.items()})
    assert driver.settings == (1, 106, 8, 22, 5)
    driver, _ = joined(HCCL_RDMA_TC="4", HCCL_RDMA_SL="1", RANKLINK_RDMA_SERVICE_LEVEL="0")
    assert driver.settings == (1, 4, 0, 22, 5)


def test_nccls_bad_values_are_ignored_with_a_note(joined):
    driver, options = joined(NCCL_IB_TC="-1", NCCL_IB_SL="high", NCCL_IB_GID_INDEX="256")
    assert (driver.settings, options.HasField("gid_index")) == (DEFAULTS, False)
    assert [note.split()[0] for note in RdmaVariables().notes] == [
        "NCCL_IB_SL",
        "NCCL_IB_GID_INDEX",
    ]


def test_the_daemon_hears_whose_wishes_they_are(joined):
    def said(options):
        whose = options.devices_from_nccl, options.gid_index_from_nccl
        return options.devices, options.gid_index, *whose

    assert said(joined(NCCL_IB_HCA="^a", NCCL_IB_GID_INDEX="3")[1]) == ("^a", 3, True, True)
    _, options = joined(RANKLINK_RDMA_DEVICES=" = b , c", RANKLINK_RDMA_GID_INDEX="0")
    assert said(options) == ("=b,c", 0, False, False)


def test_a_rank_refuses_a_port_that_a_daemon_of_the_first_release_proposes(joined):
    driver, _ = joined(RANKLINK_RDMA_DEVICES="^storage")
    (answer,), _ = driver.prepare_paths(
        MakeQueues(paths=[Path(nic=GidSlot(device="storage0", port=1))])
    )
    assert answer.refusal == "RANKLINK_RDMA_DEVICES leaves out storage0:1"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The files of a host with two NUMA nodes, a NIC on each of three PCI switches, and GPUs."""
    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "MPI_LOCALRANKID"):
        monkeypatch.delenv(name, raising=False)

    def add(link, switch, cpus):
        device = tmp_path / "sys/devices" / switch / link.replace("/", "-")
        device.mkdir(parents=True)
        (device / "local_cpulist").write_text(f"{cpus}\n")
        (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / link).symlink_to(device)

    for n, place in enumerate([("a/0", "0-3,8"), ("a/1", "0-3,8"), ("b/0", "4-7")]):
        add(f"sys/class/infiniband/nic{n}/device", *place)
        add(f"sys/bus/pci/devices/0000:0{n}:00.0", *place)
        (gpu := tmp_path / f"proc/driver/nvidia/gpus/0000:0{n}:00.0").mkdir(parents=True)
        (gpu / "information").write_text(f"GPU UUID: \t GPU-{n}abc\n")
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "cpus", "expected"),
    [
        ({}, {1, 8}, ["nic0", "nic1"]),
        ({}, {3, 4}, []),
        ({"LOCAL_RANK": "1"}, {4}, ["nic1"]),
        ({"SLURM_LOCALID": "0", "CUDA_VISIBLE_DEVICES": "2,0"}, {0}, ["nic2"]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1a"}, {4}, ["nic1"]),
        ({"LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "-1"}, {4}, ["nic2"]),
    ],
)
def test_the_nearest_nics_are_the_gpus_else_the_cpus(
    machine, monkeypatch, variables, cpus, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert nearest_devices(machine) == expected
