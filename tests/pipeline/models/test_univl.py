from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.univl_step import collator_for, narrated_group
from datamodules.shards.format.manifest import Extractor
from datamodules.workers.loading import map_tensors, to_device
from pipeline import load_recipe, train
from pipeline.models.univl.network import UniVL
from tests.every_model import our_losses
from tests.ranks import NO_DROPOUT
from tests.support import (
    assert_close_curves,
    assert_identical_runs,
    curve,
    saved_tensors,
    train_toy,
    write_feature_shards,
)

RECIPE = load_recipe("univl/tiny", {"model.cross_layers": 2, "data.bag_size": 3})
OBJECTIVES = tuple(RECIPE.stages["joint"].objectives)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return UniVL(RECIPE.model, 50, 12).eval()


def groups(collator, count):
    rng = np.random.default_rng(0)
    return [narrated_group(collator, 2, 50, 12, rng) for _ in range(count)]


def with_data(**changes):
    collator = collator_for(RECIPE, "joint")
    return replace(collator, data=replace(collator.data, **changes))


def test_a_groups_losses_do_not_depend_on_the_groups_beside_it(network):
    collator = with_data()
    drawn = groups(collator, 3)
    together = network(collator.collate(drawn), OBJECTIVES).by_group
    for number, group in enumerate(drawn):
        alone = network(collator.collate([group]), OBJECTIVES).by_group
        torch.testing.assert_close(
            {n: loss[0] for n, loss in alone.items()}, {n: loss[number] for n, loss in together.items()}
        )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_objective_alone_trains_exactly_the_parts_that_it_names(network, objective):
    collator = replace(with_data(), objectives=(objective,))
    drawn = groups(collator, 1)
    loss = our_losses(network, (objective,), collator.collate(drawn))[objective]
    if objective != "mil_nce":  # Only alignment needs the mismatched pairs, and they change nothing for the rest.
        torch.testing.assert_close(loss, our_losses(network, OBJECTIVES, with_data().collate(drawn))[objective])
    loss.backward()
    named = {parameter for part in network.parts_trained_by([objective]) for parameter in part.parameters()}
    assert {parameter for parameter in network.parameters() if parameter.grad is not None} == named


def test_nothing_masked_gives_zero_losses_that_still_reach_their_heads(network):
    collator = with_data(word_mask_rate=0, frame_mask_rate=0)
    losses = our_losses(network, OBJECTIVES, collator.collate(groups(collator, 1)))
    assert losses["mlm"] == 0 and losses["mfm_nce"] == 0
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_text_deletion_empties_the_encoders_text_and_not_the_decoders():
    (group,) = groups(with_data(text_deletion_rate=1), 1)
    assert all(len(pair.ids) == 2 and len(pair.corruption.decoder_labels) > 2 for bag in group for pair in bag)
    bags = narrated_group(with_data(text_deletion_rate=0.15), 600, 50, 2, np.random.default_rng(0))
    deleted = [{len(pair.ids) == 2 for pair in bag} for bag in bags]
    assert all(len(flags) == 1 for flags in deleted) and 0.1 < deleted.count({True}) / 600 < 0.2


def test_a_masked_frame_cannot_leak_into_its_prediction(network):
    collator = with_data(frame_mask_rate=0.5)
    batch, predictions = collator.collate(groups(collator, 1)), []
    network.frame_head.register_forward_hook(lambda _, __, output: predictions.append(output))
    noise = torch.randn(batch.video.shape)
    for changed in (False, batch.cross.frame_selected, ~batch.cross.frame_selected):
        network(replace(batch, video=batch.video + noise * changed), OBJECTIVES)
    assert torch.equal(predictions[0], predictions[1]) and not torch.equal(predictions[0], predictions[2])


