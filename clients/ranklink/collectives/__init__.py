"""Turns a collective call into one rank's schedule, with no I/O.

`selection` picks an algorithm for each level of the `layout`. `scheduler` builds the schedule:
`patterns` say who sends which slice to whom, `compose` joins the levels, and `addressing` finds the
memory. `program` writes the result for the native module.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """In the first release, `import ranklink` loaded these modules. Now the first use does."""
        if name.isidentifier() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
