"""The errors that ranklink raises, in the library and in the daemon alike."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, ClassVar, Protocol, Self


class Cause(StrEnum):
    """Why a call failed. Compares equal to its text."""

    INVALID = "invalid"
    MISMATCH = "mismatch"
    NEVER_JOINED = "never_joined"
    NOT_CALLING = "not_calling"
    FROZEN = "frozen"
    DEADLOCK = "deadlock"
    DAEMON_DOWN = "daemon_down"
    LINK_DOWN = "link_down"
    DIED = "died"
    LEFT = "left"
    NODE_LOST = "node_lost"
    STALE = "stale"
    UNAVAILABLE = "unavailable"
    INITIALIZING = "initializing"
    DENIED = "denied"

    def __repr__(self) -> str:
        return repr(self.value)


class Fault(Protocol):
    """An error on the wire: the message ranklink.v1.Fault."""

    type: str
    cause: str
    message: str
    node: str
    pid: int

    @property
    def ranks(self) -> Iterable[int]: ...


class Error(Exception):
    """The base of every ranklink error.

    `ranks` are the ranks at fault, the first failure leading. `node` and `pid` say where that
    rank runs, when known. `details` describes the call that failed: job, operation, tag and so on.
    """

    default_cause: ClassVar[Cause] = Cause.UNAVAILABLE

    def __init__(
        self,
        message: str,
        *,
        cause: str | None = None,
        ranks: Iterable[int] = (),
        node: str | None = None,
        pid: int | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.cause = cause or self.default_cause
        self.ranks = list(ranks)
        self.node = node
        self.pid = pid
        self.details = details or {}

    def __getattr__(self, name: str) -> Any:
        """Each of the details is an attribute too."""
        try:
            return self.__dict__["details"][name]
        except KeyError:
            raise AttributeError(f"this {type(self).__name__} has no {name!r}") from None

    @classmethod
    def about(cls, rank: int, node: str, pid: int, cause: str, deed: str) -> Self:
        """An error that names a rank and where it runs. `pid` is 0 if it is not known."""
        where = f"node {node}, pid {pid}" if pid else f"node {node}"
        message = f"rank {rank} ({where}) {deed}"
        return cls(message, cause=cause, ranks=[rank], node=node, pid=pid or None)

    def reworded(self, message: str, **details: Any) -> Self:
        """The same fault as a new exception, so that no two raises share a traceback."""
        return type(self)(
            message,
            cause=self.cause,
            ranks=self.ranks,
            node=self.node,
            pid=self.pid,
            details=self.details | details,
        )

    def fault_fields(self) -> dict[str, Any]:
        """The fields of the Fault that carries this error to another process."""
        return {
            "type": type(self).__name__,
            "cause": str(self.cause),
            "message": str(self).encode(errors="backslashreplace").decode()[:_LONGEST_MESSAGE],
            "ranks": self.ranks,
            "node": self.node,
            "pid": self.pid,
        }

    @staticmethod
    def from_fault(fault: Fault) -> "Error":
        kind = next((k for k in Error.__subclasses__() if k.__name__ == fault.type), Error)
        return kind(
            fault.message[:_LONGEST_MESSAGE],
            cause=fault.cause[:_LONGEST_VALUE],
            ranks=fault.ranks,
            node=fault.node[:_LONGEST_VALUE] or None,
            pid=fault.pid or None,
        )


class InvalidArgument(Error, ValueError):
    """An argument is wrong. Nothing was done."""

    default_cause = Cause.INVALID

    @classmethod
    def of(cls, operation: str, parameter: str, value: object, expected: str) -> Self:
        shown = repr(value)
        if len(shown) > _LONGEST_VALUE:
            shown = f"{shown[:_LONGEST_VALUE]}..."
        return cls(f"{operation}: {parameter} is {shown}; expected {expected}")


class Mismatch(Error):
    """Two ranks disagree about something that must be the same at both."""

    default_cause = Cause.MISMATCH


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""

    default_cause = Cause.NOT_CALLING

    def __reduce__(self) -> tuple[Any, ...]:
        # OSError's own version would drop the fields.
        return type(self), self.args, self.__dict__


class PeerLost(Error):
    """A rank that the call depends on is gone."""

    default_cause = Cause.DIED


class StaleHandle(Error):
    """A channel, region or group was used after its end, or in a forked child."""

    default_cause = Cause.STALE


class Unavailable(Error):
    """Something that the call needs is missing on this host."""

    default_cause = Cause.UNAVAILABLE


class PermissionDenied(Error):
    """The caller, or its daemon, did not prove a right to do this."""

    default_cause = Cause.DENIED


_LONGEST_VALUE = 240
# An error travels in gRPC trailers, and in one packet of the attach socket.
_LONGEST_MESSAGE = 2000
