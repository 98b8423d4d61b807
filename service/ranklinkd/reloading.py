"""Reads the settings and the key file, at the start and again on SIGHUP."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import structlog

from ranklink.errors import Error
from ranklinkd.core.records.events import LimitsChanged
from ranklinkd.edges.monitoring.logs import Log
from ranklinkd.edges.network.peer_links import PeerLinks
from ranklinkd.edges.network.policy import Policy
from ranklinkd.edges.runtime.runner import Runner
from ranklinkd.settings import Settings
from ranklinkd.settings.keyfile import read_keys
from ranklinkd.settings.model import RELOADABLE

_log = structlog.get_logger()


def keys_of(settings: Settings) -> tuple[bytes, ...]:
    return read_keys(settings.key_file) if settings.key_file else ()


@dataclass(eq=False, repr=False)
class Reloader:
    _settings: Settings
    _load: Callable[[], Settings]
    _runner: Runner
    _policy: Policy
    _links: PeerLinks
    _log: Log

    def reload(self) -> bool:
        """Applies every reloadable setting. If either file is bad, applies none and is False."""
        old = self._settings
        try:
            new = self._load()
            changed = {name for name, value in new if value != getattr(old, name)}
            # Whether there is a key decides where the daemon listens, so that cannot change.
            fixed = set() if old.key_file and new.key_file else {"key_file"}
            applied = changed & RELOADABLE - fixed
            settings = old.model_copy(update={name: getattr(new, name) for name in applied})
            keys = keys_of(settings)
        except Error as error:
            _log.error("reload failed; the old settings stay in force", reason=str(error))
            return False
        self._settings = settings
        self._policy.identity = replace(self._policy.identity, keys=keys)
        self._policy.allowed_networks = settings.allowed_networks
        self._links.close_revoked()
        self._runner.submit(LimitsChanged(settings.limits))
        self._log.configure(settings)
        if ignored := changed - applied:
            _log.warning("these settings change only at a restart", settings=sorted(ignored))
        _log.info("reloaded", changed=sorted(applied), keys=len(keys))
        return True
