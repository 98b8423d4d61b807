"""Keeps the import paths of modules that have moved since the first release."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "ranklink.cli.channels": "ranklink.cli.reports.channels",
    "ranklink.cli.checks": "ranklink.cli.doctor",
    "ranklink.cli.events": "ranklink.cli.reports.events",
    "ranklink.cli.explain": "ranklink.cli.offline.explain",
    "ranklink.cli.health": "ranklink.cli.reports.health",
    "ranklink.cli.launcher": "ranklink.cli.launch.launcher",
    "ranklink.cli.measure": "ranklink.cli.bench.rank",
    "ranklink.cli.nics": "ranklink.cli.reports.nics",
    "ranklink.cli.relay": "ranklink.cli.launch.relay",
    "ranklink.cli.run": "ranklink.cli.launch.run",
    "ranklink.cli.status": "ranklink.cli.reports.status",
    "ranklink.cli.table": "ranklink.cli.offline.table",
    "ranklink.cli.watch": "ranklink.cli.reports.watch",
    "ranklink.cli.why": "ranklink.cli.reports.why",
    "ranklink.collectives.names": "ranklink.collectives.algorithms",
    "ranklink.collectives.placement": "ranklink.collectives.addressing",
    "ranklink.collectives.planner": "ranklink.collectives.scheduler",
    "ranklink.collectives.wishes": "ranklink.collectives.preferences",
}


class _Importer:
    def find_spec(self, name: str, _path: object, _target: object = None, /) -> ModuleSpec | None:
        # Subclassing importlib.abc.Loader would more than double the time of `import ranklink`.
        return ModuleSpec(name, self) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])


def install() -> None:
    """The importer goes last, so Python asks it only about modules that it has not found."""
    sys.meta_path.append(_Importer())