def test_a_step_needs_no_value_from_the_device_and_leaves_no_tensor_behind(network, monkeypatch):
    """Tensors on the meta device have no values, so reading one, as a host synchronisation would, is an error."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # That device has none to turn off.
    collator, devices = with_data(), set()
    batch = to_device(collator.collate(groups(collator, 1)), torch.device("meta"))
    map_tensors(batch, lambda tensor: devices.add(tensor.device.type))
    assert devices == {"meta"} and batch.cross.kept.mask.keys.slots.is_meta
    losses = our_losses(network.to("meta").train(), OBJECTIVES, batch)
    sum(losses.values()).backward()
    assert all(parameter.grad.is_meta for parameter in network.parameters()) and network.work(batch, OBJECTIVES).flops


def test_counted_flops_are_those_of_the_matrix_products():
    recipe = load_recipe("univl/tiny", {"model.cross_layers": 2, "model.width": 256, "model.feedforward_width": 1024})
    network, collator = UniVL(recipe.model, 2000, 12), collator_for(recipe, "joint")
    batch = collator.collate(groups(collator, 1))
    with FlopCounterMode(display=False) as counter:
        sum(our_losses(network, OBJECTIVES, batch).values()).backward()
    assert network.work(batch, OBJECTIVES).flops == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_the_paper_recipe_has_the_published_size():
    with torch.device("meta"):
        network = UniVL(load_recipe("univl/paper").model, 30522, 1024)
    first_stage = sum(p.numel() for part in network.parts_trained_by(["mil_nce"]) for p in part.parameters())
    assert first_stage == pytest.approx(154e6, rel=0.01)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(200e6, rel=0.01)


def test_stage_one_leaves_the_cross_encoder_alone_and_stage_two_trains_everything(unbroken):
    first, second = saved_tensors(unbroken, 12), saved_tensors(unbroken, 20)
    assert {key.split("/")[1].split(".")[0] for key in first if key.startswith("exp_avg/")} == {
        "text_encoder",
        "video_encoder",
    }
    unmoved = [key for key in first if key.startswith("weights/") and torch.equal(first[key], second[key])]
    assert set(unmoved) <= {"weights/pair_scorer.score.bias"}  # A softmax does not depend on it.
    assert {key for key in curve(unbroken)[-1] if "/" in key} == {f"loss/{name}" for name in OBJECTIVES}


def test_a_scale_of_zero_freezes_a_part(features, tmp_path):
    frozen = {"stages.joint.steps": 0, "stages.encoders.learning_rate_scales.text_encoder": 0}
    train_toy(features, tmp_path, frozen | {"trainer.steps": 2, "checkpoint.every": 1})
    first, second = saved_tensors(tmp_path, 1), saved_tensors(tmp_path, 2)
    changed = {key.split(".")[0] for key in first if not torch.equal(first[key], second[key])}
    assert changed == {f"{kind}/video_encoder" for kind in ("weights", "exp_avg", "exp_avg_sq")}


def test_activation_checkpointing_changes_nothing_even_with_dropout(features, tmp_path, unbroken):
    calls = []

    class Count(Callback):
        def on_train_start(self, trainer, module):
            module.network.text_encoder.encoder.layers[0].attention.register_forward_pre_hook(
                lambda *_: calls.append(1)
            )

    train_toy(features, tmp_path, {"trainer.activation_checkpointing": True}, callbacks=[Count()])
    assert len(calls) == 2 * (12 + 8)
    assert_identical_runs(tmp_path, unbroken)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_really_computes_in_half_and_stays_near_fp32(videos, tmp_path, precision, dtype):
    types = set()

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            module.network.video_encoder.projection.register_forward_hook(lambda _, __, output: types.add(output.dtype))

    short = NO_DROPOUT | {"trainer.steps": 2, "stages.all.learning_rate": 1e-6}
    train_toy(videos, tmp_path / "half", short | {"trainer.precision": precision}, callbacks=[Watch()])
    train_toy(videos, tmp_path / "full", short)
    assert types == {dtype}
    assert [r["loss"] for r in curve(tmp_path / "half")] == pytest.approx(
        [r["loss"] for r in curve(tmp_path / "full")], rel=0.02
    )


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
def test_compiled_layers_give_the_eager_curve(features, tmp_path):
    from torch._dynamo.utils import counters

    short = NO_DROPOUT | {"trainer.steps": 6}
    counters.clear()
    train_toy(features, tmp_path / "compiled", short | {"trainer.compile": True})
    assert counters["stats"]["unique_graphs"] > 0
    train_toy(features, tmp_path / "eager", short)
    assert_close_curves(tmp_path / "compiled", tmp_path / "eager", 1e-3)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step_of_each_stage(tmp_path):
    shards = write_feature_shards(tmp_path / "shards", [8], extractor=Extractor("s3d", "synthetic", 1024))
    small_batch = {"stages.all.global_batch_size": 4, "stages.all.group_size": 2, "checkpoint.keep_last": 1}
    train("univl/paper", shards, tmp_path / "run", small_batch | {"trainer.steps": 2, "trainer.workers": 1})
    first, second = curve(tmp_path / "run")
    assert 0 < first["loss"] < second["loss"] and second["gradient_norm"] > 0
