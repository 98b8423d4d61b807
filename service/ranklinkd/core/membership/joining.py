"""The joining rank's side: its node keeps it enrolled at the root until the job forms."""

from dataclasses import dataclass
from hashlib import sha256

from ranklink.errors import (
    Cause,
    Error,
    InvalidArgument,
    PermissionDenied,
    StaleHandle,
    Timeout,
    Unavailable,
)
from ranklinkd.core import limits
from ranklinkd.core.context import Context
from ranklinkd.core.membership.addresses import choose_addresses
from ranklinkd.core.network.links import Links
from ranklinkd.core.network.listeners import Listeners
from ranklinkd.core.records.effects import Announce
from ranklinkd.core.records.events import Join
from ranklinkd.core.records.messages import Enrol, Rejected, Withdraw
from ranklinkd.core.records.reports import UserEvent
from ranklinkd.core.records.values import Caller, JobKey, Labels, Placement, Target
from ranklinkd.core.wording import CANNOT_ENCRYPT

# How long a join that has timed out waits for the root to say who is absent.
_ROOT_ANSWER_SECONDS = 0.5
_MAX_WITHDRAWN = 4096


@dataclass(eq=False, slots=True)
class Joiner:
    call: int
    ticket: str
    job: JobKey
    request: Join
    placement: Placement
    root: str | None = None
    """The root's node, while it is linked."""

    @property
    def target(self) -> Target:
        return Target(self.request.root)

    @property
    def labels(self) -> Labels:
        return self.request.caller.labels if self.request.caller else ()

    @property
    def uids(self) -> frozenset[int]:
        return frozenset([self.request.caller.uid] if self.request.caller else [])


