"""Every metric against cases worked out here, or against brute force."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider

from pipeline.tasks.common import ranking
from pipeline.tasks.common.ranking import Ranked, Standing, leaders
from pipeline.tasks.labels.classification import mean_average_precision
from pipeline.tasks.labels.localisation import assign_in_order
from pipeline.tasks.labels.regression import regression_scores
from pipeline.tasks.language.beam_search import BeamSearch
from pipeline.tasks.language.caption_metrics import best_constant, caption_scores, has_java, tokenised
from pipeline.tasks.language.consensus import Consensus, most_typical
from pipeline.tasks.language.writers import Decoding
from pipeline.tasks.search.moments import temporal_iou
from pipeline.tokenizer import TextTokenizer
from tests.support import lines

CPU = torch.device("cpu")
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
needs_java = pytest.mark.skipif(not has_java(), reason="needs Java")


def test_ranks_worked_out():
    # The right item ranks 1st, 3rd and 12th, and then ties with one other for 5th.
    scores = torch.arange(12.0, 0, -1).repeat(4, 1)
    scores[3, 5] = scores[3, 4]
    standing = Ranked.by_scores(scores, torch.tensor([0, 2, 11, 4])).of_clips
    assert standing.recalls() == pytest.approx({"R@1": 25, "R@5": 62.5, "R@10": 75, "MedR": 4.25})


@given(seeds)
def test_ties_score_the_mean_over_every_order_of_the_items(rng):
    scores, right = rng.integers(3, size=5), rng.permutation([True, *(rng.random(4) < 0.3)])
    orders = (sorted(order, key=lambda item: -scores[item]) for order in itertools.permutations(range(5)))
    ranks = np.array([1 + right[order].argmax() for order in orders])
    standing = Standing.of(torch.tensor(scores[None]).float(), torch.tensor(right[None]))
    assert [standing.hits(k).item() for k in range(1, 7)] == pytest.approx([(ranks <= k).mean() for k in range(1, 7)])
    assert standing.ranks().item() == pytest.approx(ranks.mean())


@given(seeds)
def test_tiles_rank_as_the_whole_matrix_does(rng):
    clip_of = torch.arange(11).repeat_interleave(torch.tensor(rng.integers(1, 4, 11)))
    queries, clips = (rng.integers(-1, 2, (count, 3)).astype(np.float32) for count in (len(clip_of), 11))
    queries[rng.integers(len(queries))] = np.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "_TILE", 4)
        tiled, leading = Ranked.by_embeddings([*queries], [*clips], clip_of, CPU), leaders([*queries], [*clips], 3, CPU)
    scores = torch.from_numpy(queries @ clips.T)
    torch.testing.assert_close(tiled, Ranked.by_scores(scores, clip_of))
    for row, found in zip(scores, leading.tolist(), strict=True):
        assert set(found) - {-1} == set((row > row.sort(descending=True).values[3]).nonzero()[:, 0].tolist())


def test_average_precision_worked_out():
    # Class 0 has its positives 1st and 3rd, class 1 has a constant score, and class 2 never occurs.
    beliefs = torch.tensor([[0.9, 0.5, 0.1], [0.8, 0.5, 0.2], [0.7, 0.5, 0.3], [0.1, 0.5, 0.4]])
    right = torch.tensor([[1, 0, 0], [0, 0, 0], [1, 0, 0], [0, 1, 0]]).bool()
    assert mean_average_precision(beliefs, right) == pytest.approx(100 * ((1 + 2 / 3) / 2 + 1 / 4) / 2)


def test_regression_scores_worked_out():
    scores = regression_scores(np.array([1.0, -1, 0, 2]), np.array([2.0, 1, -3, 0]))
    assert scores == pytest.approx({"MAE": 2, "correlation": 1 / 70**0.5, "sign_accuracy": 50})


def test_overlaps_worked_out():
    assert temporal_iou(np.array([[2.0, 6], [0, 4], [6, 9], [3, 4]]), (2, 6)) == pytest.approx([1, 1 / 3, 0, 1 / 4])


@given(seeds, st.integers(1, 7), st.integers(1, 4))
def test_steps_get_the_best_rising_rows(rng, rows, steps):
    scores = rng.normal(size=(rows, steps))
    orders = itertools.combinations if rows >= steps else itertools.combinations_with_replacement
    best = max(orders(range(rows), steps), key=lambda chosen: scores[chosen, range(steps)].sum())
    assert tuple(assign_in_order(scores)) == best


@given(seeds, st.sampled_from([0.0, 1.0]))
def test_a_beam_wide_enough_finds_the_best_caption(rng, penalty):
    text = TextTokenizer.counted(["a b"], 9)
    words = [number for number in range(text.size) if number not in text.special_ids]
    table = torch.tensor(2 * rng.normal(size=(3, text.size, text.size))).float().log_softmax(2)

    def merit(caption):
        ids = [text.cls_id, *caption, text.sep_id][:4]
        return sum(table[n, a, b] for n, (a, b) in enumerate(itertools.pairwise(ids))) / (len(ids) - 1) ** penalty

    best = max((caption for size in (1, 2, 3) for caption in itertools.product(words, repeat=size)), key=merit)
    decoding = Decoding(lambda ids, position: table[position, ids], [])
    assert BeamSearch(text, 100, 3, penalty).run(decoding, 2, CPU) == [list(best)] * 2


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_captions_are_sampled_as_often_as_the_model_says_and_alike_in_any_batch(temperature):
    text = TextTokenizer.counted(["a b"], 9)
    words = [number for number in range(text.size) if number not in text.special_ids]
    table = torch.randn(2, text.size, text.size, generator=torch.Generator().manual_seed(0))
    decoding, search = Decoding(lambda ids, position: table[position, ids], []), Consensus(text, 4000, 2, temperature)
    first, second = search.sample(decoding, 2, CPU)
    assert [first] == [second] == search.sample(decoding, 1, CPU)

    def odds(position, last, allowed):
        return zip(allowed, (table[position, last, allowed] / temperature).softmax(0).tolist(), strict=True)

    expected = {
        (one,) if two == text.sep_id else (one, two): p * q
        for one, p in odds(0, text.cls_id, words)
        for two, q in odds(1, one, [*words, text.sep_id])
    }
    found = Counter(map(tuple, first))
    assert set(found) <= set(expected)
    assert {caption: found[caption] / 4000 for caption in expected} == pytest.approx(expected, abs=0.02)


def test_the_consensus_is_the_caption_most_like_the_others_and_not_the_commonest():
    typical = [1, 2, 3, 4]
    assert most_typical([[9], [9], [1, 2, 3, 5], typical, [6, 2, 3, 4]]) == typical
    assert most_typical([[7]]) == [7]


def test_a_bonus_is_added_to_the_mean_agreement_of_the_leading_captions_alone():
    usual, rare, unjudged = [1, 2, 3, 4], [5, 6, 7, 8], [99]
    captions = [*[usual] * 3, rare, *([word] for word in range(10, 16)), unjudged]

    def favouring(caption, by):
        return most_typical(captions, lambda leaders: np.array([by * (one == caption) for one in leaders]))

    # The usual one equals 2 of the 10 others, and no other has anything in common with any.
    assert (favouring(rare, 0.19), favouring(rare, 0.21), favouring(unjudged, 9)) == (usual, rare, usual)


@given(seeds)
def test_no_reference_is_a_better_constant_than_the_one_found(rng):
    references = [[" ".join(rng.choice([*"abcdefgh"], rng.integers(1, 12))) for _ in range(2)] for _ in range(5)]

    def cider(text):
        return Cider().compute_score(dict(enumerate(references)), dict.fromkeys(range(5), [text]))[0]  # noqa: RUF024

    assert cider(best_constant(references)) == pytest.approx(max(cider(text) for some in references for text in some))


def caption_case(shared, name):
    folder = shared / "data" / "metrics" / name
    if name == "nlg_eval":
        captions, *references = ((folder / f"{part}.txt").read_text().splitlines() for part in ("hyp", "ref1", "ref2"))
        return captions, list(zip(*references, strict=True))
    references, captions = json.loads((folder / "tokenized.json").read_text()).values()
    return [captions[key][0] for key in references], list(references.values())


@pytest.mark.parametrize(
    ("name", "meteor"),
    [
        *((name, False) for name in ("nlg_eval", "youcook2", "msvd")),
        pytest.param("youcook2", True, marks=[needs_java, pytest.mark.slow]),
        *(pytest.param(name, True, marks=[needs_java, pytest.mark.acceptance]) for name in ("nlg_eval", "msvd")),
    ],
)
def test_caption_scores_are_the_expected_ones(shared, name, meteor):
    expected = json.loads((shared / "data" / "metrics" / "expected.json").read_text())[name]["scores"]
    expected = {key.replace("Bleu", "BLEU").replace("_", "-"): value for key, value in expected.items()}
    if not meteor:
        del expected["METEOR"]
    assert caption_scores(*caption_case(shared, name), meteor) == pytest.approx(expected, abs=1e-6)


@needs_java
def test_raw_captions_are_tokenised_as_expected_and_nearly_so_without_java(shared):
    folder, (_, references) = shared / "data" / "metrics" / "youcook2", caption_case(shared, "youcook2")
    raw = [row["descs"][0]["desc"] for row in lines(folder / "yc2c_val_release.jsonl")][: len(references)]
    expected = [some[0] for some in references][: len(raw)]
    assert len(raw) > 490 and tokenised(raw, java=True) == expected
    assert np.mean([a == b for a, b in zip(tokenised(raw, java=False), expected, strict=True)]) > 0.98
    awkward = ["Two\nlines\r\nhere.", "", "It's a dog\u2028too!"]
    assert tokenised(awkward, True) == tokenised(awkward, False) == ["two lines here", "", "it 's a dog too"]
