"""Shared layers, pruned heads and distillation."""

import json
from functools import partial

import pytest
import torch

import pipeline
from datamodules import ShardSet
from datamodules.core.errors import UserError
from pipeline.layers.runtime.stacks import Layer
from pipeline.layers.transformer import Attention
from pipeline.pruning import head_importance, keeping_heads
from pipeline.tasks.probe import Probe
from tests.downstream import FineTune, export_new, score, write_coded
from tests.every_model import MODELS, Bench, ShortRun, our_losses
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import cli, curve, saved_tensors

DEEP = {"model.text_layers": 3}
SHARED = DEEP | {"model.share_layers": True, "model.share_modalities": True}


def layers_of(network):
    return [part for part in network.modules() if isinstance(part, Layer)]


@pytest.mark.parametrize("model", MODELS)
def test_a_shared_layer_gets_the_sum_of_the_gradients_of_its_copies(model, narrated):
    shared, apart = (Bench.new(model, narrated, keys) for keys in (SHARED, DEEP))
    assert shared.saved.parameters < apart.saved.parameters
    one, copies, collator = shared.saved.build(), apart.saved.build(), shared.collator()
    copies.load_state_dict(one.state_dict())
    if one.memory is not None:
        copies.memory.load_state_dict(one.memory.state_dict())
    batch = collator.collate(shared.groups(collator, 4)[:1])
    for network in (one, copies):
        sum(our_losses(network, shared.objectives, batch).values()).backward()
    sums, others = {}, dict(copies.named_parameters())
    for name, weight in one.named_parameters(remove_duplicate=False):
        if name in others and others[name].grad is not None:
            sums[weight] = sums.get(weight, 0) + others[name].grad
    torch.testing.assert_close([weight.grad for weight in sums], list(sums.values()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "distinct"),
    [("model.dropout", 3 + 2 + 1 + 1), ("model.share_layers", 4), ("model.share_modalities", 3 + 1)],
)
def test_what_each_kind_of_sharing_leaves_of_univls_text_video_cross_and_decoder_layers(key, distinct, features):
    keys = DEEP | {"model.video_layers": 2, key: "share" in key or 0}
    assert len(layers_of(Bench.new("univl", features, keys).saved.build())) == distinct


