import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.models.common.sampling import sample_features
from pipeline.models.videobert.batch import OWN_FRAME
from pipeline.models.videobert.network import VideoBERT
from pipeline.models.videobert.tree import WordTree
from tests.every_model import Bench, learned, outputs_of
from tests.support import cli, curve, write_feature_shards

OBJECTIVES = ("mlm", "mfm_ce", "match")
MORE = {"word_mask_rate": 0.5, "frame_mask_rate": 0.5}


@pytest.fixture(scope="module")
def bench(features):
    return Bench.new("videobert", features)


def bert(network, lead, rest):
    """The states of one sequence whose `rest` has type 1."""
    ids, encoder = torch.tensor([*lead, *rest]), network.text_encoder
    types = (torch.arange(len(ids)) >= len(lead)).long()
    embedded = encoder.placement(encoder.words(ids), torch.arange(len(ids)), types)
    return encoder.encoder(embedded, AttentionMask.full(Packing.of([len(ids)])))


def test_each_regimes_loss_is_its_formula(bench):
    network, collator = bench.saved.build(), bench.collator(**MORE, same_video_rate=1, merge_rate=0)
    (samples,) = bench.groups(collator, 60)
    samples = [s for s in samples if s.mismatch is None or s.other_time is not None]
    expected = {name: [] for name in OBJECTIVES}
    assert any((s.visual_ids < OWN_FRAME).any() for s in samples) and any(s.mismatch for s in samples)
    for s in samples:
        (cls, *_, sep), clean = s.ids, network.visual_ids(torch.from_numpy(s.video)).tolist()
        visual = [
            own if shown == OWN_FRAME else shown if shown >= 0 else network.first_visual_word - 3 - shown
            for own, shown in zip(clean, s.visual_ids, strict=True)
        ]
        words = network.word_head(bert(network, s.masked_ids, [])).log_softmax(1)
        expected["mlm"] += [-words[i, s.ids[i]] for i in np.flatnonzero(s.selected_words)]
        frames = network.word_head(bert(network, [cls], [*visual, sep])).log_softmax(1)
        expected["mfm_ce"] += [-frames[1 + i, clean[i]] for i in np.flatnonzero(s.selected_frames)]
        text = s.masked_ids if s.mismatch is None else s.other_time
        both = bert(network, [*text[:-1], network.separator], [*visual, sep])
        expected["match"].append(-network.match_head(both[0]).log_softmax(0)[int(s.mismatch is None)])
    losses = network(collator.collate([samples]), OBJECTIVES).by_group
    torch.testing.assert_close(losses, {name: torch.stack(terms).mean()[None] for name, terms in expected.items()})


def test_retrieval_reads_the_same_sequence_as_training(bench):
    network, samples = bench.saved.build(), bench.groups(bench.collator(), 3)[0]
    scores = network.score_pairs([s.ids for s in samples], [s.video for s in samples])
    for row, text in enumerate(samples):
        for column, clip in enumerate(samples):
            visual = network.visual_ids(torch.from_numpy(clip.video)).tolist()
            logits = network.match_head(bert(network, [*text.ids[:-1], network.separator], [*visual, text.ids[-1]])[0])
            torch.testing.assert_close(scores[row, column], logits[1] - logits[0], rtol=0, atol=1e-6)


def test_a_masked_frame_cannot_leak_into_its_prediction(bench):
    network, collator = bench.saved.build(), bench.collator(**MORE)
    (samples,) = bench.groups(collator, 12)[:1]
    batch, replaced = collator.collate([samples]), np.concatenate([s.visual_ids != OWN_FRAME for s in samples])

    def predictions(negated):
        changed = replace(batch, video=torch.where(torch.tensor(negated)[:, None], -batch.video, batch.video))
        return outputs_of(network.word_head, lambda: network(changed, ["mfm_ce"]))[0]

    clean, hidden_changed, others_changed = map(predictions, (replaced & False, replaced, ~replaced))
    assert torch.equal(clean, hidden_changed) and not torch.equal(clean, others_changed)


