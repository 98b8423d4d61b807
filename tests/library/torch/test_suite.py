"""PyTorch's own tests, as far as Gloo passes them on CPU. The lists in suite/ name them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.tools.paths import ROOT

SUITE = Path(__file__).parent / "suite"
PYTEST = [sys.executable, "-m", "pytest", "-q", "--noconftest", "--config-file=/dev/null"]
PYTEST += ["--disable-plugin-autoload", "-p", "no:cacheprovider", "-p", "driver", "--rootdir=."]

# Each test keeps two cores busy.
pytestmark = [pytest.mark.alone, pytest.mark.timeout(900)]


@pytest.fixture
def check(daemon, scratch):
    """Runs the tests in a list, two at once. A skipped test counts as a failure."""

    def check(listing, directory, *options):
        names = (SUITE / listing).read_text().split()

        def check_half(half):
            ours, temporary = names[half::2], scratch / str(half)
            temporary.mkdir()
            environment = os.environ | {
                "PYTHONPATH": SUITE,
                "RANKLINK_RUN_DIR": daemon.run_dir,
                "TEMP_DIR": temporary,
                "TMPDIR": temporary,
                "OMP_NUM_THREADS": "1",
            }
            command = [*PYTEST, *options, *ours]
            done = subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, text=True
            )
            output = done.stdout[-20000:] + done.stderr[-2000:]
            assert done.returncode == 0, output
            assert done.stdout.splitlines()[-1].startswith(f"{len(ours)} passed"), output

        with ThreadPoolExecutor() as pool:
            list(pool.map(check_half, range(2)))

    return check


def test_the_tests_in_pytorch_s_wheel_pass(check):
    check("wheel_tests.txt", SUITE)


def test_pytorch_s_tests_of_functional_collectives_dtensor_and_fsdp2_pass(check):
    check("source_tests.txt", ROOT / ".tools/torch-tests", "-p", "source_tests")
