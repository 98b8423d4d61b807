"""ranklink status"""

from argparse import Namespace

from ranklink.cli.output import plain, print_json, print_table, printable
from ranklink.cli.query import ask
from ranklink.endpoint import Endpoint
from ranklink.v1.node_pb2 import GetStatusRequest, GetStatusResponse


def main(arguments: Namespace) -> int:
    status = ask(arguments.run_dir, GetStatusRequest(), GetStatusResponse)
    if arguments.json:
        print_json(plain(status))
        return 0
    totals = status.totals
    listeners = (str(Endpoint(address=at.address, port=at.port)) for at in status.listeners)
    print(f"node       {printable(status.node)} (ranklinkd {status.version}, pid {status.pid})")
    print(f"listening  {', '.join(listeners)}")
    counts = {"job": totals.jobs, "rank": totals.ranks, "channel end": totals.channel_ends}
    held = (f"{count} {what}{'s' * (count != 1)}" for what, count in counts.items())
    print(f"holding    {', '.join(held)}")
    for link in status.links:
        print(printable(f"link       {link.node}: {link.state} {link.detail}".rstrip()))
    ranks = [(job, rank) for job in status.jobs for rank in job.ranks]
    if ranks:
        print()
        print_table(
            ("JOB", "GENERATION", "RANK", "PID", "STATE", "CHANNELS"),
            (
                (
                    j.name,
                    j.generation or "-",
                    f"{r.rank}/{j.world_size}",
                    r.pid or "-",
                    r.state,
                    r.channels,
                )
                for j, r in ranks
            ),
        )
    if notes := [f"{j.name}, rank {r.rank}: {note}" for j, r in ranks for note in r.notes]:
        print("", *map(printable, notes), sep="\n")
    return 0
