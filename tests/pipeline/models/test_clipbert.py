"""ClipBERT against the authors' code, through `import`, and what sets it apart."""

import csv
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import pipeline
from datamodules import ShardSet, UserError, check, prepare
from datamodules.media import open_video
from pipeline.config.sections import VideoConfig
from pipeline.models.clipbert.batch import collate
from pipeline.models.clipbert.cnn import GridCNN
from pipeline.models.clipbert.config import ClipBERTConfig
from pipeline.models.clipbert.network import ClipBERT
from pipeline.models.clipbert.reader import SparseReader
from pipeline.models.common.pairs import Pairs
from pipeline.objectives.corruption import MaskedText
from pipeline.training.assembly import trainable_network
from tests.every_model import SHORT, Bench, ShortRun, balanced_accuracy, learned, outputs_of, watch
from tests.ranks import ACCUMULATE, STRATEGIES, launch
from tests.support import curve, saved_tensors

OBJECTIVES = ("mlm", "match")
CONFIG = ClipBERTConfig(width=16, heads=2, feedforward_width=24, text_layers=2, cnn="tiny")
RANDOM_RESNET = {"model.cnn": "resnet18", "video.size": 64, "video.weights": "random", "model.frozen_stages": 0}


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "clipbert"


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    return pipeline.import_checkpoint("clipbert", folder / "weights.safetensors", tmp_path_factory.mktemp("imported"))


@pytest.fixture(scope="module")
def bench(narrated):
    return Bench.new("clipbert", narrated, {"data.captions_per_video": 2})


@pytest.fixture(scope="module")
def coco(shared, tmp_path_factory):
    """Shards of 50 real pictures with five captions each."""
    source, out = shared / "data" / "images" / "coco", tmp_path_factory.mktemp("coco")
    content = json.loads((source / "captions_val2017.json").read_text())
    names = {image["id"]: image["file_name"] for image in content["images"]}
    with (out / "table.csv").open("w", newline="") as file:
        rows = [(names[row["image_id"]], row["caption"]) for row in content["annotations"]]
        csv.writer(file).writerows([("video", "caption"), *rows])
    prepare("table", out / "table.csv", source / "val2017", out / "shards", workers=0)
    return out / "shards"


def random_network(**settings):
    torch.manual_seed(0)
    network = ClipBERT(replace(CONFIG, **settings), 20, 3).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network


def random_clips(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 2, 32, 32, 3), dtype=np.uint8)


def clean(*sentences):
    return [MaskedText(np.array(ids), np.array(ids), np.zeros(len(ids), dtype=bool)) for ids in sentences]


class GivenGrids(torch.nn.Module):
    """The reference starts from the CNN's output."""

    def forward(self, grids):
        return grids


def reference(folder, imported):
    case, network = load_file(folder / "case.safetensors"), imported.model.build()
    network.cnn = GivenGrids()
    real = case["in.text_mask"].bool()
    columns = case["in.ids"], case["in.ids_masked"], case["in.mlm_labels"] >= 0
    return case, network, [MaskedText(*(column[i, real[i]].numpy() for column in columns)) for i in range(6)]


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("sampled", ["", "sampled."])
def test_states_and_losses_match_the_authors_code(folder, imported, sampled):
    case, network, texts = reference(folder, imported)
    cells, words, matches = map(watch, (network.grid_embedding, network.word_head, network.match_head))
    kept = np.tile(case["in.kept_cells"].numpy() if sampled else np.arange(12), (3, 1))
    batch = collate(case["in.grid"][:, None].numpy(), kept, texts, case["in.match_labels"].numpy(), 1)
    losses = network(batch, OBJECTIVES).by_group
    real = F.pad(case["in.text_mask"].bool(), (0, kept.shape[1]), value=True)
    assert_matches(cells[0], case[f"out.{sampled}grid_tokens"][::2].flatten(0, 1))
    states = network.encode(batch.masked_ids, batch.text, cells[0], batch.joint)
    assert_matches(states, case[f"out.{sampled}states"][real])
    assert_matches(words[0], case[f"out.{sampled}mlm_logits"])
    assert_matches(matches[0], case[f"out.{sampled}match_logits"])
    assert_matches(losses["mlm"][0], case[f"loss.{sampled}mlm_no_padding"])
    assert_matches(losses["match"][0], case[f"loss.{sampled}match"])


