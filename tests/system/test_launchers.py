"""init() with no arguments, under real launchers. They bind every address, hence the namespaces."""

import sys

import pytest

from tests.tools import slurm
from tests.tools.daemons import eventually
from tests.tools.paths import ROOT
from tests.tools.patience import JOB_PATIENCE

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
MPIRUN = {
    "openmpi": [ROOT / ".tools/openmpi/bin/mpiexec", "--allow-run-as-root", "--oversubscribe"],
    "mpich": [ROOT / ".tools/mpich/bin/mpiexec", "-iface", "eth0"],
}
_NUMBERING = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK$PMI_RANK WORLD_SIZE=2 "$@"', "sh"]


def test_torchrun_keeps_attempts_and_launches_apart(make_site):
    site = make_site(1)
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    for label in ("restart", "beside"):
        site.start(*TORCHRUN, *flags, *site.rank(label))
    site.finish()
    assert len({site.job("restart", 2), site.job("restart", 2, 1), site.job("beside", 2)}) == 3


def test_torchrun_restarts_two_hosts_whose_agents_count_differently(make_site):
    site = make_site(2)
    for number, host in enumerate(site.hosts):
        site.start(
            *TORCHRUN,
            *("--nnodes=2", "--max-restarts=1", f"--local-addr={host.address}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={site.hosts[0].address}:29400"),
            f"--rdzv-conf=is_host={int(number == 0)}",
            *site.rank("restart"),
            on=number,
        )
    site.finish()
    for attempt in (0, 1):
        assert site.job("restart", 2, attempt).startswith("torchrun-10.77.0.")


@pytest.mark.parametrize("mpi", MPIRUN)
@pytest.mark.parametrize("wrapper", [[], _NUMBERING], ids=["plain", "told their ranks"])
def test_two_mpiruns_on_one_host_do_not_meet(make_site, mpi, wrapper):
    site = make_site(1)
    for label in ("one", "other"):
        site.start(*MPIRUN[mpi], "-n", 2, *wrapper, *site.rank(label))
    site.finish()
    assert site.job("one", 2) != site.job("other", 2)


@pytest.mark.parametrize("mpi", MPIRUN)
def test_mpirun_across_hosts_needs_only_the_root(make_site, mpi):
    site = make_site(2)
    first, second = site.hosts
    ssh = site.directory / "enter"
    ssh.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done; shift\n'
        f'exec {" ".join(second.prefix)} unshare --uts sh -c "hostname second; $*"\n'
    )
    ssh.chmod(0o755)
    hosts = f"{first.address},{second.address}"
    across, root = {
        "openmpi": (
            ["--prtemca", "plm_ssh_agent", ssh, "--host", hosts, "--map-by", "node"],
            ["-x", f"RANKLINK_ROOT={first.address}"],
        ),
        "mpich": (
            ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", hosts],
            ["-genv", "RANKLINK_ROOT", first.address],
        ),
    }[mpi]
    site.start(*MPIRUN[mpi], *across, "-n", 2, *site.rank("rootless"))
    assert "several nodes, and RANKLINK_ROOT is not set" in site.finish(fails=True)
    site.start(*MPIRUN[mpi], *across, *root, "-n", 2, *site.rank("across"))
    site.finish()
    assert site.job("across", 2).startswith("mpirun-")


def test_slurm_steps_and_what_nests_in_them(make_site):
    site = make_site(2)

    def rank(label):
        return " ".join(map(str, site.rank(label)))

    script = site.directory / "batch"
    script.write_text(
        f"""set -e
        {rank("plain")}
        bash {ROOT / "deploy/slurm-job.sh"} {rank("step")}
        srun --mpi=pmi2 -N1 -n2 -r1 {rank("second")}
        srun -N1 -n1 {MPIRUN["mpich"][0]} -launcher fork -hosts localhost -n 3 {rank("mpi")}
        RANK=0 WORLD_SIZE=2 srun --overlap -N1 -n1 -r0 {rank("steps")} &
        RANK=1 WORLD_SIZE=2 srun --overlap -N1 -n1 -r0 {rank("steps")}
        wait $!
        touch done
        """
    )
    with slurm.cluster(site.hosts, site.directory / "slurm") as environment:
        batch = ["sbatch", "-N2", "-n4", "-o", "output", "--wrap", f"bash {script}; touch ended"]
        site.start(*batch, **environment)
        site.finish()
        eventually((site.directory / "ended").exists, JOB_PATIENCE)
        eventually(lambda: not any(p.is_socket() for p in site.directory.glob("slurm/*/*")))
    assert (site.directory / "done").exists(), (site.directory / "output").read_text()
    assert site.job("plain", 1) == "default"
    assert (site.job("step", 4), site.job("second", 2)) == ("slurm-1.0", "slurm-1.1")
    assert site.job("steps", 2) == "slurm-1"
    assert site.job("mpi", 3).startswith("mpirun-")
