"""What downstream tasks ask of an architecture. A task is written against this, and never against a model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.core.record import Caption
from pipeline.layers.decoder import TextDecoder
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing, pack
from pipeline.models.common.pairs import PAIRS_AT_ONCE, Pairs, PairStates
from pipeline.tokenizer import TextTokenizer

Members = tuple[np.ndarray, np.ndarray]
"""The text and the clip of each pair."""
Use = Literal["frames", "text", "pairs", "match"]
Pooling = Literal["mean", "attention", "logits"]

_BLANK = re.compile(r"_{2,}")


@dataclass(frozen=True)
class Seen:
    """A clip as a task shows it to a model."""

    clip: Any
    """What the model's reader gave."""
    times: np.ndarray
    """`(rows, 2)`: when each row starts and ends, in seconds."""
    speech: tuple[Caption, ...] = ()

    @property
    def video(self) -> np.ndarray:
        return getattr(self.clip, "video", self.clip)


class Sentence(np.ndarray):
    """Token ids that keep their text, which a text tower splits with its own tokeniser."""

    text = ""


def spelled(sentence: np.ndarray) -> str:
    return getattr(sentence, "text", "")


class Texts(NamedTuple):
    ids: Tensor
    mask: AttentionMask

    @property
    def pattern(self) -> AttentionMask:
        """The former name of `mask`."""
        return self.mask

    @classmethod
    def of(cls, sentences: Sequence[np.ndarray]) -> Texts:
        ids, tokens = pack(sentences)
        return cls(ids, AttentionMask.full(tokens))


@dataclass(frozen=True)
class Inputs:
    video: Tensor
    frames: AttentionMask
    """The rows of each clip."""
    pairs: Pairs
    side: Any = None
    """Whatever else the architecture reads."""
    precomputed_video: Tensor | None = None
    """What `Downstream.precompute_video` gave for these clips. `video` then has its shape but no channels."""


class Views(NamedTuple):
    """What a head classifies: flat states, of which each item has those in `packing`, or one."""

    states: Tensor
    packing: Packing | None = None


@dataclass(frozen=True)
class Downstream:
    """As it stands, it serves any JointEncoder. Methods without a `network` run in loader workers."""

    model: Any
    data: Any
    text: TextTokenizer | None
    subtitles: bool = False

    text_part: ClassVar[str | None] = None
    """The network's module that encodes a text alone."""
    frame_part: ClassVar[str | None] = None
    """The one that encodes a clip's features alone, if there is one."""
    match_parts: ClassVar[tuple[str, ...]] = ()
    """The modules of its pre-trained score for a pair, besides its encoders. Empty if it has no such score."""
    match_temperature: ClassVar[float] = 1.0
    """What divides that score under a softmax."""
    clip_pooling: ClassVar[Pooling] = "mean"
    pair_pooling: ClassVar[Pooling] = "mean"
    remembers_words: ClassVar[bool] = True
    """Whether a caption decoder attends to the words beside a clip, as well as to its frames."""
    reads_subtitles: ClassVar[bool] = True
    corrects_towers: ClassVar[bool] = True
    """Whether its states for a text and for a clip add to the embeddings of a pair of towers."""

    @property
    def tokenizer(self) -> TextTokenizer:
        if self.text is None:
            raise UserError("these weights were imported without a tokeniser; import them again with --tokenizer NAME")
        return self.text

    @property
    def embedding_temperature(self) -> float:
        """The same for the product of the network's own embeddings."""
        return 1.0

    def sentence(self, *parts: str, blanks: bool = False) -> np.ndarray:
        """`[CLS] part [SEP] part [SEP]`. To fit, the longest part loses words. With `blanks`, `___` is `[MASK]`."""
        tokenizer, most = self.tokenizer, self.data.max_tokens
        words = []
        for part in [part for part in parts if part] or [""]:
            pieces = [tokenizer.sentence(piece, most)[1:-1] for piece in (_BLANK.split(part) if blanks else [part])]
            words.append([token for piece in pieces for token in (tokenizer.mask_id, *piece)][1:])
        while 1 + sum(len(part) + 1 for part in words) > most and any(words):
            max(words, key=len).pop()
        ids = np.array([tokenizer.cls_id, *(t for part in words for t in (*part, tokenizer.sep_id))], dtype=np.int64)
        if not getattr(self.model, "text_tower", None):
            return ids
        sentence = ids.view(Sentence)
        sentence.text = " ".join(parts)
        return sentence

    def clips(self, seen: Sequence[Seen]) -> Inputs:
        """Clips with no text but their speech."""
        return self.pairs([self.sentence()] * len(seen), seen)

    def pairs(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members | None = None) -> Inputs:
        """Text i goes with clip i, unless `members` says otherwise. A clip's speech follows each of its texts."""
        members = members or (np.arange(len(texts)), np.arange(len(seen)))
        if any(one.speech for one in seen):
            speech = [self.sentence(" ".join(line.text for line in one.speech))[1:-1] for one in seen]
            texts = [self._followed(texts[text], speech[clip]) for text, clip in zip(*members, strict=True)]
            members = np.arange(len(texts)), members[1]
        return self.lay_out(texts, seen, members)

    def matches(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members | None = None) -> Inputs:
        """The inputs of `match`."""
        return self.pairs(texts, seen, members)

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        pairs = Pairs.of(texts, [len(one.video) for one in seen], members)
        return Inputs(pack([one.video for one in seen])[0], pairs.frames, pairs)

    def encode(self, network: Any, inputs: Inputs) -> PairStates:
        return network.encode_pairs(inputs.pairs, network.features(inputs.video))

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        """A state for each row of `clips`."""
        if self.frame_part and not self.subtitles:
            return network.get_submodule(self.frame_part)(network.features(inputs.video), inputs.frames)
        frames = self.encode(network, inputs).frames
        assert frames is not None
        return frames

    def clip_views(self, network: Any, inputs: Inputs) -> Views:
        return Views(self.frame_states(network, inputs), inputs.frames.queries)

    def pair_views(self, network: Any, inputs: Inputs) -> Views:
        return Views(self.encode(network, inputs).summary)

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        """`(texts, width)`."""
        if self.text_part is None:
            raise UserError(f"{type(network).__name__} cannot encode a text alone; name `text_part` in its Downstream")
        return texts.mask.queries.mean(network.get_submodule(self.text_part)(*texts))

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        """`(pairs,)` pre-trained scores. Ranking and fine-tuning both use this."""
        raise NotImplementedError

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        """The part of `match` that reads no text, with a row for each row of the video.

        Define it if that part is costly, and read it through `video_states`. Ranking then encodes each clip once.
        """
        raise NotImplementedError

    def video_states(self, network: Any, inputs: Inputs) -> Tensor:
        return self.precompute_video(network, inputs) if inputs.precomputed_video is None else inputs.precomputed_video

    def texts_at_once(self, seen: Sequence[Seen]) -> int:
        """How many texts ranking gives to one call of `match`, each paired with all of these clips."""
        return PAIRS_AT_ONCE // len(seen)

    def memory_layout(self, inputs: Inputs) -> Packing:
        return (inputs.pairs.joint.mask if self.remembers_words else inputs.frames).queries

    def memory(self, network: Any, inputs: Inputs) -> Tensor:
        """What a caption decoder attends to, for `clips`."""
        if not self.remembers_words:
            return self.frame_states(network, inputs)
        words, frames, _ = self.encode(network, inputs)
        assert frames is not None
        return torch.cat([words, frames]).index_select(0, inputs.pairs.joint.rows)

    def own_decoder(self, network: Any) -> TextDecoder | None:
        return getattr(network, "text_decoder", None)

    def word_table(self, network: Any) -> Tensor | None:
        """For a new decoder to share."""
        return network.word_table()

    def width(self, network: Any, use: Use) -> int:
        return self.model.width

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        """The modules that get a gradient from this use."""
        alone = {"text": self.text_part, "frames": None if self.subtitles else self.frame_part}.get(use)
        if alone:
            return [network.get_submodule(alone)]
        return [*network.encoder_parts(), *(network.get_submodule(name) for name in self.match_parts if use == "match")]

    def _followed(self, text: np.ndarray, speech: np.ndarray) -> np.ndarray:
        lead = text[:-1] if len(text) == 2 else text
        speech = speech[: max(0, self.data.max_tokens - len(lead) - 1)]
        return np.concatenate([lead, speech, text[-1:]]) if len(speech) else text


