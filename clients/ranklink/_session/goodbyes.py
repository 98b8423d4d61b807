"""How a rank shows that it has left, and not died, when its daemon does not answer Leave."""

import os
from contextlib import suppress

from ranklink._session.member import Member
from ranklink.errors import Error
from ranklink.v1.types_pb2 import Fault

# With these it fits in the page.
_LONGEST_MESSAGE = 2000
_MOST_RANKS = 128


def show(member: Member, farewell: Error) -> None:
    """A daemon that is only slow or stopped reads the page when it sees the rank go."""
    member.waits.show_goodbye(_fault(farewell))


def write(member: Member, farewell: Error) -> None:
    """A daemon that starts later reads the file. The run directory may be read-only."""
    path = member.daemon.place.directory / f"goodbyes/{member.roster.generation}-{member.rank}"
    with suppress(OSError), path.open("xb") as file:
        # The daemon may be another user.
        os.fchmod(file.fileno(), 0o644)
        file.write(_fault(farewell).SerializeToString())


def _fault(farewell: Error) -> Fault:
    fault = Fault(**farewell.fault_fields())
    fault.message = fault.message.encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
    del fault.ranks[_MOST_RANKS:]
    return fault
