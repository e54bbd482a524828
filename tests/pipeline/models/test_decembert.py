import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import Caption, Record, UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.models.common.pairs import Pairs
from pipeline.models.decembert.architecture import DeCEMBERTArchitecture
from pipeline.models.decembert.config import DeCEMBERTData
from pipeline.models.decembert.narration import draw_window, without_repeats
from pipeline.models.decembert.network import DeCEMBERT
from pipeline.models.decembert.reader import DescribedClip, DescribedClipReader
from tests.every_model import SHORT, Bench, ShortRun, balanced_accuracy, learned, outputs_of, with_streams
from tests.support import curve, write_feature_shards

OBJECTIVES = DeCEMBERTArchitecture.objectives


def sharp_bench(shards, overrides=None):
    bench = Bench.new("decembert", shards, {"model.initial_std": 0.02} | (overrides or {}))
    for name, weight in bench.saved.weights.items():  # Fresh weights attend almost evenly, which hides a wrong block.
        weight *= 10 if name.endswith(("query.weight", "key_value.weight")) or name.startswith("match_head") else 1
    return bench


@pytest.fixture(scope="module")
def bench(narrated):
    return sharp_bench(narrated)


def written_out(network, sample, narration):
    """The last states of `frames; dense captions; narration`, and every layer's whole attention matrices."""
    features = network.backbone(torch.from_numpy(sample.video))
    frames = network.video_encoder(features, Pairs.of([narration], [len(features)]).frames)
    ids = torch.from_numpy(np.concatenate([sample.dense.masked_ids, narration]))
    types = (torch.arange(len(ids)) >= len(sample.dense.ids)).long()
    words = network.bert.placement(network.bert.words(ids), len(frames) + torch.arange(len(ids)), types)
    states, matrices = torch.cat([frames, network.text_projection(words)]), []
    for layer in network.bert.encoder.layers:
        attention = layer.attention
        projected = attention.query(states), *attention.key_value(states).chunk(2, 1)
        query, key, value = (side.unflatten(1, (attention.config.heads, -1)).transpose(0, 1) for side in projected)
        matrices.append((query @ key.mT / math.sqrt(query.shape[2])).softmax(2))
        mixed = (matrices[-1] @ value).transpose(0, 1).flatten(1)
        states = layer.feedforward(attention.norm(states + attention.output(mixed)))
    return states, torch.cat(matrices)


@pytest.mark.parametrize("normalisation", ["softmax", "sum"])
def test_each_loss_is_its_formula_on_whole_attention_matrices(narrated, normalisation):
    bench = sharp_bench(narrated, {"model.attention_normalisation": normalisation})
    network, collator = bench.saved.build(), bench.collator(word_mask_rate=0.4, mismatch_rate=0)
    # A draw of 0 takes the narration of the group's first other video.
    samples = [replace(s, mismatch=0.0 if n % 4 == 1 else None) for n, s in enumerate(bench.groups(collator, 12)[0])]

    def entropy(strengths):
        shares = strengths.softmax(0) if normalisation == "softmax" else strengths / strengths.sum(0)
        return -(shares * shares.log()).sum(0).mean()

    expected, choices = {name: [] for name in OBJECTIVES}, set()
    for sample in samples:
        matched = sample.mismatch is None
        states, matrices = written_out(network, sample, (sample if matched else samples[0]).narration.masked_ids)
        chances = network.match_head(states.mean(0)).sigmoid()
        expected["match"].append(-(chances[int(matched)].log() + (1 - chances[int(not matched)]).log()) / 2)
        if not matched:
            continue
        first = len(sample.video)
        for text in (sample.dense, sample.narration):
            for i in np.flatnonzero(text.selected):
                expected["mlm"].append(-network.word_head(states[first + i]).log_softmax(0)[text.ids[i]])
            first += len(text.ids)
        frames = sample.focus.frames
        captions = [words + len(sample.video) + len(sample.dense.ids) for words in sample.focus.captions if len(words)]
        choices.add(len(captions))
        if len(captions) > 1:
            to_words = torch.stack([matrices[:, frames][:, :, words].amax(1).mean(1) for words in captions])
            to_frames = torch.stack([matrices[:, words][:, :, frames].amax(1).mean(1) for words in captions])
            expected["constrained_attention"].append(entropy(to_words) / 2 + entropy(to_frames) / 2)
    assert choices == {0, 2, 3}
    losses = network(collator.collate([samples]), OBJECTIVES).by_group
    means = {name: torch.stack(terms).mean()[None] for name, terms in expected.items()}
    torch.testing.assert_close(losses, means, rtol=1e-5, atol=1e-5)


def test_a_window_is_consecutive_with_an_interior_centre_and_its_negative_lies_elsewhere():
    record = Record("v", tuple(Caption(str(n), 2 * n, 2 * n + 2) for n in range(30)), duration=60)
    windows = [draw_window(record, DeCEMBERTData(), np.random.default_rng(seed)) for seed in range(100)]
    assert {len(window.captions) for window in windows} == set(range(3, 9))
    for window in windows:
        own, other = ([int(caption.text) for caption in side] for side in (window.captions, window.elsewhere))
        assert own == list(range(own[0], own[0] + len(other))) and not set(own) & set(other)
        assert 0 < window.centre < len(own) - 1 and window.span == (2 * own[0], 2 * own[-1] + 2)


