"""What all ten architectures promise, on real video tars that include a silent video, one frame and no words."""

import math
import shutil
from contextlib import nullcontext
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pipeline
from datamodules import UserError
from datamodules.evaluation_data import read_clips
from datamodules.workers.loading import to_device
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack
from pipeline.layers.transformer import FeedForward, Layer
from pipeline.models.common.pairs import DualEncoder
from pipeline.models.common.registry import find_architecture
from pipeline.objectives.catalogue import OBJECTIVES
from pipeline.training.assembly import trainable_network
from tests.every_model import MODELS, Bench, ShortRun, forget_steps_after, our_losses
from tests.support import assert_identical_runs, curve

pytestmark = pytest.mark.parametrize("model", MODELS)


@cache
def bench_of(model, shards):
    return Bench.new(model, shards)


@pytest.fixture
def bench(model, narrated):
    return bench_of(model, narrated)


def own(model):
    return find_architecture(model).objectives


def test_it_trains_from_video_tars_resumes_exactly_and_exports(model, narrated, tmp_path):
    settings = {"checkpoint.every": 2, "model.dropout": 0.1}
    ShortRun(model, narrated, tmp_path / "unbroken", settings)()
    rows = curve(tmp_path / "unbroken")
    assert len(rows) == 6 and all(math.isfinite(value) for row in rows for value in row.values())

    shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    forget_steps_after(tmp_path / "resumed", 4)
    ShortRun(model, narrated, tmp_path / "resumed", settings)()
    assert_identical_runs(tmp_path / "resumed", tmp_path / "unbroken")

    pipeline.export(tmp_path / "resumed", tmp_path / "export")
    result = pipeline.evaluate_retrieval(tmp_path / "export", narrated, workers=0)
    assert result.queries == result.clips > 12 and not result.unreadable


def test_every_trainable_parameter_gets_a_gradient(bench):
    for name in bench.recipe.stage_steps():
        stage = bench.recipe.stages[name]
        network, collator = trainable_network(bench.saved, bench.recipe, name), bench.collator(tuple(stage.weights))
        batch = collator.collate(bench.groups(collator, 12))
        sum(our_losses(network, tuple(stage.weights), batch).values()).backward()
        trainable = {key: parameter.grad for key, parameter in network.named_parameters() if parameter.requires_grad}
        assert [key for key, gradient in trainable.items() if gradient is None or not gradient.isfinite().all()] == []


def test_a_micro_batch_reads_no_value_back_from_the_device(model, narrated, monkeypatch):
    """The meta device has shapes and no values, so whatever would wait for a GPU fails there."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It knows no such device.
    bench = Bench.as_shipped(model, narrated)
    collator, device = bench.collator(), torch.device("meta")
    batch = to_device(collator.collate(bench.groups(collator, 12)), device)
    network = trainable_network(bench.saved, bench.recipe, bench.stage).to(device)
    assert network.total_work(batch, bench.objectives).tokens > 0
    own = Bench.new(model, narrated)
    own_batch = to_device(own.collator().collate(own.groups(own.collator(), 12)), device)
    assert network.total_work(own_batch, own.objectives).flops > 0
    sum(our_losses(network, bench.objectives, batch).values()).backward()
    assert any(parameter.grad is not None for parameter in network.parameters())


def test_each_objective_works_alone_and_reaches_only_the_parts_that_it_names(model, bench):
    for objective in own(model):
        network, collator = bench.saved.build(), bench.collator((objective,))
        losses = our_losses(network, (objective,), collator.collate(bench.groups(collator, 12)))
        assert list(losses) == [objective] and losses[objective].isfinite()
        losses[objective].backward()
        parts = [*network.parts_trained_by([objective]), network.backbone or nn.Identity()]
        named = {parameter for part in parts for parameter in part.parameters()}
        assert [key for key, p in network.named_parameters() if p.grad is not None and p not in named] == []


def test_a_groups_outputs_do_not_depend_on_the_groups_beside_it(model, bench):
    network, collator = bench.saved.build(), bench.collator(own(model))
    groups = bench.groups(collator, 4)
    together = network(collator.collate(groups), own(model))
    for number, group in enumerate(groups):
        alone = network(collator.collate([group]), own(model))
        expected = {name: losses[number : number + 1] for name, losses in together.by_group.items()}
        torch.testing.assert_close(alone.by_group, expected, rtol=1e-4, atol=1e-4)
        sides = {n: tuple(side[4 * number : 4 * number + 4] for side in e) for n, e in together.embeddings.items()}
        torch.testing.assert_close(alone.embeddings, sides, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_pairs_score_in_evaluation_does_not_depend_on_its_batch(bench):
    network, clips = bench.saved.build(), list(read_clips(bench.shards, bench.reader, range(4)))
    texts = [bench.saved.tokenizer.sentence(clip.captions[0], bench.recipe.data.max_tokens) for clip in clips]

    def scores(texts, videos):
        if not isinstance(network, DualEncoder):
            return network.score_pairs(texts, videos)
        (ids, tokens), (video, frames) = pack(texts), pack(videos)
        return (
            network.embed_text(ids, AttentionMask.full(tokens))
            @ network.embed_video(video, AttentionMask.full(frames)).T
        )

    together = scores(texts, [clip.video for clip in clips])
    assert together.shape == (len(clips), len(clips)) and together.std() > 0
    for number, clip in enumerate(clips):
        alone = scores([texts[number - 1]], [clip.video])
        torch.testing.assert_close(alone[0, 0], together[number - 1, number], rtol=1e-4, atol=1e-5)


def test_batches_with_nothing_masked_give_finite_losses(model, bench):
    rates = {key: 0 for key in vars(bench.recipe.data) if key.endswith("_rate") and key != "sample_rate"}
    network, collator = bench.saved.build(), bench.collator(own(model), **rates)
    for group in bench.groups(collator, 2)[:2]:
        sum(losses := our_losses(network, own(model), collator.collate([group])).values()).backward()
        assert all(loss.isfinite() for loss in losses)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)


def test_layers_get_flat_states_and_a_step_needs_no_value_from_the_device(model, bench, monkeypatch):
    """Tensors on the meta device have no values, so reading one, as a host synchronisation would, is an error."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # That device has none to turn off.
    network, collator, shapes = bench.saved.build().to("meta").train(), bench.collator(own(model)), set()
    for layer in (module for module in network.modules() if isinstance(module, Layer)):
        for linear in (module for module in layer.modules() if isinstance(module, nn.Linear)):
            linear.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].ndim))
    batch = to_device(collator.collate(bench.groups(collator, 4)[:1]), torch.device("meta"))
    sum(our_losses(network, own(model), batch).values()).backward()
    assert shapes == {2} and network.total_work(batch, own(model)).flops > 0


