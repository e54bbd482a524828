"""Corrupting a whole batch at once gives what corrupting each pair does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.objectives.corruption import DRAWS_A_TOKEN, Draws, lengths_of, mask_words, select_frames
from pipeline.tokenizer import TextTokenizer
from tests.compatibility.batches import leaves
from tests.every_model import Bench

TOKENIZER = TextTokenizer.counted(["stir the onions in a pan"], 100)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9), st.sampled_from([0, 0.15, 0.9, 1])), min_size=1))
def test_draws_are_used_as_a_generators_are(pairs):
    texts, rng = [100 + np.arange(tokens) for tokens, _, _ in pairs], np.random.default_rng(len(pairs))
    each = [
        (*mask_words(ids, rate, TOKENIZER, rng), select_frames(frames, 0.4, rng))
        for ids, (_, frames, rate) in zip(texts, pairs, strict=True)
    ]
    _, frames, rates = map(np.array, zip(*pairs, strict=True))
    counts = DRAWS_A_TOKEN * lengths_of(texts) + frames
    draws = Draws(np.random.default_rng(len(pairs)).random(counts.sum()), counts)
    words = draws.mask_words(np.concatenate(texts), lengths_of(texts), rates, TOKENIZER)
    for ours, theirs in zip((*words, draws.select_frames(frames, 0.4)), zip(*each, strict=True), strict=True):
        assert np.array_equal(ours, np.concatenate(theirs))


@pytest.mark.parametrize(
    ("model", "data", "objectives"),
    [
        ("univl", {"text_deletion_rate": 0.5}, None),
        ("univl", {}, ["mil_nce"]),
        ("vlm", {"clips_per_video": 5}, ["mtm"]),
    ],
)
def test_a_samples_pairs_are_those_of_its_batch_and_a_change_to_one_counts(features, model, data, objectives):
    bench = Bench.new(model, features)
    collator = bench.collator(objectives, **data)
    groups = bench.groups(collator, 4)[:3]
    at_once = collator.collate(groups)
    one_by_one = collator.collate([[list(sample) for sample in group] for group in groups])
    for (path, ours), (_, theirs) in zip(leaves(at_once, {}), leaves(one_by_one, {}), strict=True):
        assert np.array_equal(ours, theirs) and getattr(ours, "dtype", None) == getattr(theirs, "dtype", None), path
    (first := groups[0][0][0].video)[:] = 7
    changed = collator.collate(groups).video
    assert (changed[: len(first)] == 7).all() and torch.equal(changed[len(first) :], at_once.video[len(first) :])