def test_pair_scores_match_the_authors_code(folder, imported, monkeypatch):
    monkeypatch.setattr(ClipBERTConfig, "grid_side", lambda _, size: size)  # The inputs are grids already.
    case, network, texts = reference(folder, imported)
    scores = network.score_pairs([text.ids for text in texts], list(case["in.grid"][:, None].numpy()))
    assert_matches(scores, case["out.pair_logits"].diff()[..., 0])


def test_a_missing_cnn_is_reported_and_a_whole_one_imports(folder, imported, tmp_path):
    assert len(imported.missing) == 53 * 5 + 1 and all(key.startswith("cnn.") for key in imported.missing)
    assert "cnn.feature.backbone.res3.0.shortcut.norm.running_var" in imported.missing and not imported.unexpected

    cnn = {name: tensor + 1 for name, tensor in imported.model.weights.items() if name.startswith("cnn.")}
    tensors = load_file(folder / "weights.safetensors") | {
        name.replace("backbone", "feature.backbone").replace("grid_encoder", "grid_encoder.0"): tensor
        for name, tensor in cnn.items()
    }
    extra = {"cnn.feature.roi_heads.fc1.weight": torch.ones(1), "cnn.feature.backbone.res6.weight": torch.ones(1)}
    save_file(tensors | extra, tmp_path / "whole.safetensors")
    report = pipeline.import_checkpoint("clipbert", tmp_path / "whole.safetensors", tmp_path / "out", heads=4)
    assert (report.missing, report.unexpected) == ([], ["cnn.feature.backbone.res6.weight"])
    assert all(torch.equal(report.model.weights[name], tensor) for name, tensor in cnn.items())

    save_file(load_file(folder / "weights.safetensors") | extra, tmp_path / "part.safetensors")
    with pytest.raises(UserError, match="lacks 266 tensors"):
        pipeline.import_checkpoint("clipbert", tmp_path / "part.safetensors", tmp_path / "other", heads=4)


@pytest.mark.parametrize(("name", "style"), [("resnet18", "timm"), ("resnet50", "timm"), ("resnet50", "detectron2")])
@torch.no_grad()
def test_the_resnet_equals_timms_with_frozen_norms(name, style):
    import timm

    torch.manual_seed(0)
    theirs, ours = timm.create_model(name).eval(), GridCNN(replace(CONFIG, cnn=name, cnn_style=style)).train()
    for norm in (module for module in theirs.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for tensor, low in ((norm.weight, 0.5), (norm.running_var, 1), (norm.bias, -0.2), (norm.running_mean, -0.2)):
            tensor.uniform_(low, low + 0.4)
    ours.load_timm(theirs.state_dict())
    frames = torch.randint(256, (1, 70, 70, 3), dtype=torch.uint8)
    pixels = frames - 255 * torch.tensor([0.485, 0.456, 0.406])
    if style == "detectron2":
        pixels = pixels.flip(3)
        for block in (theirs.layer2[0], theirs.layer3[0], theirs.layer4[0]):
            block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)
    else:
        pixels = pixels / (255 * torch.tensor([0.229, 0.224, 0.225]))
    expected, maps = theirs.forward_features(pixels.permute(0, 3, 1, 2)), watch(ours.backbone)
    grid = ours(frames)
    torch.testing.assert_close(maps[0], expected, rtol=1e-3, atol=1e-4 * expected.max().item())
    assert maps[0].is_contiguous(memory_format=torch.channels_last)
    assert grid.shape[1] == replace(CONFIG, cnn=name).grid_side(70)
    torch.testing.assert_close(grid, F.max_pool2d(ours.grid_encoder(maps[0]), 2).relu().permute(0, 2, 3, 1))


def test_the_early_stages_stay_frozen_and_the_rest_of_the_cnn_trains(narrated):
    bench = Bench.new("clipbert", narrated, RANDOM_RESNET)
    spec = replace(bench.saved.spec, model=replace(bench.saved.spec.model, frozen_stages=2))
    network, collator = trainable_network(replace(bench.saved, spec=spec), bench.recipe, bench.stage), bench.collator()
    sum(network(collator.collate(bench.groups(collator, 2)[:1]), OBJECTIVES).by_group.values()).sum().backward()
    trained = {name.split(".")[0] for name, p in network.cnn.backbone.named_parameters() if p.grad is not None}
    assert trained == {"res3", "res4", "res5"} and network.cnn.grid_encoder.weight.grad.any()


