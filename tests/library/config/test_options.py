import math
import os
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranklink import InvalidArgument
from ranklink._config import table_files
from ranklink._config.launcher_variables import first_host
from ranklink._config.options import resolve

SBATCH = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}
SRUN = SBATCH | {
    "SLURM_PROCID": 3,
    "SLURM_STEP_ID": 2,
    "SLURM_STEP_NUM_TASKS": 4,
    "SLURM_STEP_NUM_NODES": 2,
    "SLURM_STEP_NODELIST": "n[08-09]",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": 1,
    "OMPI_COMM_WORLD_SIZE": 6,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 3,
    "PMIX_NAMESPACE": "p@1",
}
TORCHRUN = {
    "RANK": 9,
    "WORLD_SIZE": 16,
    "GROUP_WORLD_SIZE": 2,
    "MASTER_ADDR": "m",
    "MASTER_PORT": 29500,
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": 0,
}


def options(variables, **arguments):
    with patch.dict(os.environ, {k: str(v) for k, v in variables.items()}, clear=True):
        return resolve(**arguments)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SBATCH, (0, 1, "default", "")),
        (SRUN | {"SLURM_STEP_ID": 4294967290}, (0, 1, "default", "")),
        (SRUN, (3, 4, "slurm-7.2", "n08")),
        (SRUN | {"PMI_RANK": 3, "PMI_SIZE": 4}, (3, 4, "slurm-7.2", "n08")),
        (SRUN | {"WORLD_SIZE": 4, "MASTER_ADDR": "ib"}, (3, 4, "slurm-7.2", "ib")),
        (SRUN | {"RANKLINK_JOB": "j", "RANKLINK_ROOT": "r"}, (3, 4, "j", "r")),
        (SRUN | {"RANK": 1, "WORLD_SIZE": 2}, (1, 2, "slurm-7", "")),
        (SRUN | {"WORLD_SIZE": 1}, (0, 1, "default", "")),
        (SRUN | OPEN_MPI | {"RANKLINK_ROOT": "r"}, (1, 6, "mpirun-p@1", "r")),
        (OPEN_MPI | {"RANK_TABLE_FILE": "t"}, (1, 6, "mpirun-p@1", "")),
    ],
)
def test_the_innermost_launcher_speaks_below_our_own_settings(variables, expected):
    found = options(variables)
    assert (found.rank, found.world_size, found.job, found.root) == expected


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, "default"),
        (SBATCH, "slurm-7"),
        (SRUN, "slurm-7"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 6}, "slurm-7.2"),
        (SRUN | {"SLURM_STEP_NODELIST": "n[1-"}, "slurm-7"),
        (SBATCH | {"MASTER_ADDR": "localhost", "MASTER_PORT": 1}, "slurm-7-localhost:1"),
        (SBATCH | {"RANKLINK_JOB": "mine"}, "mine"),
        (OPEN_MPI, "mpirun-p@1"),
        (SRUN | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": 2}, "mpirun-p@1"),
        ({"PBS_JOBID": "12[3].server"}, "pbs-12[3].server"),
        ({"LSB_JOBID": 12, "LSB_JOBINDEX": 3}, "lsf-12.3"),
        ({"JOB_ID": 12, "SGE_TASK_ID": "undefined"}, "sge-12.undefined"),
        ({"JOB_ID": 12}, "default"),
    ],
)
def test_a_rank_that_is_given_its_number_takes_its_launcher_s_name(variables, job):
    by_arguments = options(variables, rank=5, world_size=6)
    assert (by_arguments.rank, by_arguments.world_size, by_arguments.job) == (5, 6, job)
    assert options(variables | {"RANK": 5, "WORLD_SIZE": 6}) == by_arguments


@pytest.mark.parametrize("wildcard", ["0.0.0.0", " :: ", "[::]"])
def test_a_wildcard_address_names_no_host(wildcard):
    assert options({"MASTER_ADDR": wildcard}).root == ""
    assert options(SRUN | {"MASTER_ADDR": wildcard}).root == "n08"
    assert options(SRUN, root=wildcard).root == "localhost"


def test_torchrun_inside_srun_is_torchrun():
    assert options(SRUN | TORCHRUN) == options(TORCHRUN)


def test_containers_whose_torchruns_look_alike_do_not_meet():
    logs = [f"/tmp/{agent}/attempt_0/{rank}/error.json" for agent in "ab" for rank in (0, 1)]
    alone = TORCHRUN | {"GROUP_WORLD_SIZE": 1}
    names = [options(alone | {"TORCHELASTIC_ERROR_FILE": log}).job for log in logs]
    assert names[0] == names[1] != names[2] == names[3]


NUMBERS = st.from_regex(r"[0-9]{1,4}", fullmatch=True)
PARTS = st.tuples(st.from_regex(r"[a-z][a-z0-9.-]{0,4}", fullmatch=True), NUMBERS, NUMBERS)


@given(st.lists(PARTS, min_size=1, max_size=3), st.sampled_from(["", ",x", ",y[1,3-4]"]))
def test_the_first_host_of_a_node_list(parts, rest):
    nodes = "".join(f"{stem}[{low}-{high},{high}]" for stem, low, high in parts)
    assert first_host(nodes + rest) == "".join(stem + low for stem, low, _ in parts)


