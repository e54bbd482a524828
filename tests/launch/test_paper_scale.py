"""Every paper recipe is accepted on 8 to 64 GPUs."""

import pytest

import pipeline
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from tests.every_model import MODELS
from tests.support import cli

NODES = (1, 2, 4, 8)


@pytest.mark.parametrize("model", MODELS)
def test_every_rank_has_work_and_the_batch_is_the_papers(model):
    recipe = pipeline.load_recipe(f"{model}/paper")
    for stage, plan in ((name, recipe.plan(name, 8 * nodes)) for name in recipe.stages for nodes in NODES):
        assert plan.global_batch_size == recipe.stages[stage].global_batch_size
        assert all(plan.groups_of(rank, 0) for rank in range(plan.world_size))


@pytest.mark.slow
@pytest.mark.acceptance
@pytest.mark.parametrize("model", MODELS)
def test_a_slurm_launch_is_accepted(model, tmp_path, capfd):
    """At full size, but without the published text weights and visual words, which change no batch."""
    overrides = {"model.text_weights": "null"} | ({"model.tree_levels": 1} if model == "videobert" else {})
    shards = write_synthetic_shards(pipeline.load_recipe(f"{model}/paper", overrides), tmp_path)
    flags = ["--shards", shards, "--out", tmp_path / "run", *(f"--{key}={value}" for key, value in overrides.items())]
    for nodes in NODES:
        arguments = "launch", "slurm", f"{model}/paper", "--nodes", nodes, "--devices", 8, "--dry_run"
        status, script, errors = cli(capfd, *arguments, *flags)
        assert status == 0, errors
        assert {f"#SBATCH --nodes={nodes}", "#SBATCH --gpus-per-node=8"} <= set(script.splitlines())
