"""VLM against the authors' code, through `import`, and what sets it apart."""

import argparse
import enum
import math
import sys
import types
import typing
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pipeline
from datamodules import Caption, Record, UserError
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack
from pipeline.models.common.downstream import Seen
from pipeline.models.common.pairs import Pairs
from pipeline.models.vlm.batch import Pair, VLMCollator, collate, grow_clip
from pipeline.models.vlm.config import VLMConfig, VLMData
from pipeline.models.vlm.downstream import VLMDownstream
from pipeline.models.vlm.network import VLM
from pipeline.objectives.matching import diagonal_cross_entropy
from pipeline.tasks.language.writers import CausalWriter
from pipeline.tokenizer import TextTokenizer
from tests.every_model import SHORT, Bench, watch
from tests.support import WORDS, curve

TOKENIZER = TextTokenizer.counted(WORDS, 100)
CONFIG = VLMConfig(width=16, heads=2, feedforward_width=24, text_layers=2, frame_slots=8, separator_id=3)


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "vlm"


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported")
    report = pipeline.import_checkpoint("vlm", folder / "weights.safetensors", out)
    assert (report.missing, report.unexpected) == ([], [])
    return pipeline.load(out)


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = VLM(CONFIG, TOKENIZER.size, 6).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return network


def sampled_pairs(count, seed=0, **data):
    rng, collator = np.random.default_rng(seed), VLMCollator(VLMData(**data), TOKENIZER, None, ("mtm",))
    texts = [TOKENIZER.sentence(" ".join(rng.choice(WORDS, rng.integers(3, 9))), 16) for _ in range(count)]
    return [collator.corrupt(ids, rng.normal(size=(rng.integers(3, 8), 6)).astype(np.float32), rng) for ids in texts]


class Reference:
    """The authors' slots are `[CLS]`, 8 frames, `[SEP]` and 10 for text."""

    def __init__(self, folder):
        self.case = load_file(folder / "case.safetensors")
        self.frames = self.case["in.video_mask"].bool()
        self.videos = [video[real].numpy() for video, real in zip(self.case["in.video"], self.frames, strict=True)]
        self.text = self.case["in.text_mask"].bool() & (torch.arange(12) != 1)  # Without the frames' [SEP].

    def sentences(self, name):
        return [row[real].numpy() for row, real in zip(self.case[name], self.text, strict=True)]

    def states(self, name, order):
        """Flat, with the parts of each sequence in this order."""
        rows = []
        for states, text, frames in zip(self.case[name], self.text, self.frames, strict=True):
            parts = {"cls": states[:1], "frames": states[1:9][frames], "sep": states[9:10]}
            parts["text"] = states[10:][text[2:]]
            rows += [parts[part] for part in order.split()]
        return torch.cat(rows)


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_mtm_matches_the_authors_code(folder, imported):
    reference, network = Reference(folder), imported.build()
    case, states, heads = reference.case, watch(network.bert.encoder), watch(network.token_head)
    hidden = [row[real].bool().numpy() for row, real in zip(case["in.frame_selected"], reference.frames, strict=True)]
    selected = [labels >= 0 for labels in reference.sentences("in.mlm_labels")]
    texts = reference.sentences("in.ids"), reference.sentences("in.ids_masked"), selected
    batch = collate([Pair(*parts) for parts in zip(*texts, reference.videos, hidden, strict=True)], 1)
    loss = network(batch, ("mtm",)).by_group["mtm"][0]
    assert_matches(states[0], reference.states("out.states", "cls text frames sep"))
    assert_matches(heads[0][1][~batch.predicts_frame], case["out.word_logits"][:, :200])
    assert_matches(heads[0][1][batch.predicts_frame], case["out.frame_logits"][:, -200:])
    assert_matches(loss, case["loss.mtm_no_zero_logit"])


def test_isolated_attention_matches_the_authors_code(folder, imported):
    reference, network = Reference(folder), imported.build()
    case, states = reference.case, watch(network.bert.encoder)
    (ids, text), (video, frames) = pack(reference.sentences("in.ids")), pack(reference.videos)
    texts, videos = (
        network.embed_text(ids, AttentionMask.full(text)),
        network.embed_video(video, AttentionMask.full(frames)),
    )
    assert_matches(states[0][text.position > 0], reference.states("out.isolated_states", "text"))
    assert_matches(states[1], reference.states("out.isolated_states", "frames sep"))
    assert_matches(texts, case["out.text_pooled"])
    assert_matches(videos, case["out.video_pooled"])
    assert_matches(texts @ videos.T, case["out.similarity"])
    assert_matches(diagonal_cross_entropy((texts @ videos.T)[None])[0], case["loss.retrieval"])


