import base64
import fcntl
import json
import os
import re
import signal
import subprocess
import sys

import grpc
import pytest

from ranklink.cli.keygen import write_key
from ranklink.v1 import job_pb2, node_pb2, node_pb2_grpc
from ranklinkd.edges.monitoring import logs
from tests.tools.daemons import PATIENCE, cli, eventually, free_port
from tests.tools.probes import Probes
from tests.tools.raw_rank import RawRank

_PROGRAM = """
import logging, sys, types, structlog
from ranklinkd.edges.monitoring import logs
log = structlog.get_logger()
logs.PERIOD = float(sys.argv[2])
with logs.writing(types.SimpleNamespace(log_level="info", log_format=sys.argv[1])) as written:
    exec(sys.argv[3])
"""


def logged(scratch, code, form="text", period=logs.PERIOD, journal=False):
    with (scratch / "log").open("w") as file:
        status = os.fstat(file.fileno())
        stream = f"{status.st_dev}:{status.st_ino + (not journal)}"
        subprocess.run(
            [sys.executable, "-c", _PROGRAM, form, str(period), code],
            stderr=file,
            env=os.environ | {"JOURNAL_STREAM": stream},
            check=True,
            timeout=PATIENCE,
        )
    return (scratch / "log").read_text().splitlines()


def test_a_flood_is_counted_and_hides_nothing_else(scratch):
    code = (
        "for n in range(1000): log.warning('flood', n=n)\n"
        "log.error('flood'); log.info('other', job='a\\n<0>b'); log.debug('unseen')\n"
        "logging.getLogger('grpc').error('trouble %s', 'here')"
    )
    lines = [json.loads(line) for line in logged(scratch, code, "json", period=1000)]
    assert all(line.pop("timestamp").endswith("Z") for line in lines)
    assert [line["n"] for line in lines[: logs.BURST]] == [*range(logs.BURST)]
    assert lines[logs.BURST :] == [
        {"level": "error", "event": "flood"},
        {"level": "info", "event": "other", "job": "a\n<0>b"},
        {"level": "error", "event": "a library reports", "library": "grpc", "text": "trouble here"},
        {"level": "warning", "event": "dropped log lines", "of": "flood", "count": 980},
    ]


def test_the_next_period_starts_afresh(scratch):
    code = (
        "while not written.limiter.total_dropped: log.info('flood')\n"
        f"while 'dropped' not in open({str(scratch / 'log')!r}).read(): logs.time.sleep(0.01)\n"
        "log.info('flood', again=True)"
    )
    lines = logged(scratch, code, period=0.2)
    assert re.match(r"\d{4}-\S+Z \[info *\] flood +again=True$", lines[-1])


def test_the_journal_gets_priorities_and_no_time(scratch):
    code = (
        "log.warning('rank lost', job='a\\n<0>b')\n"
        "try: {}['5a' * 16]\n"
        "except KeyError: log.exception('crashed')"
    )
    first, *rest = logged(scratch, code, journal=True)
    assert re.fullmatch(r"<4>\[warning *\] rank lost +job='a\\n<0>b'", first)
    assert all(line.startswith("<3>") for line in rest)
    assert rest[-1] == "<3>KeyError: '[hidden]'"


@pytest.mark.parametrize("state", ["blocked", "broken", "closed"])
def test_the_daemon_outlives_its_stderr(make_daemon, state):
    daemon = make_daemon()
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as reading, os.fdopen(writer, "wb", buffering=0) as writing:
        writing.write(bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        if state == "broken":
            reading.close()
        closing = ["sh", "-c", 'exec "$@" 2>&-', "sh"] if state == "closed" else []
        daemon.process = subprocess.Popen([*closing, *daemon.command], stderr=writing)
        eventually((daemon.run_dir / "api.sock").exists)
        with RawRank(daemon.run_dir) as rank:
            rank.attach()
            grpc.channel_ready_future(rank.api).result(PATIENCE)
            rank.join("logged", 0, 1)
        assert daemon.held() in ({}, {0: ("running", 0)})
        assert (daemon.run_dir / "lock").read_text() == f"{daemon.process.pid}\n"
        daemon.stop()


def test_no_key_secret_token_or_lease_is_ever_shown(make_daemon, key_file, scratch):
    probes, port, secret = Probes(), free_port(), "open-sesame-secret"
    write_key(scratch / "other")
    here, stranger = (
        make_daemon("--log-level=debug", f"--key-file={key}", *extra, listen=[f"{host}:{port}"])
        for host, key, extra in (
            ("127.0.0.2", key_file, probes.flags),
            ("127.0.0.3", scratch / "other", ()),
        )
    )
    for daemon in [daemon.start(wait=False) for daemon in (here, stranger)]:
        daemon.wait_ready()
    shown = []

    def refused(call, *arguments, **options):
        with pytest.raises(grpc.RpcError) as caught:
            call(*arguments, **options)
        shown.append(f"{caught.value.details()} {caught.value.trailing_metadata()}")

    with RawRank(here.run_dir) as a, RawRank(here.run_dir) as b:
        tokens = [rank.attach().attached.token for rank in (a, b)]
        status = node_pb2_grpc.NodeServiceStub(b.api)
        events = status.WatchEvents(node_pb2.WatchEventsRequest(), metadata=b.metadata)
        next(events)
        refused(a.join, "job", 1, 2, secret=secret, root=stranger.address, timeout=1)
        refused(a.join, "job", 0, 2, secret=secret, timeout=0.05)
        refused(a.join, "job", 5, 2, secret=secret)
        a.join("job", 0, 1, secret=secret)
        refused(a.join, "job", 0, 1, secret=secret)
        refused(a.create, peer=7, tag="t")
        for command in (["status"], ["channels"], ["why", "job"]):
            done = cli(*command, "--json", "--run-dir", here.run_dir)
            assert done.returncode in (0, 1)
            shown += done.stdout, done.stderr
        here.process.send_signal(signal.SIGHUP)
        a.socket.close()
        eventually(lambda: "rank lost" in here.log())
        refused(a.jobs.Renew, job_pb2.RenewRequest(lease=a.lease))
        refused(a.join, "job", 0, 1, secret=secret)
        shown.append(probes.get("/metrics")[1])
        here.stop()
        refused(shown.extend, map(str, events))
        assert (events.code().name, events.details()) == ("UNAVAILABLE", "the daemon is stopping")
    stranger.stop()
    text = "\n".join([*shown, here.log(), stranger.log()])
    assert "different cluster keys" in text
    keys = [path.read_text().split()[-1] for path in (key_file, scratch / "other")]
    for hidden in (secret, *tokens, a.lease, *keys):
        raw = hidden.encode()
        for form in (hidden, raw.hex(), base64.b64encode(raw).decode()):
            assert form[:12] not in text
