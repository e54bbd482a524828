import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.objectives.corruption import mask_words
from pipeline.objectives.matching import bag_mil_nce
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
