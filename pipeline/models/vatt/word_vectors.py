"""Word vectors from a word2vec file, text or binary and gzipped or not, read in one pass in bounded memory."""

import gzip
import logging
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.tokenizer import TextTokenizer

log = logging.getLogger("vidlang")

_BLOCK_BYTES = 2**20
_LONGEST_WORD_BYTES = 2**12


@torch.no_grad()
def fill_word_table(table: Tensor, tokenizer: TextTokenizer, path: Path) -> None:
    """A token that the file lacks keeps its random row, at the scale of the others, and so stays distinct."""
    vocabulary = Tokenizer.from_str(tokenizer.definition).get_vocab()
    found = read_word_vectors(path, vocabulary, table.shape[1])
    if not found:
        raise UserError(f"{path} has none of the captions' words; give model.word_vectors a file in their language")
    vectors = torch.from_numpy(np.stack(list(found.values())))
    table.mul_(vectors.square().mean().sqrt() / table.std())
    table[[vocabulary[word] for word in found]] = vectors
    log.info(f"{path} has vectors for {len(found)} of the vocabulary's {len(vocabulary)} tokens")


def read_word_vectors(path: Path, wanted: Collection[str], width: int) -> dict[str, np.ndarray]:
    """A wanted word that the file lacks takes the first entry that differs from it only in case or accents."""
    normalizer, found = normalizers.BertNormalizer(), {}
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if zipped else path.open("rb") as stream:
            for word, stored, binary in _entries(stream, path, width):  # type: ignore[arg-type]
                plain = normalizer.normalize_str(word).strip()
                if plain in wanted and (plain not in found or word == plain):
                    found[plain] = _vector(stored, binary, width)
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is damaged or is no word2vec file ({error}); download or export it again") from error
    except OSError as error:
        raise UserError(f"cannot read model.word_vectors {path}: {error.strerror}; check the path") from error
    return found


def _entries(file: IO[bytes], path: Path, width: int) -> Iterator[tuple[str, bytes, bool]]:
    """Each word, its vector as stored, and whether that is binary."""
    header = file.readline(64).split()
    if len(header) != 2 or not all(number.isdigit() for number in header):
        raise UserError(
            f"{path} does not begin with word2vec's line of two numbers, the words and the width. Add that line to a "
            "GloVe file; export a pickled model, which is never loaded, with gensim's save_word2vec_format"
        )
    count, stored_width = map(int, header)
    if stored_width != width:
        raise UserError(f"the vectors in {path} are {stored_width} wide; add --model.word_width {stored_width}")
    longest = _LONGEST_WORD_BYTES + 32 * width
    data, start = file.read(_BLOCK_BYTES + longest), 0
    binary = not _is_text(data.partition(b"\n")[0].partition(b" ")[2], width)
    for number in range(count):
        if len(data) - start < longest:
            data, start = data[start:] + file.read(_BLOCK_BYTES + longest), 0
        space = data.find(b" ", start)
        end = space + 1 + 4 * width if binary else data.find(b"\n", space)
        if end < 0:  # The last line need not end in a line break.
            end = len(data)
        if space < 0 or end > len(data):
            raise ValueError(f"it ends after {number} of {count} words")
        yield data[start:space].lstrip(b"\n").decode(errors="replace"), data[space + 1 : end], binary
        start = end


def _is_text(stored: bytes, width: int) -> bool:
    try:
        return len([float(number) for number in stored.split()]) == width
    except ValueError:
        return False


def _vector(stored: bytes, binary: bool, width: int) -> np.ndarray:
    vector = np.frombuffer(stored, "<f4") if binary else np.array([float(number) for number in stored.split()])
    if len(vector) != width or not np.isfinite(vector).all():
        raise ValueError(f"a vector is not {width} finite numbers")
    return vector.astype(np.float32)