@pytest.mark.slow
def test_shared_and_pruned_layers_agree_under_every_strategy(narrated, tmp_path):
    keys = NO_DROPOUT | SHARED | {"model.head_share": 0.5, "trainer.steps": 4}
    ShortRun("univl", narrated, tmp_path / "one", keys)()
    cases = [
        ShortRun("univl", narrated, tmp_path / n, keys | STRATEGIES[n] | ACCUMULATE) for n in ("ddp", "fsdp", "zero3")
    ]
    launch(2, *cases)
    for case in cases:
        torch.testing.assert_close(curve(case.out), curve(tmp_path / "one"), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(saved_tensors(case.out), saved_tensors(tmp_path / "one"), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("model", MODELS)
def test_a_pruned_model_equals_the_whole_one_with_its_least_important_heads_silenced(model, narrated):
    bench = Bench.new(model, narrated)
    probe = Probe(bench.saved, bench.shards)
    importance = head_importance(bench.saved.build().requires_grad_(False), probe, probe.batches(4, 4))
    whole = bench.saved.build()
    pruned = keeping_heads(bench.saved, whole, importance, 0.5)
    assert pruned.parameters < bench.saved.parameters
    smaller, collator = pruned.build(), bench.collator()
    for name, attention in whole.named_modules():
        if isinstance(attention, Attention):
            kept = smaller.get_submodule(name).output.weight.T.reshape(attention.config.heads // 2, -1)
            heads = attention.output.weight.data.T.unflatten(0, (attention.config.heads, -1))
            is_kept = torch.stack([(head.flatten() == kept).all(1).any() for head in heads])
            assert model == "vatt" or importance[name][is_kept].min() >= importance[name][~is_kept].max()
            heads[~is_kept] = 0
    if whole.memory is not None and model == "victor":
        whole.memory.encoder.load_state_dict(whole.encoder.state_dict())
    objectives = [name for name in bench.objectives if name != "constrained_attention"]  # It averages over heads.
    batch = collator.collate(bench.groups(collator, 4)[:1])
    with torch.no_grad():
        torch.testing.assert_close(
            *(our_losses(one, objectives, batch) for one in (smaller, whole)), rtol=1e-4, atol=1e-4
        )


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """Training shards, held-out ones, and a model that has learned to retrieve."""
    folder = tmp_path_factory.mktemp("taught")
    train, held_out = write_coded(folder / "train", 60, 0), write_coded(folder / "held-out", 24, 1)
    FineTune("retrieval", export_new("univl", train, folder / "start"), train, folder / "teacher", LEARN)()
    return train, held_out, folder / "teacher"


LEARN = {"trainer.steps": 50, "stages.all.global_batch_size": 24, "stages.all.group_size": 24}
LEARN |= {"stages.all.learning_rate": 0.003, "stages.all.groups_per_micro_batch": 1}


def test_pruning_by_importance_costs_less_than_pruning_against_it(taught, tmp_path, capfd):
    train, held_out, teacher = taught
    command = "prune", teacher, "--shards", train, "--head_share", 0.5, "--workers", 0, "--out", tmp_path
    assert cli(capfd, *command)[0] == 0 and "already holds" in cli(capfd, *command)[2]
    whole, probe = pipeline.load(teacher), Probe(pipeline.load(teacher), ShardSet(held_out))
    importance = head_importance(whole.build().requires_grad_(False), probe, probe.batches(24, 12))
    worst = keeping_heads(whole, whole.build(), {name: -scores for name, scores in importance.items()}, 0.5)
    (batch,) = probe.batches(24, 24)
    assert probe.loss(pipeline.load(tmp_path).build(), batch) < probe.loss(worst.build(), batch)
    assert len(pipeline.load(tmp_path, device="cpu", workers=0).caption(ShardSet(held_out), beams=1)) == 24
    with pytest.raises(UserError, match=r"below 0\.5"):
        pipeline.prune(tmp_path, train, tmp_path / "again", 0.75)


def test_a_student_of_another_architecture_learns_from_its_teacher_alone(taught, tmp_path, capfd):
    train, held_out, teacher = taught
    student = export_new("vlm", train, tmp_path / "start", {"model.width": 32, "model.text_layers": 1})
    keys = LEARN | {"task.teacher": str(teacher), "stages.all.objectives.embeddings": 0}
    FineTune("distillation", student, train, tmp_path / "student", keys)()
    recall = partial(score, "retrieval", shards=held_out)
    before, after = recall(student), recall(tmp_path / "student")
    assert after.scores["R@5"] > max(2 * before.scores["R@5"], 0.7 * recall(teacher).scores["R@5"])

    arguments = "evaluate", "retrieval", tmp_path / "student", "--shards", held_out, "--speed", "--json", "--workers", 0
    protocol = json.loads(cli(capfd, *arguments)[1])["protocol"]
    assert protocol["examples_per_second"] > 0 and protocol["parameters"] == pipeline.load(student).parameters


def test_a_teacher_that_cannot_teach_is_named(taught, features, tmp_path):
    train, _, teacher = taught
    for student, shards, keys, message in (
        ("univl", train, {}, "add --task.teacher"),
        ("vlm", train, {"task.teacher": str(export_new("cbt", train, tmp_path / "pairs"))}, "cannot teach"),
        ("victor", features, {"task.teacher": str(teacher)}, "give both the same stored features"),
    ):
        with pytest.raises(UserError, match=message):
            FineTune(
                "distillation",
                export_new(student, shards, tmp_path / student),
                shards,
                tmp_path / f"{student}-run",
                keys,
            )()
