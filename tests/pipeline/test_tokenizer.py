"""Remembering each word's tokens must change no text's tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.tokenizer import TextTokenizer

PIECES = [
    "stir",
    "The",
    "onions",
    " ",
    "  ",
    "\t",
    "\n",
    "\u00a0",
    ",",
    "'s",
    "\u0301",
    "\u03a3",
    "\u5207",
    "[SEP]",
    "\0",
    "x" * 120,
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)


def check(tokenizer):
    @given(texts)
    def same_as_the_librarys(text):
        whole = tokenizer._tokenizer.encode(text, add_special_tokens=False).ids
        assert tokenizer.sentence(text, 12).tolist() == [tokenizer.cls_id, *whole[:10], tokenizer.sep_id]

    same_as_the_librarys()


def test_a_counted_vocabulary():
    tokenizer = TextTokenizer.counted(["stir the onion's \u5207 \u03c3 \u03c2, x"], 100)
    check(tokenizer)
    assert tokenizer._word_ids.cache_info().hits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base"])
def test_a_published_vocabulary(name):
    check(TextTokenizer.pretrained(name))