def causal_logits(network, captions, videos):
    writer = CausalWriter(VLMDownstream(network.config, None, None))
    inputs = writer.downstream.pairs([caption[:1] for caption in captions], [Seen(video, None) for video in videos])
    return writer.logits(network, writer.states(network, inputs, writer.lay_out(inputs, captions)))


def test_causal_attention_matches_the_authors_code(folder, imported):
    reference, network = Reference(folder), imported.build()
    states, captions = watch(network.bert.encoder), [ids[1:] for ids in reference.sentences("in.causal_ids")]
    logits = causal_logits(network, captions, reference.videos)
    assert_matches(states[0], reference.states("out.causal_states", "cls frames sep text"))
    assert_matches(logits, network.token_head(reference.states("out.causal_states", "text"))[1])


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_a_fairseq_checkpoint_imports_and_none_of_its_code_runs(folder, imported, tmp_path, monkeypatch, zipped):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with monkeypatch.context() as patch:  # Reading the file must not need the package that wrote it.
        patch.setitem(sys.modules, "omegaconf", omegaconf := types.ModuleType("omegaconf"))
        omegaconf.DictConfig = type("DictConfig", (), {"__module__": "omegaconf"})
        omegaconf.Choices = enum.Enum("Choices", ["c10d"], module="omegaconf")
        config = omegaconf.DictConfig()
        config.content = {omegaconf.Choices.c10d: [typing.Any, dict, int, str], "parent": config}
        config.resolver_cache = defaultdict(dict, {"now": {}})
        content = {"args": argparse.Namespace(lr=[5e-5]), "cfg": config, "extra_state": [np.float64(2), Payload()]}
        content["model"] = load_file(folder / "weights.safetensors")
        torch.save(content, tmp_path / "checkpoint_best.pt", _use_new_zipfile_serialization=zipped)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    allowed = set(torch.serialization.get_safe_globals())
    report = pipeline.import_checkpoint("vlm", tmp_path / "checkpoint_best.pt", tmp_path / "out")
    assert (report.missing, report.unexpected) == ([], []) and not (tmp_path / "ran").exists()
    torch.testing.assert_close(report.model.weights, imported.weights, rtol=0, atol=0)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_file_cut_short_or_with_too_few_positions_is_refused(folder, tmp_path):
    weights = load_file(folder / "weights.safetensors")
    torch.save({"args": argparse.Namespace(), "model": weights}, path := tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="max_video_len"):
        pipeline.import_checkpoint("vlm", path, tmp_path / "out")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        pipeline.import_checkpoint("vlm", path, tmp_path / "out")


def test_mtm_equals_its_formula_in_each_group(network):
    pairs, heads = sampled_pairs(8, frame_mask_rate=0.4), watch(network.token_head)
    losses = network(collate(pairs, 2), ("mtm",)).by_group["mtm"]
    for loss, group in zip(losses, (pairs[:4], pairs[4:]), strict=True):
        network(collate(group, 1), ("mtm",))
        frames = network.video_mlp(torch.from_numpy(np.concatenate([pair.video for pair in group])))
        hidden = np.concatenate([pair.selected_frames for pair in group])
        words = [network.word_table()[word] for pair in group for word in pair.ids[pair.selected_words]]
        shared, terms = torch.cat([network.word_table(), frames[~hidden]]), []
        for number, (query, right) in enumerate(zip(heads[-1][0], [*words, *frames[hidden]], strict=True)):
            candidates = shared if number < len(words) else torch.cat([shared, right[None]])
            terms.append((candidates @ query).logsumexp(0) - right @ query)
        assert words and hidden.any()
        torch.testing.assert_close(loss, torch.stack(terms).mean())


def test_mmm_hides_one_whole_side_of_half_the_clips():
    pairs = sampled_pairs(1000)
    no_text = [pair.selected_words[1:-1].all() and not pair.selected_frames.any() for pair in pairs]
    no_video = [pair.selected_frames.all() and not pair.selected_words.any() for pair in pairs]
    rest = [pair for pair, *sides in zip(pairs, no_text, no_video, strict=True) if not any(sides)]
    assert [np.mean(no_text), np.mean(no_video)] == pytest.approx([0.25, 0.25], abs=0.04)
    assert np.concatenate([pair.selected_frames for pair in rest]).mean() == pytest.approx(0.15, abs=0.03)
    assert not any(pair.selected_words[[0, -1]].any() for pair in pairs)


