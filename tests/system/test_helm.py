"""The chart is linted and rendered. No cluster runs here."""

import subprocess
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.tools.daemons import PATIENCE
from tests.tools.paths import ROOT
from tests.tools.wheels import run

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/ranklink"
OPTIONAL = "createNamespace=true,exampleJob=true"
EVERYTHING = (
    f"{OPTIONAL},podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true"
)


def by_kind(text):
    return {manifest["kind"]: manifest for manifest in yaml.safe_load_all(text)}


def render(*values, namespace="ranklink"):
    flags = [f"--set={each}" for each in values]
    return by_kind(run("helm", "template", "ranklink", CHART, "--namespace", namespace, *flags))


def test_the_chart_passes_lint_and_has_the_project_s_version():
    run("helm", "lint", "--strict", CHART, "--set", EVERYTHING)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_it_renders_the_plain_manifests():
    plain = "".join(file.read_text() for file in DEPLOY.glob("kubernetes/*.yaml"))
    assert render(OPTIONAL) == by_kind(plain), "run `make manifests`"


def test_changed_values_meet_the_schemas_and_agree():
    changes = "image.tag=v2,metrics.port=9100,metrics.address=[::],extraArgs={--log-format=json}"
    more = "resources.limits.rdma/hca=1,imagePullSecrets[0].name=registry"
    made = render(EVERYTHING, changes, more, namespace="123")
    del made["Namespace"]["metadata"]["labels"]
    assert made.pop("Namespace")["metadata"] == {"name": "123"}
    assert {manifest["metadata"]["namespace"] for manifest in made.values()} == {"123"}
    monitor, rules = made.pop("PodMonitor")["spec"], made.pop("PrometheusRule")["spec"]
    for manifest in made.values():
        assert kubernetes_validate.validate(manifest, "1.37", strict=True) == "1.37"

    pod = made["DaemonSet"]["spec"]["template"]
    (daemon,), (endpoint,) = pod["spec"]["containers"], monitor["podMetricsEndpoints"]
    assert daemon["image"] == "ranklink:v2"
    assert daemon["args"][-2:] == ["--metrics=[::]:9100", "--log-format=json"]
    assert monitor["selector"]["matchLabels"] == pod["metadata"]["labels"]
    assert {"name": endpoint["port"], "containerPort": 9100} in daemon["ports"]
    assert {"targetLabel": "job", "replacement": "ranklink"} in endpoint["relabelings"]
    assert rules == yaml.safe_load((DEPLOY / "alerts.yml").read_text())
    assert made["ConfigMap"]["data"]["ranklink.json"] == (DEPLOY / "dashboard.json").read_text()


def test_only_a_system_priority_class_gets_a_quota():
    made = render()
    (scope,) = made["ResourceQuota"]["spec"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [made["DaemonSet"]["spec"]["template"]["spec"]["priorityClassName"]]
    assert list(render("priorityClassName=training")) == ["DaemonSet"]


@pytest.mark.parametrize(
    ("value", "named"), [("podMoniter.enabled=true", "podMoniter"), ("metrics.port=70000", "port")]
)
def test_a_wrong_value_is_refused(value, named):
    command = ["helm", "template", CHART, "--set", value]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode
    assert named in done.stderr
