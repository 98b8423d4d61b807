"""No cluster runs here. The manifests meet the schemas, and their containers' commands are run."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from ranklink.cli.keygen import write_key
from tests.tools.daemons import PATIENCE
from tests.tools.paths import ROOT

MANIFESTS = [
    manifest
    for file in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(file.read_text())
]
BY_KIND = {manifest["kind"]: manifest for manifest in MANIFESTS}
DAEMON_POD, JOB_POD = (BY_KIND[kind]["spec"]["template"]["spec"] for kind in ("DaemonSet", "Job"))
(DAEMON,), (RANK,) = DAEMON_POD["containers"], JOB_POD["containers"]
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
FETCH = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1]); "
FETCH += "[c.request('GET', p) or print(c.getresponse().status) or c.close() for p in sys.argv[2:]]"


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_the_manifests_meet_the_schemas(version):
    assert sorted(BY_KIND) == ["DaemonSet", "Job", "Namespace", "ResourceQuota", "Service"]
    for manifest in MANIFESTS:
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    misspelt = BY_KIND["Job"] | {"spec": {"template": {"spec": JOB_POD | {"hostPid": True}}}}
    with pytest.raises(kubernetes_validate.ValidationError, match="hostPid"):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_the_manifests_agree_with_each_other():
    assert volume(DAEMON_POD, "hostPath")["path"] == volume(JOB_POD, "hostPath")["path"]
    assert DAEMON_POD["hostNetwork"] is DAEMON_POD["hostPID"] is True
    assert DAEMON_POD["enableServiceLinks"] is False
    job, service = BY_KIND["Job"], BY_KIND["Service"]["metadata"]
    root = f"{job['metadata']['name']}-0.{JOB_POD['subdomain']}.{service['namespace']}.svc"
    assert JOB_POD["subdomain"] == service["name"]
    assert environment(RANK)["RANKLINK_ROOT"] == root
    assert environment(RANK)["WORLD_SIZE"] == str(job["spec"]["completions"])


def test_the_daemon_set_answers_its_probes_and_serves_the_job(network, make_daemon, scratch):
    secret = volume(DAEMON_POD, "secret")
    write_key(scratch / "cluster.key")
    (scratch / "cluster.key").chmod(secret["defaultMode"])
    key_dir = next(m["mountPath"] for m in DAEMON["volumeMounts"] if m["name"] == "key")
    hosts, daemons = [network.add_host() for _ in range(2)], []
    for number, host in enumerate(hosts):
        values = environment(DAEMON, {"spec.nodeName": f"node{number}"})
        flags = [expand(flag, values).replace(key_dir, str(scratch)) for flag in DAEMON["args"]]
        daemons.append(make_daemon(*flags, listen=(), prefix=[*host.prefix, *NO_CAPABILITIES]))
        daemons[-1].start(wait=False)
    checked = subprocess.check_output([*daemons[0].command, "--check"], text=True, timeout=PATIENCE)
    assert "this node is node0" in checked
    for daemon in daemons:
        daemon.wait_ready()

    ports = {port["name"]: port["containerPort"] for port in DAEMON["ports"]}
    probes = [DAEMON[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
    (address,) = {f"{hosts[0].address}:{ports[probe['port']]}" for probe in probes}
    fetch = [*hosts[1].prefix, sys.executable, "-c", FETCH, address, *(p["path"] for p in probes)]
    assert subprocess.check_output(fetch, text=True, timeout=PATIENCE).split() == ["200"] * 3

    ranks = [start_rank(n, daemon, hosts[0].address) for n, daemon in enumerate(daemons)]
    said = "".join(rank.communicate(timeout=100)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0], said
    assert "2 ranks moved and checked their data" in said


def start_rank(number, daemon, root):
    """As a container: with its own processes, and the run directory mounted read-only."""
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    values = environment(RANK, {index: str(number)})
    values |= {"RANKLINK_ROOT": root, "RANKLINK_RUN_DIR": daemon.run_dir, "RANKLINK_TIMEOUT": 60}
    mount = ["sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', daemon.run_dir]
    container = ["unshare", "--pid", "--ipc", "--mount", "--fork", "--kill-child", *mount]
    command = [part.replace("/opt/ranklink", str(ROOT / "clients")) for part in RANK["command"]]
    variables = [f"{name}={value}" for name, value in values.items()]
    return subprocess.Popen(
        [*container, *daemon.prefix, "env", *variables, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def volume(pod, kind):
    (found,) = (each[kind] for each in pod["volumes"] if kind in each)
    return found


def environment(container, fields=None):
    """What the cluster would fill in comes from `fields`, or is the variable's own name."""
    values = {}
    for entry in container["env"]:
        field = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        values[entry["name"]] = entry.get("value") or (fields or {}).get(field, entry["name"])
    return values


def expand(argument, values):
    return re.sub(r"\$\((\w+)\)", lambda match: values[match[1]], argument)