def test_counted_flops_are_close_to_those_of_the_matrix_products(model, narrated):
    bench = Bench.new(model, narrated, {"model.width": 256, "model.feedforward_width": 1024})
    network, collator = trainable_network(bench.saved, bench.recipe, bench.stage), bench.collator()
    batch = collator.collate(bench.groups(collator, 4)[1:2])
    with FlopCounterMode(display=False) as counter:
        sum(our_losses(network, bench.objectives, batch).values()).backward()
    assert network.total_work(batch, bench.objectives).flops == pytest.approx(counter.get_total_flops(), rel=0.15)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_losses_are_finite(model, narrated, tmp_path, precision, dtype):
    types = set()

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            for part in (part for part in module.network.modules() if isinstance(part, FeedForward)):
                part.expand.register_forward_hook(lambda _, __, output: types.add(output.dtype))

    settings = {"trainer.precision": precision, "trainer.steps": 2, "stages.all.tasks": {}}
    ShortRun(model, narrated, tmp_path, settings, [Watch()])()
    assert types == {dtype} and [math.isfinite(row["loss"]) for row in curve(tmp_path)] == [True, True]


def test_any_other_objective_is_added_or_refused_with_the_reason(model, narrated):
    accepted = []
    for objective in OBJECTIVES.keys() - own(model) - {"category", "tower_nce"}:  # Those have test files of their own.
        try:
            find_architecture(model).require_inputs_for(objective, model)
            accepted.append(objective)
        except UserError as error:
            assert f"{model} cannot train {objective}, which needs {OBJECTIVES[objective]}" in str(error)
    assert bool(accepted) == (model != "vatt")  # Its modalities never meet.
    if accepted:
        rates = {f"added.{key}_rate": 0.5 for key in ("word_mask", "frame_mask", "sentence_shuffle", "frame_shuffle")}
        only_those = {"stages.all.objectives": dict.fromkeys(sorted(accepted), 1), "stages.all.tasks": {}}
        bench = Bench.new(model, narrated, rates | only_those | {"stages.all.global_negatives": []})
        network, collator = trainable_network(bench.saved, bench.recipe, bench.stage), bench.collator()
        losses = our_losses(network, bench.objectives, collator.collate(bench.groups(collator, 6)[:1]))
        assert sorted(losses) == sorted(accepted) and all(0 < loss < math.inf for loss in losses.values())
        sum(losses.values()).backward()
        assert all(parameter.grad is not None for parameter in network.added.parameters())


def test_its_three_recipes_load(model):
    tiny, small, paper = (pipeline.load_recipe(f"{model}/{size}") for size in ("tiny", "small", "paper"))
    assert tiny.architecture == small.architecture == paper.architecture == model
    assert tiny.model.text_weights is None and all(tiny.plan(stage).groups >= 4 for stage in tiny.stages)
