"""Finds connections that stay open but carry no packets. Their channels heal, or are given up."""

from dataclasses import dataclass, field

from ranklink._async.steps import Steps, pause
from ranklink._channels.channel_table import ChannelTable
from ranklink._channels.end import End
from ranklink._daemon.session import Session
from ranklink._diagnosis.page import Page, shown_peers
from ranklink._liveness.dead_peers import DeadPeers, states_of
from ranklink._liveness.healing import Healer
from ranklink._native import Descriptor
from ranklink._state.runtime import Runtime
from ranklink.errors import Cause

# Fractions of node_timeout. The kernel doubles its pause after each try, so a connection that is
# examined by 40% has had another try by 80%.
_EXAMINE_AFTER = 0.3
_CUT_AFTER = 0.7
_MAX_PAUSE = 0.05
# Shorter silences are usual: the kernel sends a lost packet again after 0.2 s.
_MIN_SILENCE_SECONDS = 0.5
# A new connection costs little, so it is asked for once a packet has been sent again this often.
_HEAL_AFTER_TRIES = 3
_PAUSE = 0.25
# Looking at a channel takes about a microsecond, so watching takes about 1% of a core at most.
_PAUSE_PER_CHANNEL = 0.0001

_Silences = dict[End, tuple[float, int]]
"""For each end, the seconds of silence and the count of unanswered packets."""


@dataclass(eq=False, repr=False)
class SilentConnections:
    """It runs on the background thread."""

    _runtime: Runtime
    _session: Session
    _channels: ChannelTable
    _page: Page
    _dead_peers: DeadPeers
    _healer: Healer
    _is_watching: bool = False
    _examined: dict[End, int] = field(default_factory=dict)
    """A silent end's unanswered packets at a moment when its peer's node was reachable."""

    def watch(self, end: End, descriptors: list[Descriptor]) -> None:
        timeout = self._session.daemon.node_timeout
        if descriptors and end.driver.keep_alive(descriptors, timeout) and not self._is_watching:
            self._is_watching = True
            self._runtime.background.start(self._watch())

    def _watch(self) -> Steps[None]:
        before: _Silences = {}
        while True:
            timeout = self._session.daemon.node_timeout
            wanted = max(_PAUSE, _PAUSE_PER_CHANNEL * len(self._channels.ends()))
            yield from pause(min(wanted, _MAX_PAUSE * timeout))
            silent = self._find_silent()
            # A probe that is on its way counts as unanswered too, but not twice in a row.
            lasting = {end: silence for end, silence in silent.items() if end in before}
            before = silent
            self._page.show_silent(shown_peers(end.info.peer for end in lasting))
            self._healer.on_silences(
                {
                    end: seconds
                    for end, (seconds, unanswered) in lasting.items()
                    if end.info.heals
                    and (unanswered >= _HEAL_AFTER_TRIES or seconds >= _EXAMINE_AFTER * timeout)
                }
            )
            others = {end: silence for end, silence in lasting.items() if not end.info.heals}
            yield from self._examine(others, timeout)

    def _find_silent(self) -> _Silences:
        with self._runtime.lock:
            found = self._runtime.worker.silent_channels(_MIN_SILENCE_SECONDS)
            return {
                end: (seconds, unanswered)
                for native_id, seconds, unanswered in found
                if (end := self._channels.opened_on(native_id))
            }

    def _examine(self, silent: _Silences, timeout: float) -> Steps[None]:
        """Cuts a connection only once it has lost a packet while the peer's node was reachable.

        If the whole node is out of reach, the daemons decide whether to wait for it.
        """
        known = self._examined = {e: count for e, count in self._examined.items() if e in silent}
        new = {}
        for end, (seconds, unanswered) in silent.items():
            if end not in known and seconds >= _EXAMINE_AFTER * timeout:
                new[end] = unanswered
            elif end in known and unanswered > known[end] and seconds >= _CUT_AFTER * timeout:
                reason = f"its connection has carried no packet for {seconds:.1f} s"
                self._dead_peers.give_up(end, reason)
        if new:
            states = yield from states_of(self._session, (end.info.peer for end in new))
            for end, unanswered in new.items():
                if states.get(end.info.peer, Cause.LINK_DOWN) != Cause.LINK_DOWN:
                    known[end] = unanswered
