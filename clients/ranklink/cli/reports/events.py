"""Follow joins, channel changes and failures. It runs until interrupted, or the daemon stops."""

import json
import sys
from argparse import Namespace
from contextlib import closing
from datetime import datetime

from ranklink._daemon.connection import Disconnected, daemon_down
from ranklink.cli.output import plain, printable, wire_text
from ranklink.cli.query import connect
from ranklink.v1.node_pb2 import Event, WatchEventsRequest, WatchEventsResponse


def main(arguments: Namespace) -> int:
    request = WatchEventsRequest(job=wire_text(arguments.job))
    with closing(connect(arguments.run_dir)) as daemon:
        try:
            for response in daemon.stream(request, WatchEventsResponse):
                if not response.events:
                    print(f"watching node {printable(daemon.node)}", file=sys.stderr)
                events = list(response.events)
                if response.dropped:
                    message = f"{response.dropped} events were dropped, as this reader was too slow"
                    events.insert(0, Event(time=events[0].time, kind="dropped", message=message))
                for event in events:
                    print(json.dumps(plain(event)) if arguments.json else _line(event), flush=True)
        except Disconnected:
            pass
    raise daemon_down(daemon.run_dir, "has stopped")


def _line(event: Event) -> str:
    when = datetime.fromtimestamp(event.time).time().isoformat("milliseconds")
    subject = [event.job, f"rank {event.rank}" if event.HasField("rank") else "", event.channel]
    about = ", ".join(filter(None, subject))
    return printable(f"{when}  {event.kind:<14}  {about}{': ' if about else ''}{event.message}")
