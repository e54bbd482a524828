import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.objectives.corruption import SEGMENT_ORDERS, draw_mismatch, mask_words, mismatched_texts, shuffle_sentence
from pipeline.objectives.matching import bag_mil_nce, mil_nce
from pipeline.tokenizer import TextTokenizer


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 4))
def test_mil_nce_equals_its_formula(groups, bags, pairs):
    torch.manual_seed(0)
    texts, videos = torch.randn(2, groups, bags, pairs, 5)
    for t, v, loss in zip(texts, videos, bag_mil_nce(texts, videos), strict=True):
        total = 0
        for bag in range(bags):
            clip, caption = v[bag, pairs // 2], t[bag, pairs // 2]
            candidates = [clip @ other for other in t.flatten(0, 1)]
            candidates += [caption @ v[other, k] for other in range(bags) for k in range(pairs) if other != bag]
            total += torch.stack(candidates).logsumexp(0) - (t[bag] @ clip).logsumexp(0)
        assert loss.item() == pytest.approx(total.item() / bags, abs=1e-5)


def test_word_masking_has_berts_proportions_and_spares_the_ends():
    tokenizer, rng = TextTokenizer.counted([" ".join(map(str, range(3000)))], 3000), np.random.default_rng(0)
    ids = np.full(100_000, 77)
    masked, selected = mask_words(ids, 0.15, tokenizer, rng)
    assert (masked[~selected] == 77).all() and selected.mean() == pytest.approx(0.15, abs=0.005)
    shares = [(masked[selected] == token).mean() for token in (tokenizer.mask_id, 77)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.01)
    assert mask_words(ids[:4], 1, tokenizer, rng)[1].tolist() == [False, True, True, False]


def test_mil_nce_is_its_formula_and_absent_candidates_count_for_nothing():
    torch.manual_seed(0)
    videos, texts = torch.randn(4, 5, requires_grad=True), torch.randn(4, 3, 5)
    present = torch.tensor([[1, 1, 1], [1, 0, 1], [0, 0, 0], [0, 1, 0]]).bool()
    terms = []
    for i in (0, 1, 3):
        own = texts[i][present[i]]
        everything = torch.cat([texts[present] @ videos[i], (videos @ own.T).flatten()])
        terms.append(everything.logsumexp(0) - (own @ videos[i]).logsumexp(0))
    loss = mil_nce(videos[None], texts[None], present[None])[0]
    torch.testing.assert_close(loss, torch.stack(terms).mean())
    nothing = mil_nce(videos[None], texts[None], torch.zeros_like(present)[None])[0]
    (loss + nothing).backward()
    assert nothing == 0 and videos.grad.isfinite().all()


@given(st.integers(2, 12), st.integers(0, 999))
def test_a_shuffled_sentence_is_three_segments_in_the_order_that_its_label_names(tokens, seed):
    order, label = shuffle_sentence(tokens, 1, np.random.default_rng(seed))
    words = list(range(1, tokens - 1))
    if tokens < 5:
        assert label is None and order.tolist() == list(range(tokens))
        return
    cuts = [(words[:a], words[a:b], words[b:]) for a, b in itertools.combinations(range(1, len(words)), 2)]
    assert order.tolist() in [
        [0, *(w for part in SEGMENT_ORDERS[label] for w in cut[part]), tokens - 1] for cut in cuts
    ]


@given(st.lists(st.sampled_from("abc"), min_size=6, max_size=6), st.integers(0, 999))
def test_a_mismatched_text_is_of_another_video_in_the_same_group(videos, seed):
    rng = np.random.default_rng(seed)
    draws = [draw_mismatch(0.5, rng) for _ in videos]
    for own, other in enumerate(mismatched_texts(draws, videos, groups=2)):
        possible = draws[own] is not None and len(set(videos[own // 3 * 3 :][:3])) > 1
        assert other // 3 == own // 3 and (videos[other] != videos[own] if possible else other == own)
