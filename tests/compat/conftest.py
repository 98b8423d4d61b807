import pytest

from tests.compat import release
from tests.compat.job import Job
from tests.compat.release import PYTHONS
from tests.tools.daemons import free_port


@pytest.fixture(scope="session", autouse=True)
def _needs_the_release():
    assert release.is_built(), f"release {release.COMMIT} is not built; run `make release`"


@pytest.fixture
def start_mixed(make_daemon, key_file, scratch):
    jobs = []

    def start(ranks, daemons):
        port, key = free_port(), f"--key-file={key_file}"
        hosts = range(2, 2 + len(daemons))
        nodes = [make_daemon(key, listen=[f"127.0.0.{host}:{port}"]) for host in hosts]
        for node, age in zip(nodes, daemons, strict=True):
            node.command[0] = PYTHONS[age]
            node.start(wait=False)
        jobs.append(Job(scratch, ranks, nodes))
        return jobs[-1], nodes

    yield start
    for job in jobs:
        job.close()
