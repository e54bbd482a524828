"""What sets HERO apart. Its numbers are checked against the authors' in test_hero_reference.py."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from datamodules import Caption, Record, UserError
from datamodules.batches.clip_readers import FeatureReader, RowGrid
from datamodules.core.errors import BadSample
from datamodules.shards.format.manifest import Extractor
from pipeline import load_recipe, train
from pipeline.core.devices import seeded
from pipeline.layers.pretrained import TextWeights, text_encoder_keys
from pipeline.models.common.pairs import Pairs
from pipeline.models.hero.architecture import HEROArchitecture
from pipeline.models.hero.batch import HEROCollator
from pipeline.models.hero.config import HEROConfig, HEROData
from pipeline.models.hero.network import HERO
from pipeline.models.hero.subtitles import Cue, draw_cues
from pipeline.objectives.hinge import HardNegatives, best_frame_cosine, ranking_hinges
from pipeline.tokenizer import TextTokenizer
from tests.every_model import learned, outputs_of
from tests.support import WORDS, curve, write_feature_shards

CONFIG = HEROConfig(width=16, heads=2, feedforward_width=24, text_layers=2, temporal_layers=1)
TOKENIZER = TextTokenizer.counted(WORDS, 100)
GRID = RowGrid(1, 10)
CUES = [
    Cue(["chop the onion"], np.array([0, 1, 2])),
    Cue(["stir it"], np.array([], dtype=int)),
    Cue(["add salt", "pour salt slowly"], np.array([4])),
    Cue(["mix well now"], np.array([5, 6])),
]


@pytest.fixture(scope="module")
def network():
    with seeded(0), torch.no_grad():
        network = HERO(CONFIG, TOKENIZER.size, 12).eval()
        for parameter in network.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))  # So that every input matters.
    return network


def collator(*objectives, **data):
    return HEROCollator(HEROData(**data), TOKENIZER, FeatureReader(GRID, "toy", 1), objectives, CONFIG)


def video(frames=7, seed=0):
    return np.random.default_rng(seed).normal(size=(frames, 12)).astype(np.float32)


def batch_of(collator, cues=CUES, features=None, seed=0):
    features = video() if features is None else features
    return collator.collate([[collator.corrupt(features, cues, np.random.default_rng(seed))]])


def output_of(module, network, batch, objectives):
    return outputs_of(module, lambda: network(batch, objectives))[0]


def cues_of(captions, duration, grid=GRID, seconds=150, seed=0):
    span, cues = draw_cues(Record("v", tuple(captions), duration=duration), grid, seconds, np.random.default_rng(seed))
    return span, [(cue.wordings, cue.frames.tolist()) for cue in cues]


def test_a_frame_belongs_to_the_subtitle_of_highest_iou_or_to_none():
    captions = [Caption("long", 0, 3), Caption("short", 1.1, 2), Caption("blip", 2.4, 2.5), Caption("end", 4, 6)]
    _, cues = cues_of([Caption("of it all"), *captions, Caption("the end", 4, 6)], 6)
    assert cues == [(["long"], [0, 2]), (["short"], [1]), (["blip"], []), (["end", "the end"], [4, 5])]


def test_untimed_captions_are_wordings_of_one_subtitle_over_the_whole_video():
    assert cues_of([Caption("a"), Caption("b")], 400, RowGrid(1, 4, True)) == ((0, 400), [(["a", "b"], [0, 1, 2, 3])])


def test_a_long_video_gives_clips_around_any_of_its_captions():
    captions = [Caption(str(start), start, start + 2) for start in (0, 200, 398)]
    seen = set()
    for seed in range(30):
        span, ((wordings, frames),) = cues_of(captions, 400, seed=seed)
        times = GRID.rows(span, 400)[frames] - int(wordings[0])
        assert span[1] - span[0] == pytest.approx(10) and len(times) and set(times) <= {0, 1}
        seen.add(wordings[0])
    assert len(seen) == 3


def test_a_clip_whose_subtitles_own_no_frame_is_one_subtitle_without_words():
    assert cues_of([Caption("late", 7, 9)], 2)[1] == [([""], [0, 1])]
    with pytest.raises(BadSample, match="no captions"):
        cues_of([], 2)


def test_a_subtitle_reaches_other_frames_only_through_the_temporal_encoder(network):
    reworded = [CUES[0]._replace(wordings=["pour the water"]), *CUES[1:]]
    batches = [batch_of(collator("fom", frame_shuffle_rate=0), cues) for cues in (CUES, reworded)]
    fused = [network.fuse(batch.order.subtitles, batch.video) for batch in batches]
    states = [network.temporal_encoder(one, batches[0].timeline) for one in fused]
    assert ((fused[0] - fused[1]).abs().amax(1) > 1e-5).tolist() == [True] * 3 + [False] * 4
    assert ((states[0] - states[1]).abs().amax(1) > 1e-5).all()
    torch.testing.assert_close(fused[0][3], network.frame_residual(batches[0].video)[3])


def test_each_subtitle_has_a_masked_word_that_the_model_cannot_see(network):
    words = collator("mlm", word_mask_rate=0)
    other_first_words = [cue._replace(wordings=[f"pan {w.partition(' ')[2]}" for w in cue.wordings]) for cue in CUES]
    first, second = batch_of(words), batch_of(words, other_first_words)
    assert len(first.words.targets) == 4 and (first.words.targets.labels != second.words.targets.labels).all()
    assert torch.equal(*(output_of(network.word_head, network, batch, ["mlm"]) for batch in (first, second)))


def test_a_hidden_frame_reaches_neither_path(network):
    frames, changed = collator("mfm_nce", frame_mask_rate=0.5), video()
    hidden = batch_of(frames).frames.hidden[:, 0].numpy()
    changed[hidden] = video(seed=1)[hidden]
    batches = [batch_of(frames, features=features) for features in (video(), changed)]
    assert 1 < hidden.sum() < 7
    assert torch.equal(*(output_of(network.frame_head, network, batch, ["mfm_nce"]) for batch in batches))


def test_the_positions_within_a_lone_subtitle_do_not_give_away_the_order(network):
    """Shuffled frames must look just like a video that was shot in that order."""
    cues = [Cue(["chop the onion"], np.arange(7))]
    shuffled = batch_of(collator("fom", frame_shuffle_rate=1), cues)
    order = shuffled.order.targets.labels.numpy()
    shot_so = batch_of(collator("fom", frame_shuffle_rate=0), cues, video()[order])
    assert (order != np.arange(7)).sum() > 3
    states = [output_of(network.temporal_encoder, network, batch, ["fom"]) for batch in (shuffled, shot_so)]
    torch.testing.assert_close(*states)


def test_no_wording_of_a_query_stays_among_the_subtitles():
    cues = [*CUES, Cue(["chop the onion"], np.array([3]))]
    left = {
        "chop the onion": ([False, True, True, False], {(0, 2), (3, 4)}),
        "add salt": ([True, False, True, True], {(4, 5)}),
        "pour salt slowly": ([True, False, True, True], {(4, 5)}),
        "mix well now": ([True, True, False, True], {(5, 6)}),
    }
    seen = set()
    for seed in range(30):
        drawn = collator("hinge", queries=1).corrupt(video(), cues, np.random.default_rng(seed)).queries
        seen.add(text := TOKENIZER.decode(drawn.ids[0]))
        assert [len(subtitle.ids) > 1 for subtitle in drawn.subtitles] == left[text][0]
        assert drawn.spans[0] in left[text][1] and drawn.ids[0][0] == TOKENIZER.cls_id
        assert {subtitle.ids[0] for subtitle in drawn.subtitles} == {TOKENIZER.sep_id}
    assert seen == left.keys()


def test_a_clip_with_few_subtitles_repeats_its_last_query():
    view = batch_of(collator("span", queries=5), [CUES[0], Cue(["stir it"], np.array([6]))]).matching
    assert view.query_rows.tolist() == [[0, 1, 1, 1, 1]]
    assert (view.starts.labels.tolist(), view.ends.labels.tolist()) == ([0, 6, 6, 6, 6], [2, 6, 6, 6, 6])


def test_retrieval_scores_what_the_hinge_trains(network):
    matching, texts, clips = collator("hinge", queries=1), ["chop the onion", "stir"], [video(7), video(2, seed=1)]
    rng = np.random.default_rng(0)
    samples = [matching.corrupt(c, [Cue([t], np.arange(len(c)))], rng) for t, c in zip(texts, clips, strict=True)]
    queries, frames, _ = network(matching.collate([samples]), ["hinge"]).embeddings["hinge"]
    scores = network.score_pairs([TOKENIZER.sentence(text, 62) for text in texts], clips)
    for text, clip in itertools.product(range(2), repeat=2):
        best = F.cosine_similarity(queries[text], frames[clip, : len(clips[clip])]).max()
        torch.testing.assert_close(scores[text, clip], best)
    torch.testing.assert_close(scores, best_frame_cosine(queries[:, 0], frames))


@pytest.mark.parametrize("hard", [None, HardNegatives(2, 10, 0.1), HardNegatives(50, 10, 0.1)])
def test_the_hinges_equal_their_formula_when_a_video_has_no_queries(hard):
    scores, asking = torch.rand(2, 4, 3, 4, generator=torch.Generator().manual_seed(0)), [[0, 1, 2, 3], [0, 2, 3]]
    ours = ranking_hinges(scores, torch.tensor([[v in pool for v in range(4)] for pool in asking]), 0.3, hard)
    for pool, videos in enumerate(asking):
        terms = [], []
        for own, query in itertools.product(videos, range(3)):
            other_videos = [scores[pool, own, query, v] for v in range(4) if v != own]
            other_queries = [scores[pool, v, q, own] for v in videos if v != own for q in range(3)]
            for side, negatives in zip(terms, (other_videos, other_queries), strict=True):
                for rank, negative in enumerate(sorted(negatives, reverse=True)):
                    weight = 1 if hard is None else 10 if rank < hard.number else 0.1
                    side.append(weight * max(0, 0.3 + float(negative - scores[pool, own, query, own])))
        assert [float(loss[pool]) for loss in ours] == pytest.approx([np.mean(side) for side in terms], rel=1e-5)


def test_one_frame_without_words_gives_finite_losses_and_nothing_to_match(network):
    batch = batch_of(collator(*HEROArchitecture.objectives), [Cue([""], np.array([0]))], video(1))
    losses = network(batch, HEROArchitecture.objectives)
    hinge = network.contrast("hinge", *(side[None] for side in losses.embeddings["hinge"]))
    assert hinge == losses.by_group["span"] == losses.by_group["mlm"] == 0
    total = hinge + sum(losses.by_group.values())
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(total, list(network.parameters())))


def test_objectives_in_one_call_give_what_each_gives_alone(network):
    every = collator(*HEROArchitecture.objectives, frame_shuffle_rate=0.5)
    sample = every.corrupt(video(), CUES, np.random.default_rng(0))
    together = network(every.collate([[sample]]), HEROArchitecture.objectives).by_group
    views = {"mlm": "words", "mfm_nce": "frames", "mfm_regression": "frames", "fom": "order", "span": "queries"}
    for objective, view in views.items():
        only = replace(sample, **{other: None for other in views.values() if other != view})
        torch.testing.assert_close(
            network(every.collate([[only]]), [objective]).by_group, {objective: together[objective]}
        )


def test_pairs_that_share_texts_and_clips_are_encoded_as_each_is_alone(network):
    texts, clips = [TOKENIZER.sentence(text, 9) for text in ("chop it", "add the salt")], [video(5), video(2), video(3)]
    members = np.array([1, 0, 1]), np.array([2, 1, 1])
    together = network.encode_pairs(Pairs.of(texts, [5, 2, 3], members), torch.from_numpy(np.concatenate(clips)))
    alone = [
        network.encode_pairs(Pairs.of([texts[text]], [len(clips[clip])]), torch.from_numpy(clips[clip]))
        for text, clip in zip(*members, strict=True)
    ]
    torch.testing.assert_close(list(together), [torch.cat(states) for states in zip(*alone, strict=True)])


def test_the_cross_modal_encoder_starts_from_every_other_layer():
    source = HERO(replace(CONFIG, text_layers=4), 30, 12).cross_modal_encoder
    tensors = {
        name: part
        for ours, theirs in text_encoder_keys("", "", 4).items()
        for name, part in zip(theirs, source.state_dict()[ours].chunk(len(theirs)), strict=True)
    }
    network = HERO(CONFIG, 30, 12)
    network.load_text_weights(TextWeights("four layers", {}, 4, tensors))
    for ours, theirs in zip(network.cross_modal_encoder.encoder.layers, source.encoder.layers[1::2], strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    with pytest.raises(UserError, match=r"--model\.text_layers 4"):
        HERO(replace(CONFIG, text_layers=6), 30, 12).load_text_weights(TextWeights("four layers", {}, 4, tensors))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"video.max_frames": 17}, "--video.max_frames 16"),
        ({"model.order_classes": 8}, "--video.max_frames 8"),
        ({"model.query_positions": 20}, "--data.max_tokens 20"),
        ({"model.span_kernel": 4}, "must be odd"),
        ({"model.margin": -1}, "model.margin is -1"),
        ({"data.queries": 0}, "data.queries is 0"),
        ({"data.frame_shuffle_rate": 2}, "between 0 and 1"),
    ],
)
def test_impossible_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_recipe("hero/tiny", overrides)


def test_the_paper_recipe_has_the_published_size_and_task_mix():
    recipe = load_recipe("hero/paper")
    with torch.device("meta"):
        network = HERO(recipe.model, 50265, recipe.video.feature_width)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(121e6, rel=0.015)
    drawn = Counter("+".join(recipe.stages["pretraining"].weights_at(0, step)) for step in range(3500))
    shares = {"mlm": 2, "mfm_nce": 2, "fom": 1, "hinge": 1.6, "hinge+span": 0.4}
    assert {task: count / 500 for task, count in drawn.items()} == pytest.approx(shares, abs=0.15)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_paper_recipe_takes_a_real_step(tmp_path):
    shards = write_feature_shards(tmp_path / "shards", [2], extractor=Extractor("synthetic", "synthetic", 4352))
    small_batch = {"stages.all.global_batch_size": 2, "stages.all.group_size": 2, "stages.all.tasks": {}}
    train("hero/paper", shards, tmp_path / "run", small_batch | {"trainer.steps": 1, "trainer.workers": 0})
    (row,) = curve(tmp_path / "run")
    assert {key for key in row if "/" in key} == {f"loss/{name}" for name in ("mlm", "mfm_nce", "fom", "hinge", "span")}
    assert 0 < row["loss"] < math.inf and 0 < row["gradient_norm"] < math.inf


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_the_tiny_recipe_puts_moved_frames_back_in_order(demo_folder):
    _, held_out, _ = learned("hero", demo_folder)
    network, shuffling = held_out.saved.build(), held_out.collator(("fom",))
    batch = shuffling.collate(held_out.groups(shuffling, 4))
    guesses, targets = output_of(network.order_head, network, batch, ["fom"]).argmax(1), batch.order.targets
    slots = targets.select(batch.timeline.queries.position)
    moved = slots != targets.labels
    right = (guesses == targets.labels)[moved].float().mean()
    # The best guess that ignores content: each slot's commonest label, counted on these very clips.
    blind = (
        sum(targets.labels[moved & (slots == slot)].bincount().max() for slot in slots[moved].unique()) / moved.sum()
    )
    print(f"frame order: {right:.3f} of {moved.sum()} moved frames, against {blind:.3f}")
    assert moved.sum() > 200 and right > blind + 0.3
