"""The alerts, on what real daemons serve as things go wrong.

A test lays real scrapes out in time, each for as long as its state lasts in practice, and promtool
evaluates the unchanged rules on them. So no test waits for an alert's minutes.
"""

import json
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ranklink
from tests.tools.daemons import PATIENCE, eventually, free_port
from tests.tools.inside import raises
from tests.tools.paths import ROOT
from tests.tools.probes import Probes
from tests.tools.wheels import run

MINUTE = 4
"""Scrapes, at the interval that the manual asks for."""
UP = 'up{instance="a",job="ranklink"}'
NO_ANSWER, NOT_A_TARGET = {UP: 0}, {}
FETCH = "import http.client as h; c = h.HTTPConnection('127.0.0.1:16598'); "
FETCH += "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"


def parse(text):
    scraped = {UP: 1}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = sample.labels | {"instance": "a", "job": "ranklink"}
            selector = ",".join(f'{name}="{value}"' for name, value in sorted(labels.items()))
            scraped[f"{sample.name}{{{selector}}}"] = sample.value
    return scraped


def going_on(before, after, minutes):
    """The counters keep rising by as much at each scrape."""
    is_counter = {
        name: name.partition("{")[0].endswith(("_total", "_sum", "_count")) for name in after
    }
    return [
        {
            name: value + n * (value - before[name]) * is_counter[name]
            for name, value in after.items()
        }
        for n in range(minutes * MINUTE)
    ]


@pytest.fixture
def fires(scratch):
    """Asserts that just these alerts fire at some time during the scrapes."""

    def check(scrapes, *alerts):
        series = [
            {"series": name, "values": " ".join(str(each.get(name, "stale")) for each in scrapes)}
            for name in set().union(*scrapes)
        ]
        fired = {
            "expr": 'group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1d]))',
            "eval_time": f"{15 * (len(scrapes) - 1)}s",
            "exp_samples": [{"labels": f'{{alertname="Ranklink{n}"}}', "value": 1} for n in alerts],
        }
        test = {"interval": "15s", "input_series": series, "promql_expr_test": [fired]}
        rules = [str(ROOT / "deploy/alerts.yml")]
        (scratch / "test.yml").write_text(json.dumps({"rule_files": rules, "tests": [test]}))
        run("promtool", "test", "rules", scratch / "test.yml")

    return check


@pytest.fixture
def node(make_daemon, scratch):
    (scratch / "config").touch()
    probes = Probes()
    daemon = make_daemon(*probes.flags, f"--config={scratch / 'config'}").start()
    daemon.probes, daemon.scrape = probes, lambda: parse(probes.get("/metrics")[1])
    daemon.well = [daemon.scrape()] * 2 * MINUTE
    return daemon


def restart(node):
    node.stop()
    return [NO_ANSWER, *[node.start().scrape()] * 2 * MINUTE]


def test_one_restart_is_no_alert_and_three_are(node, fires):
    once = node.well + restart(node)
    fires(once)
    fires(once + restart(node) + restart(node), "Restarting")


def test_a_daemon_that_is_down_or_absent(node, fires):
    fires(node.well + [NO_ANSWER] * 5 * MINUTE, "Down")
    fires(node.well + [NOT_A_TARGET] * 10 * MINUTE, "Absent", "Vanished")
    other = {UP.replace('"a"', '"b"'): 1}
    fires([each | other for each in node.well + [NOT_A_TARGET] * 10 * MINUTE], "Vanished")


def test_an_unhealthy_daemon_that_the_watchdog_restarts_after_one_scrape(node, fires):
    (node.run_dir / "attach.sock").unlink()
    eventually(lambda: node.probes.value("healthy") == 0)
    fires([*node.well, node.well[0], node.scrape(), *restart(node)], "Unhealthy")


def test_a_failed_reload(node, fires, scratch):
    (scratch / "config").write_text('log_level = "loud"')
    assert not node.reload()
    eventually(lambda: node.probes.value("last_reload_successful") == 0)
    fires(node.well + [node.scrape()] * 7 * MINUTE, "ReloadFailed")


def test_a_join_that_cannot_reach_its_root_until_it_times_out(make_daemon, key_file, launch, fires):
    probes, root = Probes(), f"127.0.0.9:{free_port()}"
    daemon = make_daemon(*probes.flags, f"--key-file={key_file}").start()
    well = [parse(probes.get("/metrics")[1])] * 2 * MINUTE
    launch.start(lambda: ranklink.init(root=root), on=[daemon])
    eventually(lambda: probes.value("links", state="down"))
    waiting = [parse(probes.get("/metrics")[1])]
    fires(well + waiting + well)
    fires(well + waiting * 2 * MINUTE + well, "LinkDown")


def test_a_job_that_stays_deadlocked(make_daemon, launch, fires):
    probes = Probes()
    daemon = make_daemon(*probes.flags, "--stall-after=0.3").start()
    well = [parse(probes.get("/metrics")[1])] * 2 * MINUTE
    launch.start(lambda group: group.recv(bytearray(1), 1 - group.rank), on=[daemon])
    eventually(lambda: probes.value("stalled_jobs"))
    stalled = [parse(probes.get("/metrics")[1])]
    fires(well + stalled * MINUTE + well)
    fires(well + stalled * 3 * MINUTE, "JobStalled")


def test_descriptors_run_low_before_a_user_s_half_is_gone(node, fires):
    limit = int(node.probes.value("process_open_fds") / 0.48)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    eventually(lambda: node.probes.value("process_max_fds") == limit)
    fires(node.well + [node.scrape()] * 7 * MINUTE, "DescriptorsLow")


def test_steady_rejections(node, fires):
    for _ in range(20):
        with socket.create_connection(("127.0.0.1", node.probes.http_port), PATIENCE) as stray:
            stray.sendall(b"nonsense\r\n\r\n")
            stray.recv(100)
    eventually(lambda: node.probes.value("rejected_connections_total") == 20)
    after = node.scrape()
    # How busy the test's machine is must not count.
    before = after | {name: 0 for name in after if "rejected" in name}
    fires(going_on(before, after, 15), "RejectingConnections")


def test_a_daemon_that_runs_late(node, fires):
    node.process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    node.process.send_signal(signal.SIGCONT)
    eventually(lambda: node.probes.value("event_loop_lag_seconds_sum") > 1)
    fires(going_on(node.well[0], node.scrape(), 15), "EventLoopSlow")


def test_a_node_that_is_cut_off(start_hosts, launch, flags, fires):
    here, there = start_hosts(2, "--node-timeout=2", "--metrics=127.0.0.1:16598")

    def scrape():
        command = [*here.prefix, sys.executable, "-c", FETCH]
        return [parse(subprocess.check_output(command, text=True, timeout=PATIENCE))] * 2 * MINUTE

    def rank(group):
        group.barrier()
        flags.meet("ready", group.rank, [0, 1, "test"])
        with raises(ranklink.PeerLost, cause="node_lost"):
            group.create_channel(1 - group.rank, "after the cut")

    job = launch.start(rank, on=[here, there])
    job.wait_for(flags, "ready-0", "ready-1")
    before = scrape()
    there.host.unplug()
    flags.set("ready-test")
    job.results()
    fires(before + scrape(), "NodeLost")
