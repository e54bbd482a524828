import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import pipeline
from datamodules import Caption, Record, UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.layers.pretrained import TextWeights
from pipeline.models.common.pairs import Pairs
from pipeline.models.decembert.architecture import DeCEMBERTArchitecture
from pipeline.models.decembert.batch import NARRATION_TYPE
from pipeline.models.decembert.config import DeCEMBERTData
from pipeline.models.decembert.narration import draw_window, without_repeats
from pipeline.models.decembert.network import DeCEMBERT
from pipeline.models.decembert.reader import DescribedClip, DescribedClipReader
from tests.every_model import SHORT, Bench, ShortRun, balanced_accuracy, learned, outputs_of, with_streams
from tests.support import curve, write_feature_shards

OBJECTIVES = DeCEMBERTArchitecture.objectives
PAPER = pipeline.load_recipe("decembert/paper")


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


def test_the_papers_negative_is_any_window_with_another_first_caption():
    record = Record("v", tuple(Caption(str(n), 2 * n, 2 * n + 2) for n in range(12)), duration=24)
    windows = [draw_window(record, PAPER.data, np.random.default_rng(seed)) for seed in range(100)]
    pairs = [[[int(caption.text) for caption in side] for side in (w.captions, w.elsewhere)] for w in windows]
    assert all(other[0] != own[0] and other == list(range(other[0], other[-1] + 1)) for own, other in pairs)
    assert {len(other) for _, other in pairs} == set(range(3, 9))
    assert {len(own) == len(other) for own, other in pairs} == {True, False}
    assert {set(own).isdisjoint(other) for own, other in pairs} == {True, False}
    only_one = replace(record, captions=record.captions[:3])
    assert draw_window(only_one, PAPER.data, np.random.default_rng(0)).elsewhere is None


def test_the_papers_repeats_are_cut_from_the_earlier_caption_in_whole_words():
    texts = ["now add the salt", "Add the salt and stir", "stir in salt", "then", "then"]
    assert without_repeats(texts, PAPER.data.repeats_cut_from) == [
        "now",
        "Add the salt and",
        "stir in salt",
        "",
        "then",
    ]


def test_the_papers_sample_has_the_authors_words_masks_and_frames(bench):
    stored, tokenizer = with_task(bench.shards[4], "red circle"), bench.saved.tokenizer
    captions = (
        Caption("blue red circle", 0, 2.5),
        Caption("red circle" + " blue" * 20, 2.5, 5.5),
        Caption("red", 5.5, 7),
    )
    stored.record = replace(stored.record, captions=captions)
    collator = bench.collator(**vars(PAPER.data) | {"word_mask_rate": 1})
    sample = collator.sample(stored, np.random.default_rng(0))
    said = ["blue", "red circle" + " blue" * 10, "red", "red circle"]
    ids = [tokenizer.cls_id, *(token for text in said for token in tokenizer.sentence(text, 99)[1:])]
    assert sample.narration.ids.tolist() == ids and sample.focus.frames.tolist() == [3, 4, 5, 6]
    assert sample.narration.selected.tolist() == [token not in (tokenizer.cls_id, tokenizer.sep_id) for token in ids]
    assert (sample.narration.masked_ids[sample.narration.selected] == tokenizer.mask_id).all()

    sample = bench.collator(word_mask_rate=1).sample(stored, np.random.default_rng(0))
    assert not sample.narration.selected[-3:].any() and sample.focus.frames.tolist() == [2, 3, 4, 5]


def test_the_papers_frames_are_spread_over_a_long_window(narrated):
    keys = {"video.long_clips": PAPER.video.long_clips, "video.max_frames": 3}
    assert Bench.new("decembert", narrated, keys).reader.video.grid.rows((0, 9), 9).tolist() == [1, 4, 7]


@pytest.mark.parametrize(("frame_dropout", "is_dropped"), [(PAPER.model.frame_dropout, False), (True, True)])
def test_the_papers_embedded_frames_have_no_dropout(bench, frame_dropout, is_dropped):
    network = DeCEMBERT(replace(bench.recipe.model, dropout=0.5, frame_dropout=frame_dropout), 30, 12).train()
    frames = Pairs.of([np.arange(3)], [8]).frames
    (embedded,) = outputs_of(network.video_encoder.placement, lambda: network.video_encoder(torch.randn(8, 12), frames))
    assert (embedded == 0).any() == is_dropped


