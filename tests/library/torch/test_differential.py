"""Random programs give the same values, layouts and version counters on Gloo and on ranklink."""

import warnings

import pytest
import torch.distributed as dist

from tests.library.torch import programs


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("is_remote", [False, True], ids=["one node", "two nodes"])
def test_random_programs_agree_with_gloo(spawn, daemon, nodes, repeats, is_remote):
    seeds = range(is_remote, repeats(20, 400), 2)

    def rank(_rank):
        warnings.simplefilter("ignore", FutureWarning)
        groups = {
            backend: [dist.new_group(ranks, backend=backend) for ranks in programs.GROUPS]
            for backend in ("gloo", "ranklink")
        }
        differences, operations = [], set()
        for seed in seeds:
            for call in programs.draw(seed, 60):
                theirs, ours = (programs.run(call, each) for each in groups.values())
                operations |= {call.operation} if ours else set()
                if ours != theirs:
                    differences.append(f"{call}\n  gloo: {theirs!s:.600}\n  ours: {ours!s:.600}")
        return "\n".join(differences[:20]), operations

    results = spawn(rank, programs.SIZE, on=nodes if is_remote else [daemon])
    for differences, operations in results:
        assert not differences, differences
        assert operations == set(programs.OPERATIONS)
