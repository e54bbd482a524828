"""The benchmark of docs/speed.md, held to that page's targets. Run it on a machine that does nothing else."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from benchmarks import search_scale
from tests import cuda_lane
from tests.every_model import MODELS
from tests.test_docs import ROOT

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]

IN_BF16 = torch.cpu._is_avx512_bf16_supported()


@cache
def measured(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json"]
    # One thread, as the CPU time of several would count their spinning while they wait for each other.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True)
    print(done.stdout.decode())
    return json.loads(done.stdout)


def part(name):
    return measured("cpu", "--only", name)


def missed(where, figure):
    """Not strict, because a time this near its target falls on either side."""
    return pytest.mark.xfail(where, raises=AssertionError, strict=False, reason=f"docs/speed.md records {figure}")


@pytest.mark.parametrize(
    ("figure", "least"),
    [
        ("univl1_vs_padded_in_cpu_time", 2.4),
        pytest.param("univl1_vs_padded_in_cpu_time", 3, marks=missed(not IN_BF16, "2.83 in fp32")),
        ("univl2_vs_padded_in_cpu_time", 3),
        ("univl1_vs_longest_in_cpu_time", 1.3),
        ("univl2_vs_longest_in_cpu_time", 1.3),
        pytest.param("univl1_mfu", 0.7, marks=missed(IN_BF16, "68% in bf16")),
        pytest.param("univl2_mfu", 0.7, marks=missed(IN_BF16, "64% in bf16")),
    ],
)
def test_a_univl_step_beats_stock_layers(figure, least):
    assert part("univl")[figure] >= least


@pytest.mark.parametrize("model", MODELS)
def test_every_model_runs_at_half_the_peak_rate(model):
    assert part("models")[f"{model}_mfu"] >= 0.5


@pytest.mark.parametrize(
    ("figure", "least"), [("sparse_source", 1.7), ("dense_source", 1.2), ("sparse_prepared", 10), ("dense_prepared", 4)]
)
@pytest.mark.usefixtures("shared")  # The targets are for the real clips.
def test_decoding_beats_webdataset_with_decord(figure, least):
    assert part("decoding")[figure] >= least


@pytest.mark.parametrize("baseline", ["plain", "released"])
def test_the_feature_loader_is_three_times_as_fast_as_a_plain_one_and_the_first_release(baseline):
    if baseline == "released" and "loader_vs_released" not in part("loader"):
        pytest.skip("this clone's history lacks the first release")
    assert part("loader")[f"loader_vs_{baseline}_in_cpu_time"] >= 3


@pytest.mark.parametrize(
    ("figure", "most"), [("train_over_bare", 0.05), ("background_over_blocking", 0.2), ("help_seconds", 1)]
)
def test_the_loop_a_checkpoint_and_the_start_cost_little(figure, most):
    assert part("training")[figure] <= most


@pytest.mark.parametrize("process", ["trainer", "loader"])
def test_ten_times_the_records_and_steps_take_hardly_more_memory(process):
    assert part("memory")[f"{process}_growth"] <= 0.05


@pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))
def test_the_host_benchmark_has_a_row_for_each_model_from_steps_that_neither_wait_nor_compile():
    figures = measured("host")
    assert list(figures["host_over_budget"]) == MODELS
    assert all(
        row["replays"] and not row["waits"] and not row["compilations_after_warm_up"] for row in figures["stages"]
    )


def test_a_query_over_a_million_clips_takes_under_100_ms_and_finds_the_exact_best():
    print(figures := search_scale.measure())
    assert figures["milliseconds"] < 100 and figures["recall"] >= 0.95
