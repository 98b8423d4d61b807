"""Joins a job by what rank 0 offers in PyTorch's store.

A store may hold the keys of earlier groups and attempts. So each rank takes a number, and trusts
only an offer that has seen it. Rank 0 keeps its offer up to date until the job has formed.
"""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ranklink import _daemon, _membership, _options, _place
from ranklink._environment import variable
from ranklink._steps import poll, run
from ranklink.errors import Cause, Timeout
from ranklink.group import Group, group_of
from ranklink.v1.node_pb2 import DescribeHostRequest, DescribeHostResponse

_NUMBER = "ranklink/number"
_OFFER = "ranklink/offer"
_REFRESH_SECONDS = 0.002

# Rank 0 may still be offering a job that has formed, when a quick rank is back for the next.
_joined: set[str] = set()


def join(store: Any, rank: int, size: int, seconds: float, label: str) -> Group:
    """`label` is empty for the default group."""
    deadline = time.monotonic() + seconds
    options = _options.resolve(rank=rank, world_size=size, timeout=seconds)
    if label:
        # A table describes the whole launch.
        options = replace(options, job=f"{options.job}/{label}", rank_table=None)

    def join_by(offer: dict[str, str]) -> Group:
        root = variable("RANKLINK_ROOT") or offer["root"]
        chosen = replace(options, job=offer["job"], secret=offer["secret"], root=root)
        member = run(_membership.join(chosen, deadline))
        _joined.add(chosen.secret)
        return group_of(member)

    if rank > 0:
        return join_by(_await_offer(store, deadline, seconds))
    # A job is its name and its secret, so nothing of an earlier attempt can join this one.
    offer = {"job": options.job, "secret": secrets.token_hex(16), "root": _own_root(deadline)}
    with _offering(store, offer):
        return join_by(offer)


def _own_root(deadline: float) -> str:
    while True:
        daemon = run(_daemon.connect(_place.find(None), deadline))
        with closing(daemon), suppress(_daemon.Disconnected):
            return run(daemon.call(DescribeHostRequest(), DescribeHostResponse, deadline)).root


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