class DualDownstream(Downstream):
    """For a network that only embeds each side alone. A pair is the two embeddings and their product."""

    remembers_words = False
    reads_subtitles = False

    def lay_out(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Inputs:
        plain = super().lay_out(texts, seen, members)
        return Inputs(plain.video, plain.frames, plain.pairs, AttentionMask.full(Packing.of(np.ones(len(plain.video)))))

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        return network.embed_video(inputs.video, inputs.side)

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        return network.embed_text(*texts)

    def pair_views(self, network: Any, inputs: Inputs) -> Views:
        pairs = inputs.pairs
        texts = network.embed_text(pairs.ids, pairs.text).index_select(0, pairs.text_of)
        clips = network.embed_video(inputs.video, inputs.frames).index_select(0, pairs.clip_of)
        return Views(torch.cat([texts, clips, texts * clips * texts.shape[1] ** 0.5], 1))

    def word_table(self, network: Any) -> None:
        return None

    def width(self, network: Any, use: Use) -> int:
        with torch.no_grad():
            embedded = network.embed_text(*Texts.of([np.zeros(3, dtype=np.int64)]))
        return embedded.shape[1] * (3 if use == "pairs" else 1)

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        return [part for name, part in network.named_children() if name not in ("backbone", "added", "head", "towers")]


class CausalDownstream(Downstream):
    """For one encoder that writes captions itself: each word sees a prefix that holds the clip, and earlier words."""

    def prefix_lengths(self, inputs: Inputs) -> list[Tensor]:
        """For each part of the prefix, its length in each clip."""
        raise NotImplementedError

    def embed_prefix(self, network: Any, inputs: Inputs) -> Tensor:
        """The parts, one after another."""
        raise NotImplementedError

    def embed_caption(self, network: Any, ids: Tensor, positions: Tensor, prefix_lengths: Tensor) -> Tensor:
        """Each argument has an entry for each token."""
        raise NotImplementedError

    def run_layers(self, network: Any, states: Tensor, mask: AttentionMask) -> Tensor:
        return network.bert.encoder(states, mask)

    def layers(self, network: Any) -> nn.ModuleList:
        return network.bert.encoder.layers

    def word_head(self, network: Any) -> nn.Module:
        return network.word_head

    def word_logits(self, network: Any, states: Tensor) -> Tensor:
        return self.word_head(network)(states)

    def word_losses(self, network: Any, states: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
        return self.word_head(network)(states, labels, label_smoothing)
