"""Text to token ids, with a vocabulary from a pre-trained model or counted from the shards."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from pipeline.layers.pretrained import from_hub

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_REMEMBERED_WORDS = 2**15
_LONGEST_MEAN_WORD = 16
"""Longer ones, as in writing without spaces, seldom come again."""
_ID_BYTES = 8
_LONGEST_WORD = 400
"""Thai and its like have spaces only between sentences."""
_UNSPACED = "\u3001-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0002ffff"
"""Chinese and Japanese, with their punctuation."""
_SPACE_BY_UNSPACED = re.compile(f"(?<=[{_UNSPACED}]) | (?=[{_UNSPACED}])")
_MARK_AFTER_UNSPACED = re.compile(f"(?<=[{_UNSPACED}])[,!?;:]")
_TO_FULL_WIDTH = 0xFF01 - ord("!")


class _Words(dict[str, bytes]):
    """The packed ids of the words that are a token as they stand. It asks `spell` for those of any other."""

    def __init__(self, whole: dict[str, bytes], spell: Callable[[str], bytes]) -> None:
        super().__init__(whole)
        self.spell = lru_cache(_REMEMBERED_WORDS)(spell)

    def __missing__(self, word: str) -> bytes:
        return self.spell(word)


class TextTokenizer:
    """`definition` is the content of a `tokenizer.json`."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._tokenizer = Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # A caption that says "[SEP]" stays text.
        self.size: int = self._tokenizer.get_vocab_size()
        self.cls_id = self._id_of("[CLS]", "<s>")
        self.sep_id = self._id_of("[SEP]", "</s>")
        self.mask_id = self._id_of("[MASK]", "<mask>")
        self.special_ids = {n for n, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}
        self._opening, self._closing = _packed([self.cls_id]), _packed([self.sep_id])

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return TextTokenizer, (self.definition,)

    @classmethod
    def pretrained(cls, name: str) -> TextTokenizer:
        with from_hub(name) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"{name} has no vocabulary file; add its tokenizer.json or vocab.txt")
        return cls(tokenizer.backend_tokenizer.to_str())

    @classmethod
    def counted(cls, texts: Iterable[str], max_words: int) -> TextTokenizer:
        """WordPiece over the commonest words, with single characters to spell the rest.

        The library's own trainer breaks ties differently from run to run, so a run could not be repeated with it.
        """
        # Stripping accents lets a vocabulary of ASCII spell more. It would also strip the vowels of Hindi.
        texts = list(texts)
        is_ascii = all(map(str.isascii, texts))
        normalizer = normalizers.BertNormalizer(strip_accents=None if is_ascii else False)
        splitter = pre_tokenizers.BertPreTokenizer()
        counts = Counter(
            word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
        )
        words = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
        characters = sorted({character for word in (words if is_ascii else counts) for character in word})
        pieces = dict.fromkeys([*_SPECIAL_TOKENS, *words, *characters, *(f"##{c}" for c in characters)])
        limits = {} if is_ascii else {"max_input_chars_per_word": _LONGEST_WORD}
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]", **limits))
        tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoders.WordPiece()
        tokenizer.add_special_tokens(_SPECIAL_TOKENS)
        return cls(tokenizer.to_str())

    def sentence(self, text: str, max_tokens: int) -> np.ndarray:
        """`[CLS] words [SEP]`, with the words cut to fit `max_tokens` in all."""
        ids = self._ids(text)[: _ID_BYTES * (max_tokens - 2)]
        return np.frombuffer(bytearray().join((self._opening, ids, self._closing)), np.int64)

    def count(self, text: str) -> int:
        """The tokens of the words alone."""
        return len(self._ids(text)) // _ID_BYTES

    def decode(self, ids: Iterable[int]) -> str:
        """By the tokeniser's own decoder, with what its normaliser did to Chinese, Japanese and Korean undone."""
        text, normalizer = self._tokenizer.decode(list(ids)), self._tokenizer.normalizer
        if text.isascii() or normalizer is None:
            return text
        if " " in normalizer.normalize_str("\u4e00\u4e00").strip():
            text = _SPACE_BY_UNSPACED.sub("", text)
        if normalizer.normalize_str("\N{FULLWIDTH COMMA}").strip() == ",":
            text = _MARK_AFTER_UNSPACED.sub(lambda mark: chr(ord(mark[0]) + _TO_FULL_WIDTH), text)
        return unicodedata.normalize("NFC", text)

    def unknown_share(self, texts: Iterable[str]) -> float:
        """Of these texts' tokens, how many the vocabulary cannot spell."""
        ids = np.frombuffer(b"".join(map(self._ids, texts)), np.int64)
        return float(np.isin(ids, list(self.special_ids)).sum()) / max(1, len(ids))

    def piece(self, token: int) -> str:
        """A token as the vocabulary spells it. A model's table may have rows past the vocabulary's end."""
        return self._tokenizer.id_to_token(token) or f"#{token}"

    def _ids(self, text: str) -> bytes:
        """Packed as int64: joining bytes spares making a Python integer of each id, and an array of those."""
        words = text.split(" ")
        if self._words is not None and len(text) < _LONGEST_MEAN_WORD * len(words):
            return b"".join(map(self._words.__getitem__, words))
        return self._encoded(text)

    def _encoded(self, text: str) -> bytes:
        return _packed(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @lazy
    def _words(self) -> _Words | None:
        if not self._splits_at_spaces():
            return None
        model = self._tokenizer.model
        keeps_case, longest = not self._tokenizer.normalizer.lowercase, model.max_input_chars_per_word
        # In order of id, which puts the common words near each other in memory.
        vocabulary = (model.id_to_token(token) or "" for token in range(self.size))
        # BERT's rules neither change nor split such a word, and WordPiece tries the whole of it first.
        whole = {
            word: _packed([model.token_to_id(word)])
            for word in vocabulary
            if word.isascii() and word.isalnum() and len(word) <= longest and (keeps_case or word == word.lower())
        }
        return _Words(whole, self._encoded)

    def _splits_at_spaces(self) -> bool:
        """Whether a text's tokens are those of its words, one after another, as with BERT and not with RoBERTa."""
        tokenizer = self._tokenizer
        return (
            isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and isinstance(tokenizer.model, models.WordPiece)
            and all(token.special for token in tokenizer.get_added_tokens_decoder().values())
        )

    def _id_of(self, *spellings: str) -> int:
        for spelling in spellings:
            if (found := self._tokenizer.token_to_id(spelling)) is not None:
                return found
        raise UserError(f"the tokeniser has no {' or '.join(spellings)} token; use a BERT-family tokeniser")


def _packed(ids: list[int]) -> bytes:
    return array("q", ids).tobytes()