class Joining:
    def __init__(self, context: Context, links: Links, listeners: Listeners) -> None:
        self._context = context
        self._links = links
        self._listeners = listeners
        self.joiners: dict[str, Joiner] = {}
        self.withdrawn: dict[str, Cause] = {}
        """By ticket, why recent joins ended early, in case the root has already counted them."""
        self._roots: dict[Target, str] = {}
        self._by_target: dict[Target, dict[Joiner, None]] = {}
        self._by_session: dict[int, Joiner] = {}

    def join(self, call: int, request: Join) -> None:
        _check(request)
        if request.encrypt and not self._context.config.can_encrypt:
            raise Unavailable(f"join: node {self._context.node} {CANNOT_ENCRYPT}")
        self._listeners.refresh(request.interfaces)
        job = job_key("join", request.job, request.secret, request.caller)
        unique = repr((job, request.rank, request.request_id or self._context.new_id()))
        placement = choose_addresses(self._context, self._listeners, request)
        joiner = Joiner(call, sha256(unique.encode()).hexdigest()[:24], job, request, placement)
        if joiner.ticket in self.joiners:
            raise InvalidArgument.of("join", "request_id", request.request_id, "one not in use")
        self.withdrawn.pop(joiner.ticket, None)
        self.joiners[joiner.ticket] = joiner
        self._by_target.setdefault(joiner.target, {})[joiner] = None
        if request.caller:
            self._by_session[request.caller.session] = joiner
        self._context.defer(
            call, request.timeout, lambda: self._time_out(joiner), lambda: self._withdraw(joiner)
        )
        root = self._roots.get(joiner.target) if request.root else self._context.node
        if root:
            self._enrol(joiner, root)
        else:
            self._links.dial(joiner.target)

    def take(self, ticket: str) -> Joiner | None:
        """Removes a join from those that wait, and returns it."""
        if joiner := self.joiners.pop(ticket, None):
            del self._by_target[joiner.target][joiner]
            if not self._by_target[joiner.target]:
                del self._by_target[joiner.target]
            if caller := joiner.request.caller:
                del self._by_session[caller.session]
            # The node where a replacement has enrolled may take no part in the job.
            if joiner.request.replace and joiner.root:
                self._links.send(joiner.root, Withdraw(ticket, timed_out=False))
        return joiner

    def _enrol(self, joiner: Joiner, root: str) -> None:
        request, config = joiner.request, self._context.config
        if request.encrypt and root != config.node and not self._links.secret(root):
            problem = f"the job must be encrypted, but its root, node {root}, {CANNOT_ENCRYPT}"
            self._fail(joiner, Unavailable(f"join: {problem}", node=root))
            return
        joiner.root = root
        site = self._listeners.site(*filter(None, [self._links.local_host(root)]))
        enrol = Enrol(
            ticket=joiner.ticket,
            job=joiner.job,
            rank=request.rank,
            world_size=request.world_size,
            table=request.table,
            pid=request.caller.pid if request.caller else 0,
            endpoints=site.endpoints,
            started=request.caller.started if request.caller else 0,
            subnets=site.subnets,
            placement=joiner.placement,
            rdma=site.rdma,
            replace=request.replace,
            can_encrypt=config.can_encrypt and (not request.caller or request.caller.can_encrypt),
            encrypt=request.encrypt or config.encrypt,
        )
        self._links.send(root, enrol)

    def _withdraw(self, joiner: Joiner) -> None:
        self.take(joiner.ticket)
        self._note_withdrawn(joiner, Cause.LEFT)
        if joiner.root:
            self._links.send(joiner.root, Withdraw(joiner.ticket, timed_out=False))

    def _note_withdrawn(self, joiner: Joiner, cause: Cause) -> None:
        self.withdrawn[joiner.ticket] = cause
        if len(self.withdrawn) > _MAX_WITHDRAWN:
            del self.withdrawn[next(iter(self.withdrawn))]

    def _refuse(self, joiner: Joiner, error: Error) -> None:
        request = joiner.request
        event = UserEvent(
            "join_failed", str(error), request.job, "", request.rank, "", str(error.cause)
        )
        self._context.emit(Announce(event, joiner.uids))
        self._context.reply(joiner.call, error)

    def _fail(self, joiner: Joiner, error: Error) -> None:
        self._withdraw(joiner)
        self._refuse(joiner, error)

    def _time_out(self, joiner: Joiner) -> None:
        def blame_root() -> None:
            problem = self._links.dial_error(joiner.target)
            error = problem.reworded(f"join: cannot reach the root: {problem}")
            error.ranks = [0]
            self._fail(joiner, error)

        if joiner.root is None:
            blame_root()
            return
        # The root decides, since the generation may have formed a moment ago.
        self._links.send(joiner.root, Withdraw(joiner.ticket, timed_out=True))
        self._context.defer(
            joiner.call, _ROOT_ANSWER_SECONDS, blame_root, lambda: self._withdraw(joiner)
        )

    def on_rejected(self, message: Rejected) -> None:
        if joiner := self.take(message.ticket):
            self._note_withdrawn(joiner, Cause.LEFT)
            self._refuse(joiner, message.error)

    def of_session(self, session: int) -> Joiner | None:
        return self._by_session.get(session)

    def on_detached(self, session: int) -> None:
        if joiner := self.of_session(session):
            self._fail(joiner, StaleHandle("join: the caller's attach socket has closed"))
            self._note_withdrawn(joiner, Cause.DIED)

    def _unenrolled(self, target: Target) -> list[Joiner]:
        return [joiner for joiner in self._by_target.get(target, ()) if joiner.root is None]

    def wants(self, target: Target) -> bool:
        return bool(self._unenrolled(target))

    def on_reached(self, target: Target, node: str) -> None:
        self._roots[target] = node
        for joiner in self._unenrolled(target):
            self._enrol(joiner, node)

    def on_dial_failed(self, target: Target, error: Error) -> None:
        if not isinstance(error, Timeout):
            for joiner in self._unenrolled(target):
                self._fail(joiner, error.reworded(f"join: {error}"))

    def resend(self, node: str) -> None:
        for joiner in list(self.joiners.values()):
            if joiner.root == node:
                self._enrol(joiner, node)

    def on_link_down(self, node: str) -> None:
        self._roots = {target: root for target, root in self._roots.items() if root != node}
        for joiner in self.joiners.values():
            if joiner.root == node:
                joiner.root = None
                self._links.dial(joiner.target)


def _check(request: Join) -> None:
    if not 0 < len(request.job.encode()) <= limits.JOB_NAME_BYTES:
        expected = f"a name of 1 to {limits.JOB_NAME_BYTES} bytes"
        raise InvalidArgument.of("join", "job", request.job, expected)
    if not request.world_size:
        raise InvalidArgument.of("join", "world_size", request.world_size, "1 or more")
    if request.rank >= request.world_size:
        expected = f"a rank from 0 to {request.world_size - 1}"
        raise InvalidArgument.of("join", "rank", request.rank, expected)


def job_key(operation: str, name: str, secret: str, caller: Caller | None) -> JobKey:
    if secret:
        salted = f"{name}\0{secret}".encode()
        return JobKey(name, f"secret {sha256(salted).hexdigest()}")
    if caller is None:
        raise PermissionDenied(
            f"{operation}: a caller with no token needs a secret; set the same `secret` at every "
            "rank, or get a token from attach.sock and send it as the metadata 'ranklink-token'"
        )
    return JobKey(name, f"uid {caller.uid}")
