"""The daemon's settings: their model, where their values come from, and the cluster key."""

from ranklinkd.settings.model import Settings
from ranklinkd.settings.sources import load
from ranklinkd.settings.values import DEFAULT_PORT

__all__ = ["DEFAULT_PORT", "Settings", "load"]
