"""A real Prometheus scrapes a real daemon, and answers the dashboard's queries. No Grafana runs."""

import json
import re
import signal
import subprocess
from contextlib import contextmanager, suppress
from string import Template
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np

from tests.tools.daemons import PATIENCE, eventually, free_port
from tests.tools.paths import ROOT
from tests.tools.probes import Probes

DASHBOARD = json.loads((ROOT / "deploy/dashboard.json").read_text())


@contextmanager
def prometheus(directory, target):
    """Yields a function that calls its API."""
    scrape = {"job_name": "ranklink", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as response:
            return json.load(response)["data"]

    def has_scraped_twice():
        with suppress(OSError):
            return ask("query", query="sum_over_time(up[1m]) > 1")["result"]

    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=directory) as server:
        try:
            eventually(has_scraped_twice)
            yield ask
        finally:
            server.kill()


def test_stalls_and_the_figures_of_top_are_shown():
    queries = " ".join(each["expr"] for panel in DASHBOARD["panels"] for each in panel["targets"])
    for name in ("stalled_jobs", "wait_seconds", "stragglers", "slow_links", "straggler_late"):
        assert f"ranklink_{name}" in queries


def test_every_query_has_an_answer_with_the_labels_of_its_legend(
    make_daemon, launch, flags, scratch
):
    probes = Probes()
    daemon, node = make_daemon(*probes.flags).start(), f"127.0.0.1:{probes.http_port}"

    def rank(group):
        for _ in range(20):
            group.all_reduce(np.ones(1000))
        flags.set(f"moved-{group.rank}")
        signal.pause()

    with prometheus(scratch, node) as ask:
        launch.start(rank, on=[daemon]).wait_for(flags, "moved-0", "moved-1")
        _, nodes = DASHBOARD["templating"]["list"]
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", nodes["query"]).groups()
        assert ask(f"label/{label}/values", **{"match[]": series}) == [node]

        def answer(target):
            query = Template(target["expr"]).substitute(instance=node, __rate_interval="5m")
            return ask("query", query=query)["result"]

        panels = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
        eventually(lambda: answer(panels["Running ranks"][0])[0]["value"][1] == "2")
        eventually(lambda: any(float(each["value"][1]) for each in answer(panels["Traffic"][0])))
        for title, targets in panels.items():
            for target in targets:
                assert (results := answer(target)), title
                legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
                assert all(legend <= each["metric"].keys() for each in results), title
