"""The algorithms, and a choice of one for each level."""

from enum import StrEnum
from typing import NamedTuple, Self

from ranklink.collectives.schedule import Operation


class Algorithm(StrEnum):
    """An algorithm's position here is its number on the wire, so add new ones at the end."""

    NA = "na"
    RING = "ring"
    DOUBLE_RING = "double_ring"
    MESH = "mesh"
    HD = "hd"
    STAR = "star"
    PAIRWISE = "pairwise"
    PIPELINE = "pipeline"
    NHR = "nhr"
    NHR_V1 = "nhr_v1"
    NB = "nb"
    AHC = "ahc"
    AHC_BROKE = "ahc_broke"
    WHOLE_RING = "whole_ring"
    """One ring through every rank, whatever its server."""

    def serves(self, operation: Operation) -> bool:
        if self is Algorithm.STAR:
            return operation.is_rooted
        if self in (Algorithm.PIPELINE, Algorithm.AHC, Algorithm.AHC_BROKE):
            return operation in (
                Operation.ALL_REDUCE,
                Operation.ALL_GATHER,
                Operation.REDUCE_SCATTER,
            )
        if operation is Operation.ALL_TO_ALL:
            return self in (Algorithm.MESH, Algorithm.PAIRWISE)
        return self not in (Algorithm.NA, Algorithm.PAIRWISE)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Takes HCCL's spellings too. Raises ValueError."""
        word = text.strip().lower()
        return cls(_HCCL_NAMES.get(word, word))


_HCCL_NAMES = {
    "null": "na",
    "fullmesh": "mesh",
    "h-d_r": "hd",
    **dict.fromkeys(("8p_ring", "4p_ring", "np_single_ring"), "ring"),
    **dict.fromkeys(("4p_mesh", "2p_mesh", "1p_mesh", "np_mesh"), "mesh"),
    **{f"np_{name}": name for name in ("double_ring", "hd", "star")},
}
# For each level, in the order of HCCL's numbers.
_HCCL_NUMBERS = (
    "whole_ring ring mesh mesh mesh ring ring double_ring mesh hd star pairwise",
    "whole_ring hd ring pipeline star nhr nhr_v1 nb ahc ahc_broke",
    "whole_ring hd ring nhr nb pipeline",
)


class Choice(NamedTuple):
    within_server: Algorithm = Algorithm.NA
    across_servers: Algorithm = Algorithm.NA
    across_pods: Algorithm = Algorithm.NA

    def __str__(self) -> str:
        return "-".join(self).upper()

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `MESH-NHR-RING` or `8-5-2`. Raises ValueError."""
        levels = []
        words = text.lower().replace("h-d_r", "hd").split("-")
        for word, numbers in zip(words, _HCCL_NUMBERS, strict=True):
            by_number = {str(number): name for number, name in enumerate(numbers.split())}
            levels.append(Algorithm.parse(by_number.get(word.strip(), word)))
        return cls(*levels)

    @property
    def is_ahc(self) -> bool:
        """AHC takes over every level."""
        return Algorithm.AHC in self or Algorithm.AHC_BROKE in self

    @property
    def code(self) -> int:
        """The choice as it goes in a signature: four bits for each level."""
        return sum(list(Algorithm).index(each) << 4 * level for level, each in enumerate(self))

    @classmethod
    def from_code(cls, code: int) -> Self:
        known = dict(enumerate(Algorithm))
        return cls(*(known.get(code >> 4 * level & 15, Algorithm.NA) for level in range(3)))