def test_masked_words_and_frames_cannot_leak(network):
    pairs, states = sampled_pairs(8), watch(network.bert.encoder)
    others = [replace(p, ids=p.ids + p.selected_words, video=p.video + p.selected_frames[:, None]) for p in pairs]
    visible = [replace(pair, video=pair.video + ~pair.selected_frames[:, None]) for pair in pairs]
    losses = [network(collate(some, 1), ("mtm",)).by_group["mtm"] for some in (pairs, others, visible)]
    assert torch.equal(states[0], states[1]) and losses[0] != losses[1] and not torch.allclose(states[0], states[2])


def test_a_caption_token_sees_the_clip_and_no_later_token(network):
    (pair,) = sampled_pairs(1)
    caption = pair.ids[:-1]
    changed = np.where(np.arange(len(caption)) >= 2, caption + 1, caption)
    logits = causal_logits(network, [caption, changed, caption], [pair.video, pair.video, pair.video + 1])
    plain, other_end, other_clip = logits.chunk(3)
    torch.testing.assert_close(plain[:2], other_end[:2])
    assert not torch.allclose(plain[2], other_end[2]) and not torch.allclose(plain[0], other_clip[0])


def test_added_objectives_get_the_sequence_that_mtm_trains_on(network):
    pairs, states = sampled_pairs(4), watch(network.bert.encoder)
    network(batch := collate(pairs, 1), ("mtm",))
    words, frames, _ = batch.joint.split(states[0])
    plain = Pairs.of([p.masked_ids for p in pairs], batch.frames.lengths.tolist(), hidden=batch.frame_selected.numpy())
    torch.testing.assert_close(
        tuple(network.encode_pairs(plain, batch.video)), (words, frames, states[0][batch.joint.firsts.rows])
    )


def test_narration_grows_both_ways_to_its_target_and_other_captions_do_not():
    def grown(captions, target):
        record = Record("v", tuple(captions), duration=9)
        return {grow_clip(record, target, lambda text: 1, np.random.default_rng(seed)) for seed in range(60)}

    timed = [Caption(text, 2 * n, 2 * n + 2) for n, text in enumerate("abcde")]
    assert grown(timed, 3) == {(0, 6, "a b c"), (2, 8, "b c d"), (4, 9, "c d e")}
    assert grown(timed, 50) == {(0, 9, "a b c d e")}
    assert grown([Caption("a"), Caption("b")], 3) == {(0, 9, "a"), (0, 9, "b")}
    assert grown([Caption("a", 1, 2), Caption("b", 1, 2)], 3) == {(1, 2, "a"), (1, 2, "b")}


def test_a_new_model_on_stored_features_closes_its_frames_with_the_tokenisers_separator(features):
    bench = Bench.new("vlm", features, {"data.clips_per_video": 3})
    assert bench.saved.spec.model.separator_id == bench.saved.tokenizer.sep_id and not bench.saved.spec.has_backbone
    collator = bench.collator(("mtm",))
    batch = collator.collate(bench.groups(collator, 4)[:2])
    assert batch.text.sequences == 24 and (bench.saved.build()(batch, ("mtm",)).by_group["mtm"] > 0).all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"video.max_frames": 9}, "--video.max_frames 8"),
        ({"data.max_tokens": 40}, "take 49 positions"),
        ({"data.whole_text_rate": 0.8}, "add up to more than 1"),
        ({"data.min_target_words": 31}, "max_target_words is 30; it must be at least 31"),
        ({"data.clips_per_video": 0}, "at least 1"),
    ],
)
def test_impossible_settings_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        pipeline.load_recipe("vlm/tiny", override)


def test_the_paper_recipe_has_the_published_size():
    with torch.device("meta"):
        network = VLM(pipeline.load_recipe("vlm/paper").model, 30522, 512)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(111e6, rel=0.03)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_step(features, tmp_path):
    batch = {"trainer.steps": 1, "stages.all.global_batch_size": 2, "data.clips_per_video": 4}
    pipeline.train("vlm/paper", features, tmp_path, SHORT | batch)
    (row,) = curve(tmp_path)
    assert math.isfinite(row["loss"]) and 0 < row["gradient_norm"] < math.inf
