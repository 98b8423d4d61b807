"""Seeded random jobs with injected faults, checked byte for byte against a model."""

import random

import pytest

from tests.chaos import faults
from tests.chaos.job import RandomJob
from tests.tools.daemons import eventually

FAULTS_PER_SEED = 100
QUICK_SEEDS, SEEDS = 4, 100


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=[pytest.mark.soak] * (n >= QUICK_SEEDS)) for n in range(SEEDS)],
)
def test_random_jobs(start_nodes, launch, scratch, seed):
    chance, daemons, injected = random.Random(seed), start_nodes(2), 0
    while injected < FAULTS_PER_SEED:
        job = RandomJob(chance, launch, daemons, scratch)
        while injected < FAULTS_PER_SEED and len(job.model.live) > 1:
            job.run(job.model.tidy())
            if chance.random() < 0.3:
                faults.none(job)
            job.run(job.model.traffic())
            (fault,) = chance.choices([*faults.WEIGHTS], [*faults.WEIGHTS.values()])
            print(f"fault {injected}: {fault.__name__}, among ranks {job.model.live}")
            injected += fault(job) is not False
        job.close()
        eventually(lambda: not any(daemon.held() for daemon in daemons))
