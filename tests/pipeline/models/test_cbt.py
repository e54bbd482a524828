import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import Record, UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.models.cbt.network import CBT
from pipeline.models.common.pairs import Pairs
from tests.every_model import SHORT, Bench, ShortRun, outputs_of
from tests.support import curve, saved_tensors, write_feature_shards


@pytest.fixture(scope="module")
def bench(features):
    bench = Bench.new("cbt", features)
    for name, weight in bench.saved.weights.items():  # Fresh weights score all pairs almost alike.
        weight *= 8 if name.startswith(("pair_scorer", "cross_encoder")) and weight.ndim > 1 else 1
    return bench


def test_each_loss_is_its_formula_and_a_video_without_captions_trains_only_the_visual_one(bench):
    network, collator = bench.saved.build(), bench.collator()
    silent = bench.shards[9]
    silent.record = Record("v9", duration=silent.record.duration)
    samples = [*bench.groups(collator, 4)[0], collator.sample(silent, np.random.default_rng(0))]
    losses = network(collator.collate([samples]), ["mfm_nce", "align"]).by_group

    everything, visual, rows, first = torch.from_numpy(np.concatenate([s.video for s in samples])).float(), [], [], 0
    for sample in samples:
        shown = torch.from_numpy(sample.video * ~sample.masked_frames[:, None]).float()
        states = network.video_encoder(shown, Pairs.of([sample.ids], [len(shown)]).frames)
        assert sample.masked_frames.sum() == math.ceil(len(shown) / 8)
        for i in np.flatnonzero(sample.masked_frames):
            visual.append(-(everything @ network.frame_head(states[i])).log_softmax(0)[first + i])
        first += len(shown)
        summaries = [network.encode_pairs(Pairs.of([text.ids], [len(shown)]), shown).summary for text in samples[:4]]
        rows.append(network.pair_scorer(torch.cat(summaries))[:, 0])
    scores = torch.stack(rows[:4])
    assert not torch.allclose(scores.log_softmax(1).trace(), scores.log_softmax(0).trace(), atol=1e-3)
    torch.testing.assert_close(losses["mfm_nce"][0], torch.stack(visual).mean())
    torch.testing.assert_close(losses["align"][0], -scores.log_softmax(1).diagonal().mean())


def test_a_masked_frame_cannot_leak_into_its_prediction(bench):
    network, collator = bench.saved.build(), bench.collator()
    batch = collator.collate(bench.groups(collator, 4)[:1])
    clean, hidden_changed, others_changed = (
        outputs_of(network.frame_head, lambda v=batch.video + changed: network(replace(batch, video=v), ["mfm_nce"]))[0]
        for changed in (0, batch.pairs.hidden, ~batch.pairs.hidden)
    )
    assert torch.equal(clean, hidden_changed) and not torch.equal(clean, others_changed)


def test_rotation_predicts_the_quarter_turns_of_one_row(narrated):
    bench = Bench.new("cbt", narrated)
    network, collator = bench.saved.build(), bench.collator(("rotation",))
    (samples,) = bench.groups(collator, 12)
    assert len({s.quarter_turns for s in samples}) > 2
    terms = []
    for sample in samples:
        (upright,) = torch.from_numpy(sample.video)
        logits = network.rotation_head(network.backbone(upright.rot90(sample.quarter_turns, (1, 2))[None]))[0]
        terms.append(-logits.log_softmax(0)[sample.quarter_turns])
    loss = network(collator.collate([samples]), ["rotation"]).by_group["rotation"][0]
    torch.testing.assert_close(loss, torch.stack(terms).mean())


def test_the_curriculum_trains_the_whole_s3d_then_its_last_block_then_none_of_it(narrated, tmp_path):
    sizes = {"text_weights": None, "width": 16, "heads": 2, "feedforward_width": 16, "text_layers": 1}
    settings = {f"model.{key}": value for key, value in sizes.items()} | {
        "video.size": 32,
        "video.window": 8,
        "video.max_frames": 2,
        "trainer.steps": 3,
        "stages.all.global_batch_size": 2,
    }
    pipeline.train("cbt/curriculum", narrated, tmp_path, SHORT | settings)
    assert all(0 < row["gradient_norm"] < math.inf for row in curve(tmp_path))
    blocks = [
        {key.split(".")[3] for key in saved_tensors(tmp_path, step) if key.startswith("exp_avg/backbone.")}
        for step in (1, 2, 3)
    ]
    assert len(blocks[0]) > 10 and blocks[1:] == [{"15"}, set()]
    means = [tensor for key, tensor in saved_tensors(tmp_path).items() if key.endswith("running_mean")]
    assert means and all(mean.any() for mean in means)


def test_rotation_is_refused_on_stored_features(features, tmp_path):
    with pytest.raises(UserError, match="rotation trains the backbone on frames"):
        ShortRun("cbt", features, tmp_path, {"stages.all.objectives.rotation": 1})()


def test_the_paper_recipe_has_the_derived_size():
    with torch.device("meta"):
        network = CBT(pipeline.load_recipe("cbt/paper").model, 30522, 1024)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(133e6, rel=0.03)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step_with_bert_frozen(tmp_path):
    shards = write_feature_shards(tmp_path / "shards", [2], extractor=Extractor("s3d", "synthetic", 1024, window=30))
    small = {"stages.all.global_batch_size": 2, "stages.all.group_size": 2, "trainer.steps": 1, "trainer.workers": 0}
    pipeline.train("cbt/paper", shards, tmp_path / "run", small)
    assert 0 < curve(tmp_path / "run")[0]["gradient_norm"] < math.inf
    assert not [key for key in saved_tensors(tmp_path / "run") if key.startswith("exp_avg/text_encoder")]
