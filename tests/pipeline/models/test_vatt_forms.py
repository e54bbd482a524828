"""The authors' ways that no reference output shows, and the former ways that stored models keep."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import pipeline
from datamodules import Caption, Record, ShardSet
from datamodules.media import write_video
from datamodules.shards.format.manifest import Manifest, VideoSummary
from datamodules.shards.format.writer import write_shard
from pipeline.layers import pre_norm
from pipeline.layers.transformer import TransformerConfig
from pipeline.models.vatt.network import VATT
from pipeline.models.vatt.positions import GridPositions
from pipeline.training.assembly import trainable_network
from pipeline.training.continuing import changes_from, identity_of
from tests.compatibility.make_fixtures import TEXTS
from tests.every_model import Bench, our_losses
from tests.pipeline.models.test_vatt import AUTHORS, BOTH, write_ramps

STORED = sorted((Path(__file__).parents[2] / "compatibility").glob("version-*/exports/vatt"))
FORMER_MODEL = {
    "text_form": "plain",
    "inner_dropout": False,
    "initialisation": "glorot",
    "position_resizing": "linear",
    "normalise_clips": True,
    "delete_punctuation": False,
    "freeze_words": False,
}
FORMER_DATA = {"stretch_rate": 0, "flip_rate": 0, "relative_noise": False}


@pytest.mark.parametrize("export", STORED, ids=lambda export: export.parents[1].name)
def test_a_stored_export_keeps_its_form_and_its_embeddings(export):
    model, version = pipeline.load(export, device="cpu", workers=0), export.parents[1]
    assert (
        FORMER_MODEL.items() <= vars(model.spec.model).items() and FORMER_DATA.items() <= vars(model.spec.data).items()
    )
    scores = model.embed_texts(TEXTS) @ model.embed_videos(ShardSet(version / "videos")).T
    expected = json.loads((version / "expected.json").read_text())["scores"]["exports/vatt"]
    torch.testing.assert_close(scores.tolist(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_a_run_that_was_stored_without_those_keys_is_still_its_recipes_run(narrated, size):
    recipe, shards = pipeline.load_recipe(f"vatt/{size}"), ShardSet(narrated)
    saved = identity_of(recipe, shards)
    for section, former in ("model", FORMER_MODEL), ("data", FORMER_DATA):
        assert {key: saved["recipe"][section].pop(key) for key in former} == former
    assert changes_from(saved, recipe, shards) == {}


def test_the_paper_recipe_has_five_candidates_and_the_authors_form():
    paper = pipeline.load_recipe("vatt/paper")
    assert paper.data.captions_per_clip == 5
    assert {key for key, value in FORMER_MODEL.items() if getattr(paper.model, key) == value} == {"freeze_words"}
    assert (paper.data.stretch_rate, paper.data.flip_rate, paper.data.smallest_crop) == (0.8, 0.5, 1)


def test_relative_noise_follows_the_clips_peak(tmp_path):
    bench = Bench.new("vatt", write_ramps(tmp_path / "ramps"))
    relative = pipeline.load_recipe("vatt/paper").data.relative_noise
    collators = (bench.collator(audio_noise=n, relative_noise=relative, drop_token_rate=0) for n in (0, 0.01))
    clean, noisy = (bench.groups(collator, 1)[0][0].audio.values for collator in collators)
    assert abs(clean).max() < 0.7 and (noisy - clean).std() == pytest.approx(0.01 * abs(clean).max(), rel=0.05)


def test_clips_are_stretched_and_mirrored_at_the_recipes_rates(tmp_path):
    """In a picture twice as wide as high, red tells the column and green the row."""
    rows, columns = np.mgrid[:64, :128]
    frames = np.stack([2 * columns, 2 * rows, 0 * rows], -1).astype(np.uint8)[None].repeat(4, 0)
    write_video(tmp_path / "clip.mp4", frames, 4)
    record = Record("v", (Caption("a"),), duration=1), {"mp4": (tmp_path / "clip.mp4").read_bytes()}
    Manifest([write_shard(tmp_path / "shard-000000.tar", [record])], VideoSummary(64, 4, 0, True)).write(tmp_path)

    def spans(random_crop, count):
        """Of each crop, across and down, as shares of the short side."""
        bench = Bench.new("vatt", tmp_path, {"video.random_crop": random_crop})
        collator = bench.collator(("mil_nce",), drop_token_rate=0, smallest_crop=1, stretch_rate=0.8, flip_rate=0.5)
        samples = [collator.sample(bench.shards[0], np.random.default_rng(seed)) for seed in range(count)]
        seen = np.stack([collator.previewed(sample)["video"][0, 0] for sample in samples])
        lines = seen[..., 0].mean(1), seen[..., 1].mean(2)
        return (np.polyfit(np.arange(32), line.T, 1)[0] / 4 for line in lines)

    across, down = spans(True, 60)
    assert 20 < (across < 0).sum() < 40 and down == pytest.approx(1, abs=0.03)
    assert 2 / 3 - 0.03 < abs(across).min() < 0.8 and 1.25 < abs(across).max() < 3 / 2 + 0.03
    assert 6 < (abs(abs(across) - 1) < 0.02).sum() < 25
    assert np.stack(list(spans(False, 6))) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("overrides", "widths"), [({}, []), (AUTHORS, [32, 64, 64, 32])], ids=["plain", "authors"])
def test_the_authors_text_encoder_drops_from_its_inputs_after_each_gelu_and_at_its_end(
    narrated, monkeypatch, overrides, widths
):
    bench = Bench.new("vatt", narrated, overrides | {"model.dropout": 0.1})
    network, collator, dropped = bench.saved.build().train(), bench.collator(), []
    batch, dropout = collator.collate(bench.groups(collator, 4)[:1]), pre_norm.dropout

    def noting(states, rate, training):
        if not torch.equal(after := dropout(states, rate, training), states):
            dropped.append(tuple(states.shape))
        return after

    monkeypatch.setattr(pre_norm, "dropout", noting)
    network._embed_words(batch.text)
    tokens = len(batch.text.values) + 8  # Each of the 8 sequences has its own aggregation token by then.
    assert dropped == list(zip([tokens, tokens, 8, 8], widths, strict=False))
    dropped.clear()
    network._embed_audio(batch.audio)
    assert [width for _, width in dropped] == ([128, 128, 32] if widths else [])


def test_new_weights_have_the_scales_that_keras_gives_the_authors():
    paper = pipeline.load_recipe("vatt/paper").model
    torch.manual_seed(0)
    network = VATT(replace(paper, video_layers=1, audio_layers=1, text_layers=1), 1, 3)
    cut_at_two = 0.88
    expected = {
        "video_encoder.embedding.projection.weight": 0.00138,
        "audio_encoder.embedding.projection.weight": 0.00451,
        "audio_encoder.embedding.positions.tables": cut_at_two * 768**-0.5,
        "video_encoder.embedding.aggregation": 1024**-0.5,
        "text_encoder.embedding.aggregation": 300**-0.5,
        "video_encoder.transformer.layers.0.attention.key_value.weight": 1024**-0.5,
        "video_encoder.transformer.layers.0.attention.query.weight": 1024**-0.5,
        "text_encoder.transformer.relative_bias.table": 0.05 / math.sqrt(3),
    }
    assert {name: network.get_parameter(name).std().item() for name in expected} == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize(("rows", "size"), [(2, 5), (3, 2), (8, 4), (14, 20), (40, 7)])
def test_the_spline_is_the_one_that_radial_basis_functions_give_and_trains_after_an_evaluation(rows, size):
    positions = GridPositions(TransformerConfig(8, 1), (rows,), "spline")
    known, wanted = np.arange(rows) / rows, np.arange(size) / size

    def basis(places):
        return np.column_stack([abs(places[:, None] - known) ** 3, places, np.ones_like(places)])

    system = np.vstack([basis(known), np.pad(basis(known)[:, -2:].T, ((0, 0), (0, 2)))])
    table = basis(wanted) @ np.linalg.solve(system, np.pad(positions.tables.detach().numpy(), ((0, 2), (0, 0))))
    with torch.inference_mode():
        ours = positions(torch.arange(size), (size,))
    torch.testing.assert_close(ours, positions.norm(torch.from_numpy(table)), rtol=1e-4, atol=1e-4)
    positions(torch.arange(size), (size,))[:, 0].sum().backward()
    assert positions.tables.grad.any()


def test_a_table_of_one_row_is_repeated():
    resized = GridPositions(TransformerConfig(8, 1), (1,), "spline")(torch.arange(3), (3,))
    assert resized.any() and (resized == resized[0]).all()


def test_punctuation_is_deleted_before_words_are_counted_and_looked_up(tmp_path):
    shards = write_ramps(tmp_path / "ramps", captions=(Caption("Don't stir-fry [it]\\, ^now...", 2, 3),))
    tokenizer = Bench.new("vatt", shards, AUTHORS).saved.tokenizer
    pieces = [tokenizer.piece(token) for token in tokenizer.sentence("Don't stir-fry [it]\\, ^now !", 18)[1:-1]]
    assert pieces == ["dont", "stirfry", "it", "now"]


@pytest.mark.parametrize("variant", ["specific", "agnostic"])
def test_in_the_authors_form_every_weight_learns_and_flops_are_counted(narrated, variant):
    bench = Bench.new("vatt", narrated, AUTHORS | {"model.variant": variant})
    network, collator = trainable_network(bench.saved, bench.recipe, bench.stage), bench.collator()
    batch = collator.collate(bench.groups(collator, 4)[1:2])
    with FlopCounterMode(display=False) as counter:
        sum(our_losses(network, BOTH, batch).values()).backward()
    assert all(parameter.grad.any() for parameter in network.parameters())
    assert network.total_work(batch, BOTH).flops == pytest.approx(counter.get_total_flops(), rel=0.15)
