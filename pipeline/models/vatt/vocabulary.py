"""Tokenisers that delete punctuation as the authors' does: one counted from the shards, and their own from its file."""

import re
import string
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from datamodules.core.errors import UserError
from pipeline.tokenizer import TextTokenizer

_PUNCTUATION = f"[{re.escape(string.punctuation)}]"
_OUR_NAMES = {"<unk>": "[UNK]", "<bos>": "[CLS]", "<eos>": "[SEP]", "<pad>": "[MASK]"}
"""VATT drops `[CLS]` and `[SEP]`. The table has no row to spare for a blank, so that reads as padding's vector."""


def counted_without_punctuation(texts: Iterable[str], max_words: int) -> TextTokenizer:
    counted = TextTokenizer.counted((re.sub(_PUNCTUATION, "", text) for text in texts), max_words)
    tokenizer = Tokenizer.from_str(counted.definition)
    tokenizer.normalizer = _after_deleting_punctuation(tokenizer.normalizer)
    return TextTokenizer(tokenizer.to_str())


def read_vocabulary(path: Path, rows: int) -> TextTokenizer:
    """Whole lower-case words, for a table of `rows` vectors. Each line is `WORD`, or `ID WORD`."""
    remedy = "give --tokenizer the howto100m_en.txt that these weights were trained with"
    try:
        lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot read {path} as text ({error}); {remedy}") from error
    words: dict[int, str] = {}
    for number, line in enumerate(lines):
        if not (match := re.fullmatch(r"(?:([0-9]{1,9}) )?([^ ]*)", line.strip())):
            raise UserError(f"line {number + 1} of {path} is neither a word, nor an id and a word; {remedy}")
        words[int(match[1] or number)] = match[2]
    if not len(lines) == len(words) == len(set(words.values())):
        raise UserError(f"{path} repeats a word or an id; {remedy}")
    if lacking := sorted(_OUR_NAMES.keys() - words.values()):
        raise UserError(f"{path} lacks {' and '.join(lacking)}; {remedy}")
    if max(words) >= rows:
        raise UserError(f"{path} has the id {max(words)}, and the weights only {rows} word vectors; {remedy}")
    spelled = (words.get(row, f"[unused{row}]") for row in range(max(words) + 1))
    tokenizer = Tokenizer(models.WordLevel({_OUR_NAMES.get(w, w): row for row, w in enumerate(spelled)}, "[UNK]"))
    tokenizer.normalizer = _after_deleting_punctuation(normalizers.Lowercase())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(_OUR_NAMES.values()))
    return TextTokenizer(tokenizer.to_str())


def _after_deleting_punctuation(normalizer: normalizers.Normalizer) -> normalizers.Normalizer:
    return normalizers.Sequence([normalizers.Replace(Regex(_PUNCTUATION), ""), normalizer])
