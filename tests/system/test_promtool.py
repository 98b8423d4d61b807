import subprocess

from tests.tools.paths import ROOT
from tests.tools.probes import Probes

ALERTS = ROOT / "deploy/alerts.yml"


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_metrics(make_daemon):
    probes = Probes()
    make_daemon(*probes.flags).start()
    promtool("check", "metrics", input=probes.get("/metrics")[1])


def test_promtool_accepts_the_alerts_and_their_tests():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERTS.with_name("alerts_test.yml"))
