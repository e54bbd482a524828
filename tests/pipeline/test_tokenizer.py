"""Remembering each word's tokens must change no text's tokens."""

import json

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
        assert tokenizer.count(text) == len(whole)

    same_as_the_librarys()


def test_a_counted_vocabulary():
    tokenizer = TextTokenizer.counted(["stir the onion's \u5207 \u03c3 \u03c2, x"], 100)
    check(tokenizer)
    assert tokenizer._words.spell.cache_info().hits


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_word_in_the_vocabulary_is_still_normalised_split_and_limited(lowercase):
    definition = json.loads(TextTokenizer.counted(["stir the onions , ' s x"], 100).definition)
    definition["normalizer"]["lowercase"], vocabulary = lowercase, definition["model"]["vocab"]
    words = ["The", "'s", "x" * 120, "\u03a3", "caf\u00e9"]
    vocabulary |= {word: number for number, word in enumerate(words, len(vocabulary))}
    tokenizer = TextTokenizer(json.dumps(definition))
    text = " ".join([*words, *["stir"] * 9])
    assert tokenizer.sentence(text, 99)[1:-1].tolist() == tokenizer._tokenizer.encode(text).ids
    check(tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base"])
def test_a_published_vocabulary(name):
    check(TextTokenizer.pretrained(name))
