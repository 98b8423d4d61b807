"""The algorithms that a user asks for, by `algorithm=`, RANKLINK_ALGO or HCCL_ALGO."""

import re
from typing import NamedTuple

from ranklink.collectives.algorithms import Algorithm, Choice
from ranklink.collectives.layout import Layout
from ranklink.collectives.schedule import Operation
from ranklink.errors import InvalidArgument

_PLAIN = [each for each in Algorithm if each not in (Algorithm.NA, Algorithm.WHOLE_RING)]
_OPERATIONS = {each.replace("_", ""): each for each in Operation}
# HCCL_ALGO may name these operations, which have no algorithm here.
_POINT_TO_POINT = ("send", "receive", "sendrecv")
_LEVEL = re.compile(r"level([0-3]):(.+)")


class Preference(NamedTuple):
    asked: Algorithm | Choice = Algorithm.NA
    """A single algorithm applies across servers, or else to the outermost level."""
    source: str = ""
    is_strict: bool = False
    """Whether an algorithm that does not suit the operation is an error. If not, it is ignored."""

    def resolve(self, operation: Operation, layout: Layout) -> Choice:
        levels = [self.asked] if isinstance(self.asked, Algorithm) else list(self.asked)
        if self.is_strict and any(not a.serves(operation) for a in levels if a is not Algorithm.NA):
            raise _refusal(operation, str(self.asked))
        if isinstance(self.asked, Choice):
            return self.asked
        if self.asked is Algorithm.WHOLE_RING:
            return Choice(*[self.asked] * 3)
        # A barrier has no levels.
        is_across_servers = layout.widths[1] > 1 and operation is not Operation.BARRIER
        level = 1 if is_across_servers else layout.top
        return Choice(*(self.asked if each == level else Algorithm.NA for each in range(3)))


def _refusal(operation: Operation, value: object) -> InvalidArgument:
    names = ", ".join(each for each in _PLAIN if each.serves(operation))
    expected = f"one of {names}, or one for each of three levels, joined by '-'"
    return InvalidArgument.of(operation, "algorithm", value, expected)


def _parse(text: str) -> Algorithm | Choice:
    return Choice.parse(text) if text.count("-") >= 2 else Algorithm.parse(text)


def from_argument(operation: Operation, value: object) -> Preference:
    try:
        if isinstance(value, str):
            return Preference(_parse(value), "algorithm=", is_strict=True)
    except ValueError:
        pass
    raise _refusal(operation, value)


def from_setting(name: str, text: str) -> dict[Operation, Preference]:
    """Takes `CHOICE` or `OPERATION=CHOICE/...`, where a choice may be `level0:NAME;level1:...`."""
    preferred: dict[Operation, Preference] = {}
    entries = [each.rpartition("=") for each in "".join(text.lower().split()).split("/") if each]
    try:
        # An entry for one operation wins over one for all.
        for named, _, value in sorted(entries, key=lambda entry: bool(entry[0])):
            preference = Preference(_parse_levels(value) if ":" in value else _parse(value), name)
            if not named:
                preferred |= dict.fromkeys(Operation, preference)
            elif named not in _POINT_TO_POINT:
                preferred[_OPERATIONS[re.sub(r"_|(?<=all)vc?$", "", named)]] = preference
    except (KeyError, ValueError):
        expected = (
            "a choice such as nhr, MESH-NHR-RING or level0:NA;level1:ring, or entries such as "
            f"all_reduce=ring joined by '/'; the algorithms are {', '.join(_PLAIN)}"
        )
        raise InvalidArgument.of("init", name, text, expected) from None
    return preferred


def _parse_levels(text: str) -> Choice:
    levels: dict[int, Algorithm] = {}
    for part in filter(None, text.split(";")):
        if not (match := _LEVEL.fullmatch(part)) or int(match[1]) in levels:
            raise ValueError(part)
        levels[int(match[1])] = Algorithm.parse(match[2])
    return Choice(*(levels.get(level, Algorithm.NA) for level in range(3)))
