"""List the channel ends on this node. Paths show as LOCAL>REMOTE, with their share of bytes."""

from argparse import Namespace
from collections import Counter

from ranklink._channels import drivers
from ranklink.cli.output import brief, counted, table, users, wire_text
from ranklink.cli.query import ask
from ranklink.cli.reports import watch
from ranklink.v1.channel_pb2 import ListChannelsRequest, ListChannelsResponse
from ranklink.v1.node_pb2 import GetStatusRequest, GetStatusResponse
from ranklink.v1.types_pb2 import Channel, Path

_HEADER = (
    *("JOB", "OWNER", "RANK", "PEER", "NAME", "ROLE"),
    *("ENGINE", "TRANSPORT", "STATE", "REGIONS", "PATHS", "NOTE"),
)


def main(arguments: Namespace) -> int:
    return watch.show(arguments, _listing, _lines)


def _listing(arguments: Namespace) -> ListChannelsResponse:
    request = ListChannelsRequest(job=wire_text(arguments.job))
    return ask(arguments.run_dir, request, ListChannelsResponse)


def _lines(arguments: Namespace) -> list[str]:
    ends = _listing(arguments).channels
    if not ends:
        return ["no channels"]
    jobs = ask(arguments.run_dir, GetStatusRequest(), GetStatusResponse).jobs
    owners = {job.generation: users(job.uids) for job in jobs}
    rows = (
        (
            *(brief(end.job), owners.get(end.generation, "-"), end.rank, end.peer),
            *(brief(end.name), end.role, end.engine, drivers.display_name(end) or "-", end.state),
            *(len(end.local_regions), _paths(end), _note(end)),
        )
        for end in ends
    )
    states = Counter(end.state for end in ends).most_common()
    by_state = ", ".join(f"{count} {state}" for state, count in states)
    return [*table(_HEADER, rows), "", f"{counted(len(ends), 'channel end')}: {by_state}"]


def _paths(end: Channel) -> str:
    left = [path for path in end.paths if not path.is_lost]
    total = sum(path.weight for path in left)

    def remark(path: Path) -> str:
        if path.is_lost:
            return "(lost)"
        if not path.weight:
            return "(standby)" if total or path != left[0] else ""
        return f"({path.weight / total:.0%})" if path.weight < total else ""

    shown = (f"{_nic(p)}{p.local.address}>{p.remote.address}{remark(p)}" for p in end.paths)
    return ",".join(shown) or "-"


def _nic(path: Path) -> str:
    nic = path.nic
    return f"{nic.device}/{nic.port}/gid{nic.gid_index}=" if nic.device else ""


def _note(end: Channel) -> str:
    if end.note:
        return end.note
    if end.state == "waiting":
        return f"rank {end.peer} has not asked yet"
    return "no data path" if end.state == "ready" and not end.data_path else ""
