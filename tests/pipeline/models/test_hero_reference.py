"""HERO against the authors' code, through `import`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import pipeline
from datamodules import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.models.hero.batch import MaskedFrames, MaskedWords, Queries, Sample, ShuffledFrames, Subtitle, collate
from pipeline.objectives.hinge import HardNegatives, best_frame_cosine, ranking_hinges
from tests.every_model import with_logits
from tests.support import cli, curve, write_feature_shards

PAD = 1


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "hero"


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported")
    report = pipeline.import_checkpoint("hero", folder / "weights.safetensors", out)
    assert (report.missing, report.unexpected) == ([], [])
    return out


class Case:
    """The reference's inputs as our samples, and the network with its modules' inputs and outputs recorded."""

    def __init__(self, folder, imported):
        self.tensors, self.network = load_file(folder / "case.safetensors"), pipeline.load(imported).build()
        self.real, self.inputs, self.outputs = self["in.video_mask"].bool(), {}, {}
        self.counts = (self["in.sub_frames"] >= 0).sum(1)
        for name, module in self.network.named_modules():
            module.register_forward_hook(lambda *call, name=name: self.record(name, call[1], with_logits(*call)))

    def __getitem__(self, name):
        return self.tensors[name]

    def record(self, name, inputs, output):
        self.inputs[name], self.outputs[name] = inputs, output

    def rows_of(self, video):
        return (self["in.sub_video"] == video).nonzero()[:, 0].tolist()

    def subtitles(self, video, ids="in.ids", frameless=False):
        return [
            Subtitle(self[ids][n][self[ids][n] != PAD].numpy(), self["in.sub_frames"][n, : self.counts[n]].numpy())
            for n in self.rows_of(video)
            if frameless or self.counts[n]
        ]

    def run(self, objectives, view, draw):
        samples = [Sample(self["in.video"][v, self.real[v]].numpy(), **{view: draw(v)}) for v in range(6)]
        self.batch = collate([samples], queries_each=5, most_frames=12)
        return self.network(self.batch, objectives)

    def matches(self, ours, name, mask=None):
        torch.testing.assert_close(ours, self[name] if mask is None else self[name][mask], rtol=0, atol=1e-4)


@pytest.fixture
def case(folder, imported):
    return Case(folder, imported)


def test_masked_words_match_the_authors_code(case):
    def draw(video):
        subtitles = case.subtitles(video, "in.mlm.ids", frameless=True)
        rows = [case["in.mlm.labels"][n, max(1, case.counts[n]) :] for n in case.rows_of(video)]
        return MaskedWords(subtitles, [row[: len(one.ids)].numpy() for row, one in zip(rows, subtitles, strict=True)])

    case.matches(case.run(["mlm"], "words", draw).by_group["mlm"][0], "loss.mlm")
    case.matches(case.outputs["word_head"], "out.mlm.logits")
    every_state = case.network.read_subtitles(replace(case.batch.words.subtitles, kept=None), case.batch.video)
    case.matches(every_state, "out.mlm.sub_states", case["in.mask"].bool())


def test_the_hierarchy_and_frame_ordering_match_the_authors_code(case):
    def draw(video, shuffled=True):
        selected = (case["in.fom.labels"][video] >= 0)[case.real[video]].numpy()
        order = np.argsort(case["in.fom.destination"][video, case.real[video]].numpy())
        return ShuffledFrames(case.subtitles(video), selected, order if shuffled else np.sort(order))

    case.run(["fom"], "order", lambda video: draw(video, shuffled=False))
    case.matches(case.outputs["cross_modal_encoder.encoder"], "out.sub_states", torch.arange(10) < case.counts[:, None])
    case.matches(case.inputs["temporal_encoder"][0], "out.fused", case.real)
    case.matches(case.outputs["temporal_encoder"], "out.frame_states", case.real)

    case.matches(case.run(["fom"], "order", draw).by_group["fom"][0], "loss.fom")
    case.matches(case.outputs["temporal_encoder"], "out.fom.frame_states", case.real)
    case.matches(case.outputs["order_head"], "out.fom.logits")


def test_masked_frames_match_the_authors_code(case):
    def draw(video):
        return MaskedFrames(case.subtitles(video), case["in.mfm.selected"][video, case.real[video]].bool().numpy())

    losses = case.run(["mfm_nce", "mfm_regression"], "frames", draw).by_group
    case.matches(case.outputs["temporal_encoder"], "out.mfm0.frame_states", case.real)
    case.matches(case.outputs["frame_head"], "out.mfm0.predictions", case.real)
    case.matches(losses["mfm_nce"][0], "loss.mfm0.nce_no_padding")
    case.matches(losses["mfm_regression"][0], "loss.mfm0.regression_squared")
    alone = case.run(["mfm_regression"], "frames", draw).by_group
    case.matches(alone["mfm_regression"][0], "loss.mfm0.regression_squared")


def test_matching_matches_the_authors_code(case):
    words = case["in.vsm.query_mask"].bool()

    def draw(video):
        own = range(5 * video, 5 * video + 5)
        ids = [case["in.vsm.query_ids"][n, words[n]].numpy() for n in own]
        return Queries(case.subtitles(video, "in.vsm.ids"), ids, [case["in.vsm.spans"][n].tolist() for n in own])

    losses = case.run(["span", "hinge"], "queries", draw)
    case.matches(case.outputs["temporal_encoder"], "out.vsm.frame_states", case.real)
    case.matches(case.outputs["cross_modal_encoder"], "out.vsm.query_states", words)
    case.matches(case.outputs["query_encoder"], "out.vsm.queries")
    own_frames = case.real.repeat_interleave(5, 0)[:, None].expand(-1, 2, -1)
    case.matches(case.outputs["span_head"][own_frames], "out.vsm.span_logits_no_padding", own_frames)
    case.matches(losses.by_group["span"][0], "loss.vsm.local_no_padding")

    queries, frames, has_queries = pool = [side[None] for side in losses.embeddings["hinge"]]
    scores = best_frame_cosine(queries.flatten(1, 2), frames)
    case.matches(scores[0], "out.vsm.similarity")
    case.network.config = replace(case.network.config, hard_negatives=3)
    for step, hard, suffix in (19999, None, ""), (20000, HardNegatives(3, 10, 0.1), "_hard"):
        video, query = ranking_hinges(scores.view(1, 6, 5, 6), has_queries.bool(), 0.1, hard)
        case.matches(video[0], f"loss.vsm.video{suffix}")
        case.matches(query[0], f"loss.vsm.query{suffix}")
        case.network.step = step
        torch.testing.assert_close(case.network.contrast("hinge", *pool), video + query)


def test_imported_weights_go_on_training_only_when_other_features_are_allowed(folder, tmp_path):
    vocabulary = tmp_path / "vocabulary"
    vocabulary.mkdir()
    (vocabulary / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nchop\nonion\n")
    (vocabulary / "config.json").write_text(json.dumps({"model_type": "bert"}))
    pipeline.import_checkpoint("hero", folder / "weights.safetensors", tmp_path / "model", tokenizer=str(vocabulary))
    shards = write_feature_shards(tmp_path / "shards", [16], extractor=Extractor("other", "synthetic", 24))
    settings = {"trainer.steps": 1, "trainer.workers": 0, "data.max_tokens": 18, "video.max_frames": 10}
    settings |= {"stages.all.tasks": {}, "wandb.mode": "disabled"}
    with pytest.raises(UserError, match="expects features from resnet152_slowfast"):
        pipeline.train("hero/tiny", shards, tmp_path / "run", settings, init=tmp_path / "model")
    settings["video.allow_other_extractor"] = True
    pipeline.train("hero/tiny", shards, tmp_path / "run", settings, init=tmp_path / "model")
    assert curve(tmp_path / "run")[0]["gradient_norm"] > 0


def test_the_authors_pickle_imports_alike(folder, imported, tmp_path):
    torch.save(load_file(folder / "weights.safetensors") | {"vocab_padded": True}, tmp_path / "hero-tv-ht100.pt")
    shutil.copy(folder / "config.json", tmp_path)
    pipeline.import_checkpoint("hero", tmp_path / "hero-tv-ht100.pt", tmp_path / "out")
    torch.testing.assert_close(pipeline.load(tmp_path / "out").weights, pipeline.load(imported).weights, rtol=0, atol=0)


def test_every_missing_and_unexpected_key_is_reported(folder, tmp_path, capfd):
    tensors = load_file(folder / "weights.safetensors")
    tensors["stray.weight"] = tensors.pop("video_ed_predictor.weight")
    del tensors["v_encoder.mask_embedding.weight"]
    save_file(tensors, tmp_path / "partial.safetensors")
    arguments = "import", "hero", tmp_path / "partial.safetensors", "--out", tmp_path / "out", "--heads", 4
    report = "Missing: v_encoder.mask_embedding.weight, video_ed_predictor.weight\nUnexpected: stray.weight"
    status, _, errors = cli(capfd, *arguments)
    assert status == 2 and report in errors and not (tmp_path / "out").exists()
    status, output, _ = cli(capfd, *arguments, "--allow_missing")
    assert status == 0 and report in output


def test_another_models_file_and_a_wrong_vocabulary_are_refused(folder, tmp_path):
    with pytest.raises(UserError, match="not a HERO checkpoint"):
        pipeline.import_checkpoint("hero", folder.parent / "univl" / "weights.safetensors", tmp_path / "out")
    shutil.copy(folder / "weights.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 100}))
    with pytest.raises(UserError, match=r"vocab_size 100.*208 words"):
        pipeline.import_checkpoint("hero", tmp_path / "weights.safetensors", tmp_path / "out")
