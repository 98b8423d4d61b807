"""The shorter schedules, which a group takes from its second collective on."""

import numpy as np
import pytest

import ranklink
from ranklink.collectives.schedule import Operation
from tests.library.collectives.test_segment import MISMATCHES, run
from tests.tools.inside import raises


@pytest.mark.parametrize("size", [2, 4, pytest.param(11, marks=pytest.mark.soak)])
def test_results_have_the_same_bits_as_by_the_full_schedule(launch, size):
    def rank(group):
        group.barrier()
        for seed, count in enumerate((1, 37, 1500, 150_000)):
            for operation in list(Operation)[1:]:
                call = operation, count, "max" if seed == 1 else "avg", seed % size, seed
                with group.new_group(range(size)) as fresh:
                    assert run(group, *call) == run(fresh, *call), call

    launch(rank, size, RANKLINK_TRANSPORT="tcp")


def test_a_plan_needs_no_scratch_for_a_shortcut(launch):
    def rank(group):
        out = np.zeros(group.size)
        with group.capture(scratch=bytearray()) as plan:
            group.all_gather(out, np.full(1, float(group.rank)))
        for _ in range(3):
            out[:] = -1
            plan.run()
            assert out.tolist() == [0, 1, 2, 3]

    launch(rank, 4, RANKLINK_TRANSPORT="tcp")


def test_every_rank_sees_a_mismatch(launch):
    def rank(group):
        for field, call in MISMATCHES.items():
            with group.new_group(range(group.size)) as subgroup:
                subgroup.barrier()
                with raises(ranklink.Mismatch, f"{field.partition(',')[0]} differs"):
                    call(subgroup, group.rank == 2)

    launch(rank, 4, RANKLINK_TRANSPORT="tcp")


@pytest.mark.parametrize("extra", [0, 1], ids=["agreed", "unexpected"])
def test_one_pair_s_uneven_splits_are_checked_by_every_rank(launch, extra):
    def rank(group):
        group.barrier()
        sent = [[1, 1, 1], [1, 1, 2], [1, 1, 1]]
        incoming = [each[group.rank] for each in sent]
        sent[1][2] += extra
        out, data = np.zeros(sum(incoming)), np.full(sum(sent[group.rank]), group.rank + 1.0)
        if extra:
            with raises(ranklink.Mismatch):
                group.all_to_all(out, data, incoming, sent[group.rank])
        else:
            group.all_to_all(out, data, incoming, sent[group.rank])
            assert np.array_equal(out, np.repeat([1, 2, 3], incoming))

    launch(rank, 3, RANKLINK_TRANSPORT="tcp")