def test_the_focus_is_the_centre_captions_frames_and_the_three_captions_words(bench):
    stored, collator = bench.shards[4], bench.collator(caption_tokens=12)
    stored.record = replace(stored.record, labels={"task": "red circle"})
    sample, tokenizer = collator.sample(stored, np.random.default_rng(0)), bench.saved.tokenizer
    clip = np.floor(bench.reader.video.grid.rows((0, 9), 9) / 3)
    assert len(stored.record.captions) == 3 and np.array_equal(sample.focus.frames, np.flatnonzero(clip == 1))
    for words, caption in zip(sample.focus.captions, stored.record.captions, strict=True):
        assert np.array_equal(sample.narration.ids[words], tokenizer.sentence(caption.text, 13)[1:-1])
    assert np.array_equal(sample.narration.ids[-3:], tokenizer.sentence("red circle", 8)[1:])


def test_masked_words_cannot_leak_through_the_ids_or_a_rolling_caption(bench):
    assert without_repeats(["now chop the onion", "The onion and stir", "stir it"]) == [
        "now chop the onion",
        "and stir",
        "stir it",
    ]
    collator = bench.collator(word_mask_rate=0.5, mismatch_rate=0)
    batch = collator.collate(bench.groups(collator, 12))
    shown = batch.sequences.ids[batch.sequences.joint.rows[batch.words.rows] - len(batch.video)]
    hidden, kept = ((shown == ids).float().mean() for ids in (bench.saved.tokenizer.mask_id, batch.words.labels))
    assert len(shown) > 100 and 0.7 < hidden < 0.9 and kept < 0.2


def test_dense_captions_are_a_few_for_each_of_a_few_frames_and_never_repeat(bench):
    class Crowded:
        def read(self, stored, span):
            return [Caption(text, t, t + 1) for t in range(20) for text in ["wall", *(f"{t} {n}" for n in range(8))]]

    reader = DescribedClipReader(bench.reader.video, Crowded(), DeCEMBERTData())
    for rng in (None, np.random.default_rng(0)):
        (clip,) = reader.read(bench.shards[0], [(0, 3)], rng)
        assert len(set(clip.dense_captions)) == len(clip.dense_captions) == 7 * 5
    assert 18 <= len(replace(clip, dense_tokens=20).dense_ids(bench.saved.tokenizer)) <= 20


@torch.no_grad()
def test_retrieval_and_added_objectives_use_the_model_that_training_does(bench):
    network, collator = bench.saved.build(), bench.collator(("match",), mismatch_rate=0)
    sample = bench.groups(collator, 12)[0][0]
    sample = replace(sample, dense=type(sample.dense)(*(np.zeros(0, kind) for kind in (int, int, bool))))
    ids, (states, _) = sample.narration.ids, written_out(network, sample, sample.narration.ids)
    logits = network.match_head(states.mean(0))
    score = network.score_pairs([ids], [DescribedClip(sample.video, [], 24)])[0, 0]
    torch.testing.assert_close(score, logits[1] - logits[0], rtol=1e-4, atol=1e-4)
    pair = network.encode_pairs(Pairs.of([ids], [len(sample.video)]), network.backbone(torch.tensor(sample.video)))
    torch.testing.assert_close(torch.cat([pair.frames, pair.words]), states, rtol=1e-4, atol=1e-4)


def test_missing_dense_captions_are_refused_with_the_command_and_stored_ones_train(narrated, tmp_path):
    stored = {"data.dense_captions": "auto", "trainer.steps": 2}
    with pytest.raises(UserError, match=r"has no dense captions; add them with `vidlang extract .* none goes without"):
        ShortRun("decembert", narrated, tmp_path / "run", stored)()
    shards = with_streams(narrated, tmp_path, "colour_regions", "detections")
    ShortRun("decembert", shards, tmp_path / "run", stored)()
    assert all(math.isfinite(row["loss"]) for row in curve(tmp_path / "run"))
    assert pipeline.evaluate_retrieval(tmp_path / "run", shards, workers=0).clips > 12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"data.max_window": 2}, "below data.min_window"), ({"data.dense_tokens": 100}, "need model.text_positions of")],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        pipeline.load_recipe("decembert/tiny", overrides)


def test_the_paper_recipe_has_the_derived_size():
    with torch.device("meta"):
        network = DeCEMBERT(pipeline.load_recipe("decembert/paper").model, 30522, 4096)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(124e6, rel=0.03)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step(tmp_path):
    features = write_feature_shards(
        tmp_path / "features", [2], extractor=Extractor("appearance_motion", "synthetic", 4096)
    )
    (tmp_path / "dense.csv").write_text("video,caption\nv0,a steel pan\nv0,a wooden table\nv1,a red onion\n")
    pipeline.extract(features, "caption_file", tmp_path / "dense", annotations=tmp_path / "dense.csv", workers=0)
    settings = {"trainer.steps": 1, "stages.all.global_batch_size": 2, "data.mismatch_rate": 0}
    pipeline.train("decembert/paper", tmp_path / "dense", tmp_path / "run", SHORT | settings)
    (row,) = curve(tmp_path / "run")
    assert 0 < row["gradient_norm"] < math.inf and row["loss/constrained_attention"] > 0


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_matching_beats_chance_on_held_out_clips(demo_folder):
    _, held_out, _ = learned("decembert", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(("match",))
    batch = collator.collate(held_out.groups(collator, 10))
    (logits,) = outputs_of(network.match_head, lambda: network(batch, ["match"]))
    print("matching accuracy", accuracy := balanced_accuracy(logits, batch.matches.labels))
    assert accuracy > 0.75
