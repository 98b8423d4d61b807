"""Notices that another node is dead or cut off. edges/ranks/liveness.py does so for a rank here.

A link that goes silent is only dialled again, which does no harm if its daemon was just busy. The
node is lost when the dials go unanswered too, since even a stopped daemon's kernel answers them.
membership/jobs.py then fails the node's ranks.
"""

from ranklinkd.core.context import Action, Context, Timer

# These three are fractions of node_timeout.
DIAL_TIMEOUT = 0.15
_PING_INTERVAL = 0.1
_LOST_AFTER = 0.85

_SILENT_PINGS = 3
_UNANSWERED_DIALS = 2


class Heartbeat:
    """Pings over one link, and calls `on_silent` if nothing comes back.

    It counts pings and not seconds, so that a stall of this daemon is not blamed on its peer.
    """

    def __init__(self, context: Context, ping: Action, on_silent: Action) -> None:
        self._context = context
        self._ping = ping
        self._on_silent = on_silent
        self._interval = context.config.node_timeout * _PING_INTERVAL
        self._timer = context.after(self._interval, self._beat)
        self.on_heard()

    def on_heard(self) -> None:
        self.heard_at, self._silent_pings = self._context.now, 0

    def stop(self) -> None:
        self._context.stop(self._timer)

    def _beat(self) -> None:
        self._silent_pings += 1
        if self._silent_pings > _SILENT_PINGS:
            self._on_silent()
        else:
            self._ping()
            self._timer = self._context.after(self._interval, self._beat)


class LossDetector:
    """Follows the dials to one node, and calls `on_lost` if it stays silent for too long."""

    def __init__(self, context: Context, heard_at: float, on_lost: Action) -> None:
        self._context = context
        self._heard_at = heard_at
        self._on_lost = on_lost
        self._unanswered = 0
        self._timer: Timer | None = None

    def on_answer(self) -> None:
        """A refusal is an answer too."""
        self.stop()
        self._heard_at, self._unanswered = self._context.now, 0

    def on_silence(self, *, may_be_lost: bool) -> None:
        self._unanswered += 1
        if may_be_lost and self._unanswered >= _UNANSWERED_DIALS:
            self.stop()
            lost_at = self._heard_at + self._context.config.node_timeout * _LOST_AFTER
            self._timer = self._context.after(lost_at - self._context.now, self._on_lost)

    def stop(self) -> None:
        self._context.stop(self._timer)
