"""Joins a job through PyTorch's store, in which rank 0 offers the job's name, secret and root.

A store may still hold the offer of an earlier group or attempt. So each rank increments a counter,
and trusts only an offer that carries at least its count. Rank 0 keeps copying the counter into its
offer until the job has formed.

RANK_TABLE_FILE may be meant for another program. If any rank cannot use that table, it puts a
rejection in the store, and all ranks then join without the table, under another secret.
"""

import json
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

import torch.distributed as dist
from google.protobuf.message import Message

from ranklink._async.background import Background
from ranklink._async.steps import Steps, poll, run
from ranklink._base.environment import variable
from ranklink._config import options as _options
from ranklink._config import table_files
from ranklink._daemon import connection, run_dirs
from ranklink._daemon.connection import Response
from ranklink._daemon.run_dirs import RunDir
from ranklink._lifecycle import shared_run_dir
from ranklink._lifecycle.join import join as join_job
from ranklink._lifecycle.member import Member
from ranklink.errors import Cause, Error, InvalidArgument, Mismatch, Timeout
from ranklink.group import Group, group_of
from ranklink.v1.node_pb2 import DescribeHostRequest, DescribeHostResponse
from ranklink.v1.topology_pb2 import DescribeTableRequest, DescribeTableResponse

_NUMBER = "ranklink/number"
_OFFER = "ranklink/offer"
_REJECTION = "ranklink/veto/{secret}"
_LATER_RELEASES = "ranklink/later/{secret}"
_REFRESH_SECONDS = 0.002
_REJECTION_POLL = 0.25

# The secrets of jobs that this rank has joined. Rank 0 may still be offering the last of them.
_joined: set[str] = set()
_log = logging.getLogger("ranklink")


def join(
    store: Any, rank: int, size: int, seconds: float, *, label: str, spans_jobs: bool
) -> tuple[Group, bool]:
    """`label` is empty for the default group.

    Also returns whether any rank runs the first release, which does not count itself in the store.
    """
    deadline = time.monotonic() + seconds
    options = _options.resolve(rank=rank, world_size=size, timeout=seconds, replace=False)
    if label:
        # A rank table describes the whole launch, and so does not fit this group.
        options = replace(options, job=f"{options.job}/{label}", rank_table=None)

    def join_by(offer: dict[str, str]) -> tuple[Group, bool]:
        store.add(later := _LATER_RELEASES.format(secret=offer["secret"]), 1)
        # Each of two jobs has a RANKLINK_ROOT of its own.
        root = options.root if variable("RANKLINK_ROOT") and not spans_jobs else offer["root"]
        table = None if offer.get("table") == "unused" else options.rank_table
        chosen = replace(
            options, job=offer["job"], secret=offer["secret"], root=root, rank_table=table
        )
        if offer.get("table") in ("one server", "several servers"):
            member = _try_table(store, chosen, offer, deadline)
        else:
            member = run(join_job(chosen, deadline))
        _joined.add(chosen.secret)
        try:
            return group_of(member), store.add(later, 0) < size
        except dist.DistError:
            # Rank 0 has ended already, and taken the store away.
            return group_of(member), False

    if rank > 0:
        return join_by(_await_offer(store, deadline, seconds))
    # A job is its name and its secret, so nothing of an earlier attempt can join this one.
    options = replace(options, secret=secrets.token_hex(16))
    background = Background()
    try:
        # The offer names this daemon, so no other rank may get to choose the private one.
        run_dir = run(shared_run_dir.choose(options, background, deadline))
        root = _ask(run_dir, DescribeHostRequest(), DescribeHostResponse, deadline).root
        offer = {"job": options.job, "secret": options.secret, "root": root}
        offer["table"] = _table_use(options, run_dir, deadline)
        with _offering(store, offer):
            return join_by(offer)
    finally:
        background.stop()


def join_without_store(options: _options.Options) -> Group:
    """`options` has the job's secret."""
    deadline = time.monotonic() + options.setup_timeout
    if options.rank_table:
        run_dir = run_dirs.find(options.run_dir)
        if _table_use(options, run_dir, deadline) == "unused":
            options = replace(options, rank_table=None)
    return group_of(run(join_job(options, deadline)))