@pytest.mark.parametrize(
    ("fusion", "fuse"),
    [("mean", lambda z: z.mean(0)), ("max", lambda z: z.max(0).values), ("logsumexp", lambda z: z.exp().sum(0).log())],
)
def test_clips_are_scored_alone_and_their_logits_fused(fusion, fuse):
    network, clips, texts = random_network(clip_fusion=fusion), random_clips(2, 3), clean([2, 7, 3], [2, 8, 9, 3])
    logits = watch(network.match_head)

    def fused(text, some):
        for clip in some:
            network.score_pairs([text.ids], [clip[None]])
        return fuse(torch.cat(logits[-len(some) :]))

    videos = [clips[0], clips[1, :2]]
    expected = torch.stack([torch.cat([fused(text, video).diff() for video in videos]) for text in texts])
    torch.testing.assert_close(network.score_pairs([text.ids for text in texts], videos), expected)
    batch = collate(clips, np.tile(np.arange(4), (2, 1)), texts, np.array([True, False]), 1)
    loss = F.cross_entropy(torch.stack([fused(texts[0], clips[0]), fused(texts[1], clips[1])]), torch.tensor([1, 0]))
    torch.testing.assert_close(network(batch, ("match",)).by_group["match"][0], loss)


def test_added_objectives_get_the_same_sequences_and_frames_have_no_order():
    network, clips, texts = random_network(), random_clips(2, 1), clean([2, 7, 3], [2, 8, 9, 3], [2, 3], [2, 5, 3])
    batch = collate(clips, np.tile(np.arange(4), (2, 1)), texts, np.ones(4, dtype=bool), 1)
    states = watch(network.bert.encoder)
    network(batch, OBJECTIVES)
    pairs = Pairs.of([text.ids for text in texts], [1, 1], members=(np.arange(4), np.array([0, 0, 1, 1])))
    encoded = network.encode_pairs(pairs, network.features(batch.video.flip(1)))
    torch.testing.assert_close((encoded.words, encoded.summary), (states[0], states[0][batch.first_rows[:, 0]]))


def test_masked_words_and_dropped_cells_cannot_leak():
    network, grids = random_network(), np.random.default_rng(0).normal(size=(1, 1, 1, 2, 2, 16)).astype(np.float32)
    network.cnn, logits = GivenGrids(), watch(network.word_head)
    for word, changed_cell in ((7, (1, 0)), (8, (0, 1)), (7, (0, 0))):
        text, changed = (
            MaskedText(np.array([2, word, 3]), np.array([2, 4, 3]), np.array([False, True, False])),
            grids.copy(),
        )
        changed[..., *changed_cell, 0] += 1
        network(collate(changed, np.array([[0, 3]]), [text], np.array([True]), 1), ("mlm",))
    assert torch.equal(logits[0], logits[1]) and not torch.allclose(logits[0], logits[2])


def test_one_cnn_pass_serves_two_captions_and_only_matched_words_are_predicted(bench):
    for quirk in (False, True):
        collator = bench.collator(word_mask_rate=1, kept_cells=3, mlm_on_mismatched=quirk)
        groups = bench.groups(collator, 4)
        batch = collator.collate(groups)
        assert batch.video.shape == (12, 2, 32, 32, 3) and 6 <= batch.matches.labels.sum() <= 18
        words = batch.text.lengths - 2
        assert len(words) == 24 and len(batch.words) == (words if quirk else words * batch.matches.labels).sum()
    # A mismatched caption is masked like any other, and a group shares one ordered draw of cells.
    masked = (batch.masked_ids == bench.saved.tokenizer.mask_id)[batch.matches.labels[batch.text.sequence] == 0]
    assert masked.float().mean() > 0.5
    assert (batch.cells.diff() > 0).all() and (batch.cells.view(3, 4, 3).diff(dim=1) == 0).all()
    assert len({tuple(sample.cells) for group in groups for sample in group}) > 1


