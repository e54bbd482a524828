"""The commands of docs/speed.md run and give every figure. The figures themselves are not judged here."""

import json
import subprocess
import sys

import pytest

from tests import cuda_lane
from tests.every_model import MODELS
from tests.test_docs import ROOT

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]


def test_the_cpu_benchmark_prints_one_object_of_figures():
    command = [sys.executable, "-m", "benchmarks", "cpu", "--json", "--rounds", "1"]
    figures = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    names = [f"univl{stage}_vs_{padding}" for stage in (1, 2) for padding in ("padded", "longest")]
    names += [f"{pattern}_{kind}" for pattern in ("sparse", "dense") for kind in ("source", "prepared")]
    names += ["loader_vs_plain", "background_over_blocking", "trainer_megabytes", *(f"{m}_mfu" for m in MODELS)]
    assert all(figures[name] > 0 for name in names)


@pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))
def test_the_host_benchmark_has_a_row_for_each_model_from_steps_that_neither_wait_nor_compile():
    command = [sys.executable, "-m", "benchmarks", "host", "--json"]
    figures = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert list(figures["host_over_budget"]) == MODELS
    assert all(
        row["replays"] and not row["waits"] and not row["compilations_after_warm_up"] for row in figures["stages"]
    )