HCCL = {
    "HCCL_CONNECT_TIMEOUT": " 300 ",
    "HCCL_EXEC_TIMEOUT": 0,
    "HCCL_ENTRY_LOG_ENABLE": 1,
    "HCCL_IF_IP": "10.0.0.1",
    "HCCL_SOCKET_IFNAME": "^=eth0",
    "HCCL_SOCKET_FAMILY": "AF_INET",
}


@pytest.mark.parametrize(
    ("ours", "changes"),
    [
        ({}, {}),
        ({"RANKLINK_TIMEOUT": 5}, {"setup_timeout": 5, "transfer_timeout": 5}),
        ({"RANKLINK_ENTRY_LOG": 0}, {"entry_log": False}),
        ({"RANKLINK_ADDRESS": "FD00::1"}, {"host_address": "fd00::1"}),
        ({"RANKLINK_INTERFACES": "ib"}, {"interfaces": "ib", "host_address": ""}),
        ({"RANKLINK_FAMILY": "IPv6"}, {"family": "ipv6", "host_address": ""}),
        ({"RANKLINK_FAMILY": "ipv4"}, {}),
    ],
)
def test_hccl_settings_hold_where_ours_are_unset(ours, changes):
    expected = {
        "setup_timeout": 300,
        "transfer_timeout": math.inf,
        "entry_log": True,
        "host_address": "10.0.0.1",
        "interfaces": "^=eth0",
        "family": "ipv4",
    } | changes
    found = options(HCCL | ours)
    assert {name: getattr(found, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("field", "hccl"),
    [
        ("queue_pairs", "QPS_PER_CONNECTION"),
        ("traffic_class", "TC"),
        ("service_level", "SL"),
        ("timeout", "TIMEOUT"),
        ("retry_count", "RETRY_CNT"),
    ],
)
def test_an_rdma_setting_is_ours_else_hccls(field, hccl):
    defaults, theirs = options({}).drivers["rdma"].settings, {f"HCCL_RDMA_{hccl}": 4}
    assert defaults == (1, 0, 0, 18, 6)
    assert options(theirs).drivers["rdma"].settings == defaults._replace(**{field: 4})
    ours = {f"RANKLINK_RDMA_{field.upper()}": " 5 "}
    assert options(theirs | ours).drivers["rdma"].settings == defaults._replace(**{field: 5})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HCCL_CONNECT_TIMEOUT", "3abc"),
        ("HCCL_CONNECT_TIMEOUT", "0"),
        ("HCCL_EXEC_TIMEOUT", "-1"),
        ("HCCL_EXEC_TIMEOUT", "nan"),
        ("HCCL_ENTRY_LOG_ENABLE", "2"),
        ("HCCL_IF_IP", "eth0"),
        ("HCCL_SOCKET_IFNAME", "^="),
        ("HCCL_SOCKET_FAMILY", "AF_UNIX"),
        ("HCCL_RDMA_QPS_PER_CONNECTION", "33"),
        ("HCCL_RDMA_TC", "256"),
        ("HCCL_RDMA_SL", "high"),
        ("HCCL_RDMA_TIMEOUT", "0"),
        ("HCCL_RDMA_RETRY_CNT", "8"),
        ("RANKLINK_RDMA_QUEUE_PAIRS", "0"),
        ("RANKLINK_RDMA_SERVICE_LEVEL", "16"),
        ("RANKLINK_RDMA_TIMEOUT", "1.5"),
        ("RANKLINK_RDMA_RETRY_COUNT", "-1"),
        ("RANKLINK_RDMA_DEVICES", "mlx5_0:one"),
        ("RANKLINK_RDMA_GID_INDEX", "256"),
        ("RANKLINK_RDMA_PARTITION_KEY", "0x8000"),
        ("RANKLINK_RDMA_PARTITION_KEY", "default"),
        ("RANKLINK_RDMA_RELAXED_ORDERING", "2"),
        ("RANKLINK_ADDRESS", "10.0.0.1,10.0.0.2"),
        ("RANKLINK_FAMILY", "6"),
        ("SLURM_PROCID", "4"),
        ("SLURM_STEP_NODELIST", "n[1-"),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(InvalidArgument, match=f"init: {name} is .*; expected") as raised:
        options(SRUN | {name: value})
    assert value in str(raised.value)


def test_the_topology_file_is_ours_else_the_drivers(tmp_path, monkeypatch):
    info, drivers, ours = tmp_path / "info", tmp_path / "drivers", tmp_path / "ours"
    monkeypatch.setattr(table_files, "ROOT_INFO", info)
    assert table_files.read_topology("init") == b""
    info.write_text(f'\ufeff{{"topo_file_path": "{drivers}"}}\r\n')
    assert table_files.read_topology("init") == b""
    drivers.write_text("1")
    assert table_files.read_topology("init") == b"1"
    info.write_text("[]")
    with pytest.raises(InvalidArgument, match="info is not valid"):
        table_files.read_topology("init")
    monkeypatch.setenv("RANKLINK_TOPOLOGY_FILE", str(ours))
    with pytest.raises(InvalidArgument, match=r"RANKLINK_TOPOLOGY_FILE is .*No such file"):
        table_files.read_topology("init")
    ours.write_text("2")
    assert table_files.read_topology("init") == b"2"