def test_short_clips_lie_inside_their_span(narrated):
    stored, reader = ShardSet(narrated)[4], SparseReader(VideoConfig(size=64, window=2, rate=1, max_frames=2))
    with open_video(stored.video_file()) as video:
        frames = video.letterboxed_at(np.arange(72) / 8, 64).astype(int)

    def numbers(clips):
        return np.array([[np.abs(frames - frame).sum((1, 2, 3)).argmin() for frame in clip] for clip in clips])

    drawn = numbers(reader.draw(stored, (3, 6), 12, np.random.default_rng(0)))
    assert drawn.min() >= 24 and drawn.max() < 48 and (np.diff(drawn) == 4).all() and len(set(drawn[:, 0])) > 4
    even, brief = reader.read(stored, [(3, 6), (1, 1.5)], None)
    assert numbers(even).tolist() == [[26, 30], [42, 46]] and numbers(brief).tolist() == [[9, 11]]


def test_it_trains_and_ranks_on_still_pictures(coco, tmp_path):
    report = check(coco, workers=0)
    assert (report.videos, report.captions, report.bad) == (50, 250, []) and "jpg" in ShardSet(coco)[0].members
    ShortRun("clipbert", coco, tmp_path, {"trainer.steps": 2, "video.window": 1})()
    warm_up, joint = curve(tmp_path)
    assert min(warm_up["loss/state_nce"], joint["loss/mlm"], joint["loss/match"], joint["loss/hard_align"]) > 0
    result = pipeline.evaluate_retrieval(tmp_path, coco, workers=0)
    assert result.clips == 50 and not result.unreadable


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"video.size": 8}, "--video.size from 16 to 256"),
        ({"video.size": 300}, "19 cells wide"),
        ({"data.max_tokens": 33}, "--data.max_tokens 32"),
        ({"data.kept_cells": 0}, "at least 1"),
        ({"model.frozen_stages": 6}, "a ResNet has 5"),
        (RANDOM_RESNET | {"model.frozen_stages": 1}, "--model.frozen_stages 0"),
        (RANDOM_RESNET | {"video.weights": None}, "--model.cnn_style timm"),
    ],
)
def test_impossible_settings_are_refused(narrated, override, message):
    with pytest.raises(UserError, match=message):
        Bench.new("clipbert", narrated, override)


def test_shards_without_pixels_are_refused(features, tmp_path):
    with pytest.raises(UserError, match="learns from pixels"):
        ShortRun("clipbert", features, tmp_path)()


def test_the_paper_recipe_has_the_published_size():
    model = pipeline.load_recipe("clipbert/paper").model
    with torch.device("meta"):
        network = ClipBERT(model, 30522, 3)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(148e6, rel=0.03)
    assert (model.grid_side(768), model.grid_side(448)) == (12, 7)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_step_on_pictures(coco, tmp_path):
    pipeline.train("clipbert/paper", coco, tmp_path, SHORT | {"trainer.steps": 1, "stages.all.global_batch_size": 2})
    (row,) = curve(tmp_path)
    assert math.isfinite(row["loss"]) and 0 < row["gradient_norm"] < math.inf


@pytest.mark.acceptance
def test_a_partly_frozen_resnet_is_sharded_in_half_precision(narrated, tmp_path):
    settings = {"model.cnn": "resnet18", "model.cnn_style": "timm", "video.size": 64, "trainer.steps": 2}
    ShortRun("clipbert", narrated, tmp_path / "one", settings)()
    half = settings | ACCUMULATE | {"trainer.precision": "bf16", "trainer.activation_checkpointing": True}
    cases = [ShortRun("clipbert", narrated, tmp_path / name, half | STRATEGIES[name]) for name in ("fsdp", "zero3")]
    launch(2, *cases)
    frozen = {k: t for k, t in saved_tensors(tmp_path / "one").items() if ".res2." in k or "running_var" in k}
    for case in cases:
        losses, saved = ([row["loss"] for row in curve(run)] for run in (case.out, tmp_path / "one"))
        assert losses == pytest.approx(saved, rel=0.05)
        tensors = saved_tensors(case.out)
        assert frozen and all(torch.equal(tensors[name], tensor) for name, tensor in frozen.items())


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
@torch.no_grad()
def test_matching_beats_chance_on_held_out_clips(demo_folder):
    with torch.enable_grad():
        _, held_out, _ = learned("clipbert", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(("match",))
    batch = collator.collate(held_out.groups(collator, 10))
    (logits,) = outputs_of(network.match_head, lambda: network(batch, ["match"]))
    print("matching accuracy", accuracy := balanced_accuracy(logits, batch.matches.labels))
    assert accuracy > 0.75
