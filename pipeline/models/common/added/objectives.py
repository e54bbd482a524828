"""The added objectives. Each draws its corruption and builds its batch in the loader, then computes its loss."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.added import AddedConfig
from pipeline.core import chance
from pipeline.layers.decoder import TextDecoder
from pipeline.layers.heads import PairScorer, TiedHead, TransformHead
from pipeline.layers.joining import Joint, all_pairs
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import pack
from pipeline.layers.transformer import TransformerConfig
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.objectives import corruption
from pipeline.objectives.completion import (
    classification_loss,
    frame_regression,
    intra_video_nce,
    masked_frame_nce,
    word_loss,
)
from pipeline.objectives.matching import diagonal_cross_entropy
from pipeline.objectives.targets import Targets
from pipeline.tokenizer import TextTokenizer

_DECODER_LAYERS = 3


class Sizes(NamedTuple):
    config: TransformerConfig
    word_table: Tensor
    feature_width: int
    category_counts: tuple[int, ...] = ()


class Pair(NamedTuple):
    video_id: str
    ids: np.ndarray
    frames: int
    categories: np.ndarray | None = None


@dataclass(frozen=True)
class View:
    """One objective's corrupted pairs."""

    pairs: Pairs
    targets: Targets
    extra: Any = None
    frame_order: Tensor | None = None
    """The row of the clean features that each frame takes."""


class Added(nn.Module):
    needs: ClassVar[Literal["pairs", "frames"]] = "pairs"
    head: nn.Module

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        """This sample's corruption."""

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        raise NotImplementedError

    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        """`(groups,)` losses. `features` are clean."""
        read = states.summary if self.needs == "pairs" else states.frames
        assert read is not None
        return classification_loss(self.head(view.targets.select(read)), view.targets)


def _pairs(pairs: list[Pair], texts: list[np.ndarray] | None = None, **options: Any) -> Pairs:
    return Pairs.of(texts or [pair.ids for pair in pairs], [pair.frames for pair in pairs], **options)


class MaskedWords(Added):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = TiedHead(sizes.config, sizes.word_table)

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        return corruption.mask_words(pair.ids, config.word_mask_rate, tokenizer, rng)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        targets = Targets.at([selected for _, selected in draws], [pair.ids for pair in pairs], groups)
        return View(_pairs(pairs, [ids for ids, _ in draws]), targets)

    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        return word_loss(self.head, states.words, view.targets)


class Reconstruction(Added):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.decoder = TextDecoder(sizes.config, _DECODER_LAYERS, sizes.word_table, MOST_SLOTS)

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        rate = config.word_mask_rate
        return [corruption.mask_words(ids, rate, tokenizer, rng)[0] for ids in (pair.ids, pair.ids[:-1])]

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        encoded, (ids, tokens) = _pairs(pairs, [ids for ids, _ in draws]), pack([ids for _, ids in draws])
        labels = [pair.ids[1:] for pair in pairs]
        targets = Targets.at([np.ones(len(row), dtype=bool) for row in labels], labels, groups)
        words_only = Joint.of(encoded.text.queries.lengths)
        memories = [
            (memory.rows, AttentionMask.full(tokens, memory.mask.keys)) for memory in (words_only, encoded.joint)
        ]
        return View(encoded, targets, (ids, AttentionMask.causal(tokens), memories))

    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        ids, causal, memories = view.extra
        rows, to_memory = memories[states.frames is not None]
        memory = states.words if states.frames is None else torch.cat([states.words, states.frames])
        decoded = self.decoder(ids, causal, memory.index_select(0, rows), to_memory)
        return word_loss(self.decoder.head, decoded, view.targets)


class SentenceOrder(Added):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = nn.Linear(sizes.config.width, len(corruption.SEGMENT_ORDERS))

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        return corruption.shuffle_sentence(len(pair.ids), config.sentence_shuffle_rate, rng)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        texts = [pair.ids[order] for pair, (order, _) in zip(pairs, draws, strict=True)]
        return View(_pairs(pairs, texts), Targets.for_samples([label for _, label in draws], groups))


