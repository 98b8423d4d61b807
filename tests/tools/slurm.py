"""A Slurm cluster on test hosts, from the packages that `make test-system` unpacks."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.tools.daemons import eventually
from tests.tools.paths import ROOT
from tests.tools.patience import PATIENCE

_USR = ROOT.joinpath(".tools/slurm/usr").resolve()


@contextmanager
def cluster(hosts, directory):
    """Yields the environment for Slurm's commands. Nodes are named by their addresses."""
    (plugins,) = _USR.glob("lib/*/slurm-wlm")
    directory.mkdir()
    settings = directory / "slurm.conf"
    settings.write_text(
        f"""
        ClusterName=test
        SlurmctldHost=localhost({hosts[0].address})
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/pgid
        MpiDefault=none
        MailProg=/bin/true
        PluginDir={plugins}
        StateSaveLocation={directory}
        SlurmctldPidFile={directory}/slurmctld.pid
        SlurmdPidFile={directory}/%n.pid
        SlurmdSpoolDir={directory}/%n
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        JobRequeue=0
        NodeName={",".join(host.address for host in hosts)} CPUs=4 State=IDLE
        PartitionName=all Nodes=ALL Default=YES
        """
    )
    # Unlike version 2's, this plugin leaves the machine's cgroups alone until it is used.
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = {
        "SLURM_CONF": str(settings),
        "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
        "PATH": f"{_USR / 'bin'}:{os.environ['PATH']}",
    }
    commands = [[*hosts[0].prefix, _USR / "sbin/slurmctld-wlm", "-D"]]
    for host in hosts:
        slurmd = [_USR / "sbin/slurmd-wlm", "-D", "-d", _USR / "sbin/slurmstepd-wlm"]
        commands.append([*host.prefix, *slurmd, "-N", host.address])
    with ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command, env=os.environ | environment)
            stack.callback(process.wait, PATIENCE)
            stack.callback(process.kill)
        for host in hosts:
            wait_for = [*host.prefix, "ss", "-Hltn", "sport = 6818"]
            eventually(lambda command=wait_for: subprocess.check_output(command))
        yield environment