def test_the_tree_finds_clusters_within_clusters():
    torch.manual_seed(0)
    centres = (100 * torch.randn(3, 1, 8) + 5 * torch.randn(3, 3, 8)).flatten(0, 1)
    truth = torch.randint(9, (900,))
    points, tree = centres[truth] + 0.05 * torch.randn(900, 8), WordTree(2, 3, 8)
    tree.fit(points, seed=0)
    words = tree(points)
    assert len(set(zip(truth.tolist(), words.tolist(), strict=True))) == len(words.unique()) == 9
    assert len(set(zip((truth // 3).tolist(), (words // 3).tolist(), strict=True))) == 3
    torch.testing.assert_close(tree.leaves()[words], centres[truth], rtol=0, atol=0.05)


def test_a_tree_with_more_words_than_features_keeps_them_apart():
    points, tree = torch.eye(3), WordTree(3, 4, 3)
    tree.fit(points, seed=0)
    assert torch.equal(tree.leaves()[tree(points)], points) and tree.centroids.isfinite().all()


def test_the_fit_holds_no_more_rows_than_allowed(bench):
    assert 50 < len(sample_features(bench.recipe, bench.shards, None, 100)) <= 100


def test_the_command_writes_the_words_that_a_run_would_fit_and_they_suit_only_their_extractor(
    bench, features, tmp_path, capfd
):
    path = tmp_path / "words.safetensors"
    status, output, _ = cli(capfd, "vocabulary", "videobert/tiny", "--shards", features, "--out", path)
    assert status == 0 and "216 visual words" in output
    named = {"model.visual_vocabulary": str(path)}
    torch.testing.assert_close(Bench.new("videobert", features, named).saved.weights, bench.saved.weights)
    other = write_feature_shards(tmp_path / "other", [4], extractor=Extractor("another", "synthetic", 12))
    with pytest.raises(UserError, match=r"was fitted to toy.*would read another"):
        Bench.new("videobert", other, named)
    with pytest.raises(UserError, match="tree_levels"):
        Bench.new("videobert", features, named | {"model.tree_levels": 2})
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="cannot read visual words"):
        Bench.new("videobert", features, named)


def test_the_paper_recipe_has_the_derived_size():
    with torch.device("meta"):
        network = VideoBERT(pipeline.load_recipe("videobert/paper").model, 30522, 1024)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(357e6, rel=0.03)


@pytest.mark.acceptance
def test_the_paper_recipe_takes_a_real_step(tmp_path):
    shards = write_feature_shards(tmp_path / "shards", [2], extractor=Extractor("s3d", "synthetic", 1024, window=30))
    small = {"stages.all.global_batch_size": 2, "stages.all.group_size": 2, "trainer.steps": 1, "trainer.workers": 0}
    pipeline.train("videobert/paper", shards, tmp_path / "run", small)
    assert 0 < curve(tmp_path / "run")[0]["gradient_norm"] < math.inf


@pytest.mark.acceptance
def test_the_tiny_recipe_learns_to_match(demo_folder):
    _, held_out, _ = learned("videobert", demo_folder)
    network, collator = held_out.saved.build(), held_out.collator(["match"])
    batch = collator.collate([held_out.groups(collator, 100, seed)[0] for seed in range(3)])
    logits = outputs_of(network.match_head, lambda: network(batch, ["match"]))[0]
    accuracy = (logits.argmax(1) == batch.matches.labels).float().mean()
    print(f"matching {accuracy:.2f}")
    assert accuracy > 0.7


def test_a_flat_tree_gives_the_nearest_centroid_in_any_precision():
    torch.manual_seed(0)
    points, tree = 50 + torch.randn(400, 8), WordTree(1, 40, 8)
    tree.fit(points[:200], seed=0)
    with torch.autocast("cpu", torch.bfloat16):
        words = tree(points)
    assert torch.equal(words, (points[:, None] - tree.leaves()).square().sum(2).argmin(1))


def test_centroids_wider_than_the_model_keep_their_distances_if_they_can(bench):
    torch.manual_seed(0)
    network = VideoBERT(bench.recipe.model, 50, 3 * (width := bench.recipe.model.width))
    leaves = network.memory.leaves()
    leaves.copy_(torch.randn(len(leaves), width) @ torch.randn(width, 3 * width))
    network.start_from_centroids()
    ratios = torch.pdist(network.word_table()[network.first_visual_word :].detach()) / torch.pdist(leaves)
    assert ratios.max() < 1.001 * ratios.min()