class Match(Added):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.config.width
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        return corruption.draw_mismatch(0.5, rng)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        text_of = corruption.mismatched_texts(draws, [pair.video_id for pair in pairs], groups)
        clip_of = np.arange(len(pairs))
        return View(_pairs(pairs, members=(text_of, clip_of)), Targets.for_samples(text_of == clip_of, groups))


class Align(Added):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = PairScorer(sizes.config.width)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        size = len(pairs) // groups
        return View(_pairs(pairs, members=all_pairs(groups, size)), Targets.for_samples([], groups), size)

    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        return diagonal_cross_entropy(self.head(states.summary).view(-1, view.extra, view.extra))


class Category(Added):
    """From the clip alone, as a title would give the category away."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head, self._counts = nn.Linear(sizes.config.width, sum(sizes.category_counts)), sizes.category_counts

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        return pair.categories

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        targets = Targets.for_samples([0 if shares.any() else None for shares in draws], groups)
        wordless = _pairs(pairs, [pair.ids[[0, -1]] for pair in pairs])
        return View(wordless, targets, targets.select(torch.from_numpy(np.stack(draws))))

    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        logits = self.head(view.targets.select(states.summary)).float()
        by_kind = torch.cat([some.log_softmax(1) for some in logits.split(list(self._counts), 1)], 1)
        for some, shares in zip(*(side.split(list(self._counts), 1) for side in (logits, view.extra)), strict=True):
            chance.note(partial(chance.Guesses.of_shares, some, shares))
        return view.targets.group_means(-(by_kind * view.extra).sum(1))


class FrameOrder(Added):
    needs = "frames"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = TransformHead(sizes.config, MOST_SLOTS)

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        selected = corruption.select_frames(pair.frames, config.frame_shuffle_rate, rng)
        return selected, corruption.shuffle_frames(selected, rng)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        encoded, orders = _pairs(pairs), [order for _, order in draws]
        frames = encoded.frames.queries
        rows = torch.from_numpy(np.concatenate(orders)) + frames.offsets[frames.sequence]
        return View(encoded, Targets.at([selected for selected, _ in draws], orders, groups), frame_order=rows)


class MaskedFrames(Added):
    """Predicts each hidden frame's feature. The subclasses score that prediction."""

    needs = "frames"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.head = TransformHead(sizes.config, sizes.feature_width)

    @staticmethod
    def draw(pair: Pair, config: AddedConfig, tokenizer: TextTokenizer, rng: np.random.Generator) -> Any:
        return corruption.select_frames(pair.frames, config.frame_mask_rate, rng)

    @staticmethod
    def view(pairs: list[Pair], draws: list[Any], groups: int) -> View:
        encoded = _pairs(pairs, hidden=np.concatenate(draws))
        frame_group = encoded.frames.queries.sequence // (len(pairs) // groups)
        return View(encoded, Targets.at(draws, None, groups), frame_group)

    def predictions(self, states: PairStates, view: View) -> Tensor:
        assert states.frames is not None
        return self.head(view.targets.select(states.frames))


class FrameRegression(MaskedFrames):
    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        # Detached, or a backbone that trains would learn to give constant features.
        return frame_regression(self.predictions(states, view), features.detach(), view.targets)


class FrameContrast(MaskedFrames):
    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        return masked_frame_nce(self.predictions(states, view), features, view.extra, view.targets)


class IntraVideoContrast(MaskedFrames):
    def forward(self, states: PairStates, view: View, features: Tensor) -> Tensor:
        clip_of_frame = view.pairs.frames.queries.sequence
        return intra_video_nce(self.predictions(states, view), features, clip_of_frame, view.targets)


MOST_SLOTS = 512
"""Positions of the decoder and classes of frame ordering. It is fixed, so that the heads outlive a recipe's lengths."""
HEADS: dict[str, type[Added]] = {
    "mlm": MaskedWords,
    "lr": Reconstruction,
    "som": SentenceOrder,
    "match": Match,
    "align": Align,
    "category": Category,
    "fom": FrameOrder,
    "mfm_regression": FrameRegression,
    "mfm_nce": FrameContrast,
    "intra_mfm": IntraVideoContrast,
}
CATEGORY = "category"
EMBEDDING_OBJECTIVE = "mil_nce"
"""The one added objective that has no head: it contrasts a DualEncoder's embeddings."""
