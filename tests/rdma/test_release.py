"""A rank of the first release beside one of today's, over RDMA and through failovers."""

import sysconfig
from types import SimpleNamespace

import psutil
import pytest

from tests.compat import release
from tests.rdma.test_failover import QUICK, ROUND_BYTES, bytes_of_a_round
from tests.tools.mixed_traffic import MixedTraffic
from tests.tools.ranks import start_each
from tests.tools.soft_roce import sent_by


def as_released():
    """Launch options for the release's interpreter, with the test tools' packages after its own."""
    python = release.PYTHONS["old"]
    own = sysconfig.get_path("purelib", vars={"base": python.removesuffix("/bin/python")})
    return {
        "prefix": ["sh", "-c", 'shift; exec "$0" "$@"', python],
        "PYTHONPATH": f"{own}:{sysconfig.get_path('purelib')}",
    }


@pytest.mark.soak
@pytest.mark.timeout(300)
@pytest.mark.parametrize("old", [0, 1])
def test_ranks_of_two_releases_share_rails_and_fail_over(launch, flags, cables, over, old):
    def start(function, **options):
        own = [as_released() if n == old else {} for n in (0, 1)]
        return start_each(launch, function, own, **options)

    assert release.is_built(), f"release {release.COMMIT} is not built; run `make release`"
    options = over((cables[1], 1), (cables[2], 1))
    traffic = MixedTraffic(SimpleNamespace(start=start), flags, **options, **QUICK)
    maps = psutil.Process(traffic.job.ranks[old].pid).memory_maps()
    assert release.COMMIT in next(each.path for each in maps if "ranklink/_native" in each.path)
    assert bytes_of_a_round(traffic, lambda: cables[1].sent(0)) > ROUND_BYTES
    with cables[1].muted(1):
        traffic.wait_for_a_round()
        assert bytes_of_a_round(traffic, lambda: cables[2].sent(0)) > 2 * ROUND_BYTES
        with cables[2].muted(0):
            traffic.wait_for_a_round()
            assert bytes_of_a_round(traffic, lambda: sent_by("lo")) > 2 * ROUND_BYTES
    traffic.finish()
