"""`status --peer`, labels and `doctor --bundle`."""

import json
import re
import stat

import pytest

import ranklink
from ranklink.cli.keygen import write_key
from tests.tools.daemons import cli, eventually, free_port
from tests.tools.patience import PATIENCE
from tests.tools.ranks import each

SECRET = "correct horse"


@pytest.fixture
def job(nodes, launch, flags):
    def rank(group):
        region = group.allocate(8, "inbox")
        group.create_channel(1 - group.rank, "t", memory=[region])
        flags.set(f"ready-{group.rank}")
        flags.wait("done")
        group.barrier()

    variables = {
        "SLURM_JOB_ID": 4711,
        "SLURM_STEP_ID": 2,
        "SLURM_ARRAY_JOB_ID": 4700,
        "SLURM_ARRAY_TASK_ID": 11,
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "HOSTNAME": " train-0\x1b[2J ",
        "LOGNAME": "ada",
    }
    started = launch.start(rank, on=nodes, RANKLINK_SECRET=SECRET, **variables)
    started.wait_for(flags, *each("ready", range(2)))
    yield started
    flags.set("done")
    started.results()


def test_each_peer_gets_a_row(nodes, job, make_daemon, scratch):
    write_key(scratch / "other")
    address, down = f"127.0.0.9:{free_port()}", f"127.0.0.8:{free_port()}"
    make_daemon(f"--key-file={scratch / 'other'}", listen=[address]).start()
    command = ("status", "--peer", nodes[0].address, nodes[1].address, address, "--peer", down)
    here, there, *others = nodes[0].report(*command)["nodes"]
    assert [row["health"] for row in others] == ["key_differs", "refused"]
    assert all(row["note"] and not row["key_fingerprints"] for row in others)
    assert len(here["key_fingerprints"]) == 1
    for row, name in ((here, "node0"), (there, "node1")):
        assert (row["node"], row["health"]) == (name, "serving")
        assert row["version"] == nodes[0].status()["version"]
        assert row["key_fingerprints"] == here["key_fingerprints"]
        assert [nic["name"] for nic in row["interfaces"]] == ["lo"]
        (labels,) = [each["labels"] for each in row["jobs"] if each["name"] == job.name]
        assert (labels["slurm_job_id"], labels["pod"]) == ("4711", "train-0\x1b[2J")
        assert labels["user"] == "ada"
    text = cli(*command, "--run-dir", nodes[0].run_dir).stdout
    assert re.search(rf"node1 .* serving +\d+: .*{job.name}.* lo up\n", text)
    assert f"{address}: is reachable, but has a different cluster key" in text
    assert "pod=train-0\\x1b[2J" in cli("status", "--run-dir", nodes[0].run_dir).stdout


def test_a_slurm_id_stands_for_its_job(nodes, job):
    for slurm_id in ("4711", " 4711.2", "4700_11", "4700_11.2"):
        assert nodes[1].report("why", slurm_id)["job"] == job.name
    for other in ("471", "4711.3", ""):
        assert cli("why", other, "--run-dir", nodes[1].run_dir).returncode == 2


def test_a_slurm_id_stands_for_the_trainer_and_not_its_side_jobs(daemon, launch, flags, scratch):
    """A sender of weights has a job for each worker, and always one that is forming."""

    def rank(group):
        with ranklink.init(job=f"{group.name}/side"):
            flags.set("ready")
            ranklink.init(job=f"{group.name}/forming", world_size=2, timeout=PATIENCE)

    job = launch.start(rank, 1, on=[daemon], SLURM_JOB_ID=815)
    job.wait_for(flags, "ready")
    eventually(lambda: f"{job.name}/forming" in [each["name"] for each in daemon.status()["jobs"]])
    brief = "--seconds=0.05"
    for command in (["why"], ["top", brief], ["trace", brief, "--output", scratch / "trace"]):
        assert daemon.report(*command, "815")["job"] == job.name
    job.ranks[0].kill()
    assert job.results() == ["killed"]


def test_a_bundle_has_the_state_and_no_credential(nodes, job, key_file, scratch):
    key, path = key_file.read_text().strip(), scratch / "bundle.json"
    variables = {
        "RANKLINK_SECRET": SECRET,
        "RANKLINK_JOB": f"{SECRET} and {key.upper()}",
        "NCCL_PLUGIN_TOKEN": "hunter2",
        "AWS_SESSION": "hunter3",
        "NCCL_IB_HCA": "mlx5_0",
    }
    options = ("--run-dir", nodes[0].run_dir, "--peer", nodes[1].address)
    done = cli("doctor", "--bundle", path, "--json", *options, env=variables)
    text = path.read_text()
    bundle = json.loads(text)
    assert bundle["findings"] == json.loads(done.stdout)["findings"]
    assert job.name in [each["job"] for each in bundle["diagnoses"]]
    assert "inbox" in json.dumps(bundle["channels"])
    assert bundle["peers"]["nodes"][0]["node"] == "node1"
    assert bundle["environment"]["NCCL_IB_HCA"] == "mlx5_0"
    assert not re.search(f"{SECRET}|hunter|[0-9a-f]{{32}}", text, re.IGNORECASE)
    ends = bundle["channels"]["channels"]
    regions = [region for end in ends for region in end["local_regions"] + end["remote_regions"]]
    assert not any(region[field] for region in regions for field in {*region} - {"name", "nbytes"})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_bundle_needs_no_daemon_but_a_place(scratch):
    done = cli("doctor", "--run-dir", scratch, "--bundle", scratch / "bundle")
    bundle = json.loads((scratch / "bundle").read_text())
    assert (done.returncode, "no daemon" in bundle["status"]["error"]) == (1, True)
    done = cli("doctor", "--run-dir", scratch, "--bundle", scratch / "missing/bundle")
    assert (done.returncode, "cannot write" in done.stderr) == (2, True)
