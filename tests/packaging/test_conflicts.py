"""ranklink's requirements can be met together with those of packages that pin the same ones."""

import sys

import pytest

from tests.tools.paths import ROOT
from tests.tools.wheels import run

# The answers depend on what the package index offers on the day.
pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    "other",
    [
        "wandb==0.25",
        "opentelemetry-exporter-otlp==1.41",
        "tensorflow==2.19",
        "vllm==0.8",
        "vllm==0.19",
    ],
)
def test_it_resolves_beside(other):
    command = [ROOT / ".tools/uv/bin/uv", "pip", "compile", "--python", sys.executable]
    inputs = ["--extra", "torch", ROOT / "pyproject.toml", "-"]
    pins = run(*command, *inputs, input=f"{other}.*")
    assert f"\n{other}." in pins
    assert "\ngrpcio-reflection==" in pins
    assert "\ntorch==" in pins
