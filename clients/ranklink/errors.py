"""The errors that ranklink raises, in the library and in the daemon alike."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, ClassVar, Protocol, Self


class Cause(StrEnum):
    """The values of `Error.cause`. Each compares equal to its text, such as `"died"`."""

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
    EXCLUDED = "excluded"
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

    A rank that leaves because of an error passes it on, so its peers raise the same type, cause
    and ranks.

    Attributes:
        cause: A `Cause`, as text.
        ranks: The ranks at fault, starting with the first to fail.
        node: Where that rank runs, or `None`.
        pid: Its process id, or `None`.
        details: Facts about the call, each of which is an attribute too. A transfer has `job`,
            `group`, `rank`, `operation`, `peer`, `peer_node`, `tag` and `waited`.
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
    def about(
        cls, rank: int, node: str, pid: int, cause: str, problem: str = "", *, deed: str = ""
    ) -> Self:
        """Makes an error that names a rank and where it runs. `pid` is 0 if it is not known.

        `problem` ends the sentence, as "has died" does. `deed` is its name in the first release.
        """
        where = f"node {node}, pid {pid}" if pid else f"node {node}"
        message = f"rank {rank} ({where}) {problem or deed}"
        return cls(message, cause=cause, ranks=[rank], node=node, pid=pid or None)

    def reworded(self, message: str, **details: Any) -> Self:
        """Returns a copy with another message and more details."""
        return type(self)(
            message,
            cause=self.cause,
            ranks=self.ranks,
            node=self.node,
            pid=self.pid,
            details=self.details | details,
        )

    def fault_fields(self) -> dict[str, Any]:
        """Returns the fields of the `ranklink.v1.Fault` that carries this error."""
        return {
            "type": type(self).__name__,
            "cause": str(self.cause),
            "message": str(self).encode(errors="backslashreplace").decode()[:_MAX_MESSAGE_LENGTH],
            "ranks": self.ranks,
            "node": self.node,
            "pid": self.pid,
        }

    @staticmethod
    def from_fault(fault: Fault) -> "Error":
        """Makes the error that a `ranklink.v1.Fault` carries."""
        kind = next((k for k in Error.__subclasses__() if k.__name__ == fault.type), Error)
        return kind(
            fault.message[:_MAX_MESSAGE_LENGTH],
            cause=fault.cause[:_MAX_VALUE_LENGTH],
            ranks=fault.ranks,
            node=fault.node[:_MAX_VALUE_LENGTH] or None,
            pid=fault.pid or None,
        )


class InvalidArgument(Error, ValueError):
    """An argument is wrong. Nothing was done."""

    default_cause = Cause.INVALID

    @classmethod
    def of(cls, operation: str, parameter: str, value: object, expected: str) -> Self:
        """Makes an error that names the call, the argument and what was expected."""
        shown = repr(value)
        if len(shown) > _MAX_VALUE_LENGTH:
            shown = f"{shown[:_MAX_VALUE_LENGTH]}..."
        return cls(f"{operation}: {parameter} is {shown}; expected {expected}")


class Mismatch(Error):
    """Two ranks differ in a size, dtype, collective, transport, world size, table or version."""

    default_cause = Cause.MISMATCH


class Timeout(Error, TimeoutError):
    """A wait reached its deadline. The daemons follow the chain of waits to the rank at fault.

    | Cause | Meaning |
    | --- | --- |
    | `never_joined` | Some ranks did not call `init`. |
    | `initializing` | The rank table's writer did not complete it. |
    | `not_calling` | A rank is alive, but has not made the matching call. |
    | `frozen` | A rank's process is stopped, or its cgroup is frozen. |
    | `deadlock` | Ranks wait for each other in a cycle. |
    | `daemon_down` | A daemon is not running, or does not answer. |
    | `link_down` | A node is out of reach, or a connection carries no packets. |

    A time-out under 0.1 s counts as a poll, and blames the call's own peers as `not_calling`.
    """

    default_cause = Cause.NOT_CALLING

    def __reduce__(self) -> tuple[Any, ...]:
        # OSError's own version would drop the fields.
        return type(self), self.args, self.__dict__


class PeerLost(Error):
    """A rank that the call needs is gone. Its messages that arrived whole can still be received.

    | Cause | Meaning |
    | --- | --- |
    | `died` | Its process ended, or its lease ran out. |
    | `left` | It closed its group. |
    | `node_lost` | Its node is cut off. |
    | `excluded` | Another rank has named it in `shrink`. |
    | `link_down` | It may be alive, but the connection dropped or stayed silent. |
    """

    default_cause = Cause.DIED


class StaleHandle(Error):
    """A channel, region or group was used after its end, or in a forked child."""

    default_cause = Cause.STALE


class Unavailable(Error):
    """Something is missing: an engine, a transport, a key, memory or descriptors."""

    default_cause = Cause.UNAVAILABLE


class PermissionDenied(Error):
    """Cluster keys differ, or the run directory is unsafe or closed to this user."""

    default_cause = Cause.DENIED


_MAX_VALUE_LENGTH = 240
# An error travels in gRPC trailers, and in one packet of the attach socket.
_MAX_MESSAGE_LENGTH = 2000
