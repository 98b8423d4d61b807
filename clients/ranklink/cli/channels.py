"""ranklink channels"""

from argparse import Namespace

from ranklink.cli.output import plain, print_json, print_table, wire_text
from ranklink.cli.query import ask
from ranklink.v1.channel_pb2 import ListChannelsRequest, ListChannelsResponse

_HEADER = ("JOB", "RANK", "PEER", "NAME", "ROLE", "ENGINE", "TRANSPORT", "STATE", "REGIONS", "NOTE")


def main(arguments: Namespace) -> int:
    request = ListChannelsRequest(job=wire_text(arguments.job))
    listing = ask(arguments.run_dir, request, ListChannelsResponse)
    if arguments.json:
        print_json(plain(listing))
    elif not listing.channels:
        print("no channels")
    else:
        print_table(
            _HEADER,
            (
                (
                    *(end.job, end.rank, end.peer, end.name, end.role, end.engine),
                    *(end.transport or "-", end.state, len(end.local_regions), end.note),
                )
                for end in listing.channels
            ),
        )
    return 0
