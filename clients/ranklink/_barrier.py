"""A dissemination barrier: in round k each rank signals the one 2^k above it."""

from ranklink import _checks, _faults, _lanes, _native
from ranklink._collective import Collective
from ranklink._member import Member
from ranklink._steps import Steps
from ranklink._transfer import Transfer
from ranklink.errors import Error, PeerLost, StaleHandle
from ranklink.v1.diagnosis_pb2 import Wait

# Keeps a barrier's messages apart from the user's, whatever their tags.
_CONTEXT = 1
# A rank that dies just after a barrier has done its part, so the barrier gets time to complete.
_GRACE_SECONDS = 0.5


class Barrier:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._distances = [1 << k for k in range((member.size - 1).bit_length())]
        self._waiting: set[_native.Pending] = set()
        self._error: Error | None = None
        self._entered = 0
        self._inbox = bytearray()
        member.on_death.append(
            lambda error: member.background.loop.call_later(_GRACE_SECONDS, self._doom, error)
        )

    def _partners(self, sign: int) -> list[int]:
        member = self._member
        return [(member.rank + sign * distance) % member.size for distance in self._distances]

    def enter(self, timeout: float | None) -> Steps[None]:
        member = self._member
        member.check("barrier")
        deadline = _checks.deadline("barrier", timeout, member.options.transfer_timeout)
        self._entered += 1
        return self._recorded(self._entered, deadline)

    def start(self, timeout: float | None) -> Collective:
        steps = self.enter(timeout)
        return Collective(self._member, Wait(operation="barrier", collective=self._entered), steps)

    def _recorded(self, number: int, deadline: float) -> Steps[None]:
        with self._member.recording(_native.Deed.BARRIER, tag=number):
            yield from self._run(number, deadline)

    def _run(self, number: int, deadline: float) -> Steps[None]:
        member = self._member
        above, below = self._partners(+1), self._partners(-1)
        _lanes.ensure(member, *above)
        try:
            # A rank that has gone cannot have passed a barrier that this one is only entering.
            self._error = self._error or next(iter(member.gone.copy().values()), None)
            for tag, (target, source) in enumerate(zip(above, below, strict=True)):
                if self._error:
                    raise member.failed(self._error.reworded(f"barrier: {self._error}"))
                worker = member.worker
                sent = worker.send(b"", target, tag, _CONTEXT, None, True)
                heard = worker.recv(self._inbox, source, tag, _CONTEXT, None, True)
                for pending in (heard, sent):
                    assert isinstance(pending, _native.Pending)
                    yield from self._finish(pending, number, deadline)
        except PeerLost as error:
            self._pass_on(error, above)
            raise
        except Error as error:
            self._break(error)
            raise
        except BaseException:
            message = f"the group broke when rank {member.rank}'s barrier was interrupted half-way"
            self._break(StaleHandle(message, ranks=[member.rank]))
            raise

    def _finish(self, pending: _native.Pending, number: int, deadline: float) -> Steps[None]:
        self._waiting.add(pending)
        try:
            yield from Transfer(self._member, None, pending, None, ("barrier", number)).finish(
                deadline
            )
        finally:
            self._waiting.discard(pending)

    def _pass_on(self, error: Error, above: list[int]) -> None:
        """Fails those who wait for this rank's signals. Their other messages go on as before."""
        self._error = self._error or _faults.at_its_source(error)
        for target in above:
            self._member.worker.lane(target).seal(_CONTEXT, _faults.pack(self._error))

    def _break(self, error: Error) -> None:
        self._error = self._error or error
        self._member.worker.close_lanes(_faults.pack(_faults.at_its_source(error)))

    def _doom(self, error: Error) -> None:
        self._error = self._error or error
        for pending in self._waiting.copy():
            pending.abandon(_faults.pack(error))