def _ask(run_dir: RunDir, request: Message, answer: type[Response], deadline: float) -> Response:
    while True:
        daemon = run(connection.connect(run_dir, deadline))
        with closing(daemon), suppress(connection.Disconnected):
            return run(daemon.call(request, answer, deadline))
        if time.monotonic() >= deadline:
            raise connection.daemon_down(run_dir, "stopped before it answered")


def _table_use(options: _options.Options, run_dir: RunDir, deadline: float) -> str:
    """HCCL's table may not be this job's: images and profiles set it for other programs."""
    if not options.rank_table:
        return "unused"
    if options.rank_table[0] != "RANK_TABLE_FILE":
        return "required"
    try:
        request = DescribeTableRequest(
            rank_table=table_files.read("init", *options.rank_table),
            topology=table_files.read_topology("init"),
        )
        table = _ask(run_dir, request, DescribeTableResponse, deadline)
    except Error as error:
        if error.cause not in (Cause.INVALID, Cause.INITIALIZING):
            raise
        problem = str(error).removeprefix("init: ")
    else:
        if table.world_size == options.world_size:
            return "one server" if len(table.servers) == 1 else "several servers"
        problem = f"its world size is {table.world_size}"
    _warn_of_table(problem)
    return "unused"


def _warn_of_table(problem: str) -> None:
    _log.warning(
        "ranklink: RANK_TABLE_FILE is ignored: %s; set RANKLINK_RANK_TABLE to insist", problem
    )


def _try_table(
    store: Any, options: _options.Options, offer: dict[str, str], deadline: float
) -> Member:
    rejection = _REJECTION.format(secret=options.secret)
    try:
        if offer["table"] == "one server" and options.rank_table:
            _check_same_node(options, offer["root"], deadline)
        if member := run(_unless_rejected(join_job(options, deadline), store, rejection)):
            return member
    except (InvalidArgument, Mismatch) as error:
        store.set(rejection, f"at rank {options.rank}, {str(error).removeprefix('init: ')}")
    if options.rank == 0:
        _warn_of_table(store.get(rejection).decode())
    without = replace(options, secret=f"{options.secret}-", rank_table=None)
    return run(join_job(without, deadline))


def _check_same_node(options: _options.Options, root: str, deadline: float) -> None:
    """A table of one server would make each node's daemon the root of a job of its own."""
    run_dir = run_dirs.find(options.run_dir)
    if not run_dir.is_private:
        own = _ask(run_dir, DescribeHostRequest(), DescribeHostResponse, deadline).root
        if own.rpartition("=")[0] != root.rpartition("=")[0]:
            raise InvalidArgument("it has one server, but the job has several nodes")


def _unless_rejected(joining: Steps[Member], store: Any, rejection: str) -> Steps[Member | None]:
    next_look = time.monotonic() + _REJECTION_POLL
    with closing(joining):
        while True:
            try:
                yield next(joining)
            except StopIteration as formed:
                return cast(Member, formed.value)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _REJECTION_POLL
                # Rank 0 may have joined, and taken the store away since.
                with suppress(dist.DistError):
                    if store.check([rejection]):
                        return None


@contextmanager
def _offering(store: Any, offer: dict[str, str]) -> Iterator[None]:
    formed = threading.Event()

    def refresh(seen: int) -> None:
        # If the store has gone, the other ranks say so.
        with suppress(dist.DistError):
            while not formed.wait(_REFRESH_SECONDS):
                if (number := int(store.get(_NUMBER))) != seen:
                    store.set(_OFFER, json.dumps([seen := number, offer]))

    store.set(_OFFER, json.dumps([first := store.add(_NUMBER, 1), offer]))
    thread = threading.Thread(target=refresh, args=[first], name="ranklink-offer")
    thread.start()
    try:
        yield
    finally:
        formed.set()
        thread.join()


def _await_offer(store: Any, deadline: float, seconds: float) -> dict[str, str]:
    number = store.add(_NUMBER, 1)
    offer: dict[str, str] = {}

    def is_fresh() -> bool:
        nonlocal offer
        if not store.check([_OFFER]):
            return False
        seen, offer = json.loads(store.get(_OFFER))
        return bool(seen >= number) and offer["secret"] not in _joined

    if not run(poll(is_fresh, deadline)):
        raise Timeout(
            f"init timed out after {seconds:g} s: rank 0 has not started this process group, or "
            "uses another store or back end",
            cause=Cause.NEVER_JOINED,
            ranks=[0],
        )
    return offer