@pytest.mark.parametrize(
    ("kind", "wanted", "loaded"),
    [
        ("BertForPreTraining", PAPER.model.pretrained_match_head, [True, True]),
        ("BertForPreTraining", False, [False, False]),
        ("BertModel", True, [True, False]),
        ("BertForMaskedLM", True, [False, False]),
    ],
)
def test_the_papers_matching_head_starts_from_what_bert_has_of_it(bench, tmp_path, kind, wanted, loaded):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}
    bert = getattr(transformers, kind)(transformers.BertConfig(vocab_size=30, **sizes))
    bert.save_pretrained(tmp_path)
    theirs = {name.removeprefix("bert."): tensor for name, tensor in bert.state_dict().items()}
    network = DeCEMBERT(replace(bench.recipe.model, pretrained_match_head=wanted), 30, 12)
    drawn = [linear.weight.clone() for linear in network.match_head[::2]]
    network.load_text_weights(TextWeights.load(str(tmp_path)))
    names = "pooler.dense.weight", "cls.seq_relationship.weight"
    for linear, name, before, is_loaded in zip(network.match_head[::2], names, drawn, loaded, strict=True):
        assert torch.equal(linear.weight, theirs[name] if is_loaded else before)


def test_the_focus_is_the_centre_captions_frames_and_the_three_captions_words(bench):
    stored, collator = bench.shards[4], bench.collator(caption_tokens=12)
    stored.record = replace(stored.record, labels={"task": "red circle"})
    sample, tokenizer = collator.sample(stored, np.random.default_rng(0)), bench.saved.tokenizer
    clip = np.floor(bench.reader.video.grid.rows((0, 9), 9) / 3)
    assert len(stored.record.captions) == 3 and np.array_equal(sample.focus.frames, np.flatnonzero(clip == 1))
    for words, caption in zip(sample.focus.captions, stored.record.captions, strict=True):
        assert np.array_equal(sample.narration.ids[words], tokenizer.sentence(caption.text, 13)[1:-1])
    assert np.array_equal(sample.narration.ids[-3:], tokenizer.sentence("red circle", 8)[1:])


def with_task(stored, task):
    stored.record = replace(stored.record, labels={"task": task} if task else {})
    return stored


@pytest.mark.parametrize("tasks", [("red circle", "blue"), ("red circle", None)])
def test_a_negative_keeps_the_clips_own_task_name(bench, tasks):
    collator, rng = bench.collator(("match",), mismatch_rate=1, same_video_rate=0), np.random.default_rng(0)
    samples = [collator.sample(with_task(bench.shards[n], task), rng) for n, task in zip((4, 8), tasks, strict=True)]
    batch, tokenizer = collator.collate([samples]), bench.saved.tokenizer
    names = [tokenizer.sentence(task, 13)[1:].tolist() if task else [] for task in tasks]
    spoken = [s.narration.ids[: len(s.narration.ids) - len(name)] for s, name in zip(samples, names, strict=True)]
    narration = batch.sequences.ids[batch.sequences.types == NARRATION_TYPE]
    assert not batch.matches.labels.any() and narration.tolist() == [*spoken[1], *names[0], *spoken[0], *names[1]]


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


class Crowded:
    """Dense captions that begin with their frame's second, and one that every frame has."""

    def __init__(self, frames=20):
        self.times = range(frames)

    def read(self, stored, span):
        return [Caption(text, t, t + 1) for t in self.times for text in ["wall", *(f"{t} {n}" for n in range(8))]]


def test_the_papers_dense_captions_are_drawn_from_all_frames_in_random_order(bench):
    def drawn(frames, rng, data=PAPER.data):
        reader = DescribedClipReader(bench.reader.video, Crowded(frames), data)
        return reader.read(bench.shards[0], [(0, 3)], rng)[0].dense_captions

    rng = np.random.default_rng(0)
    texts = drawn(20, rng)
    times = [int(text.split()[0]) for text in texts if text != "wall"]
    assert len(set(texts)) == len(texts) == 7 * 5 and len(set(times)) > 7 and times != sorted(times)
    assert (len(drawn(2, rng)), drawn(0, rng)) == (2 * 5, [])
    assert drawn(20, None) == drawn(20, None, DeCEMBERTData())


def test_dense_captions_are_a_few_for_each_of_a_few_frames_and_never_repeat(bench):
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
    [
        ({"model.label_smoothing": 1}, "at least 0 and below 1"),
        ({"data.max_window": 2}, "below data.min_window"),
        ({"data.dense_tokens": 100}, "need model.text_positions of"),
    ],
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
