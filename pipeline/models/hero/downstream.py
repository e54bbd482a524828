"""HERO downstream: each subtitle is fused with its own frames, and a query meets the clip only on its timeline."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.layers.joining import Joint
from pipeline.layers.kernels.packing import Packing, ranges
from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen, Texts, Use, Views
from pipeline.models.hero.batch import Subtitle, Subtitles, filled_rows
from pipeline.models.hero.subtitles import owners
from pipeline.objectives.hinge import best_frame_cosine

_QUERIES_AT_ONCE = 512


class Timelines(NamedTuple):
    subtitles: Subtitles
    slots: Tensor
    """`(clips, longest)` rows, with no gap for a maximum to trip on."""


class Questioned(NamedTuple):
    """A timeline for each pair, whose text follows each subtitle and the timeline itself."""

    subtitles: Subtitles
    rows: Tensor
    timelines: Packing
    joint: Joint


class HERODownstream(Downstream):
    match_parts = ("query_encoder",)
    match_temperature = 0.05
    pair_pooling = "attention"
    remembers_words = False

    def clips(self, seen: Sequence[Seen]) -> Inputs:
        return self.matches([self.sentence()] * len(seen), seen)

    def matches(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members | None = None) -> Inputs:
        text_of, clip_of = map(torch.tensor, members or (np.arange(len(seen)),) * 2)
        # A query never joins a clip's frames, so joint sequences for thousands of pairs would be built in vain.
        inputs = self.lay_out([text[:-1] for text in texts], seen, (np.arange(1),) * 2)
        pairs = replace(inputs.pairs, text_of=text_of, clip_of=clip_of)
        frames = inputs.frames.queries
        subtitles = Subtitles.of(self._subtitles(seen, texts), frames)
        return replace(inputs, pairs=pairs, side=Timelines(subtitles, filled_rows(frames, frames.longest)))

    def pairs(self, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members | None = None) -> Inputs:
        text_of, clip_of = members = members or (np.arange(len(seen)),) * 2
        inputs, spoken = self.lay_out(texts, seen, members), self._subtitles(seen, texts)
        asked = [
            [self._with(line, texts[text][1:]) for line in spoken[clip]]
            for text, clip in zip(text_of.tolist(), clip_of.tolist(), strict=True)
        ]
        counts = inputs.frames.queries.lengths.numpy()[clip_of]
        rows, timelines = ranges(inputs.frames.queries.offsets.numpy()[clip_of], counts), Packing.of(counts)
        joint = Joint.of(counts, inputs.pairs.text.queries.lengths, members=(np.arange(len(counts)), text_of))
        return replace(
            inputs, side=Questioned(Subtitles.of(asked, timelines), torch.from_numpy(rows), timelines, joint)
        )

    def frame_states(self, network: Any, inputs: Inputs) -> Tensor:
        return self.video_states(network, inputs)

    def precompute_video(self, network: Any, inputs: Inputs) -> Tensor:
        fused = network.fuse(inputs.side.subtitles, network.features(inputs.video))
        return network.temporal_encoder(fused, inputs.frames)

    def pair_views(self, network: Any, inputs: Inputs) -> Views:
        subtitles, rows, timelines, joint = inputs.side
        fused = network.fuse(subtitles, network.features(inputs.video).index_select(0, rows))
        frames = network.temporal_encoder.placement(fused, timelines.position)
        words = network.cross_modal_encoder.embed(inputs.pairs.ids, inputs.pairs.text.queries.position)
        states = network.temporal_encoder.encoder(torch.cat([frames, words]), joint.mask, joint.rows)
        return Views(states.index_select(0, joint.part_rows[0]), timelines)

    def text_states(self, network: Any, texts: Texts) -> Tensor:
        return network.embed_queries(*texts)

    def match(self, network: Any, inputs: Inputs) -> Tensor:
        return self.match_states(inputs, *self.queries_and_frames(network, inputs))

    def texts_at_once(self, seen: Sequence[Seen]) -> int:
        """A pair costs only a product, so the number of clips hardly matters."""
        return _QUERIES_AT_ONCE

    def queries_and_frames(self, network: Any, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return network.embed_queries(inputs.pairs.ids, inputs.pairs.text), self.frame_states(network, inputs)

    def match_states(self, inputs: Inputs, queries: Tensor, frames: Tensor) -> Tensor:
        pairs, slots = inputs.pairs, inputs.side.slots
        scores = best_frame_cosine(queries, frames.index_select(0, slots.flatten()).unflatten(0, slots.shape))
        return scores.flatten().index_select(0, pairs.text_of * len(slots) + pairs.clip_of)

    def parts(self, network: Any, use: Use) -> list[nn.Module]:
        if use == "text":
            return [network.cross_modal_encoder, network.query_encoder]
        return [part for part in super().parts(network, use) if part is not network.frame_masks]

    def _subtitles(self, seen: Sequence[Seen], texts: Sequence[np.ndarray]) -> list[list[Subtitle]]:
        """Silence is one subtitle without words, as a query's own subtitle is in training."""
        separator = texts[0][-1:]
        return [self._spoken(one) if one.speech else [Subtitle(separator, np.arange(len(one.video)))] for one in seen]

    def _spoken(self, seen: Seen) -> list[Subtitle]:
        """Speech without times is one subtitle that owns every frame."""
        timed = [line for line in seen.speech if line.start is not None]
        owner = owners(seen.times, np.array([(line.start, line.end) for line in timed])) if timed else np.array([-1])
        lines = [(timed[number].text, np.flatnonzero(owner == number)) for number in np.unique(owner[owner >= 0])]
        lines = lines or [(" ".join(line.text for line in seen.speech), np.arange(len(seen.times)))]
        return [Subtitle(np.roll(self.sentence(text)[1:], 1), frames) for text, frames in lines]

    def _with(self, subtitle: Subtitle, words: np.ndarray) -> Subtitle:
        room = self.model.text_positions - len(words)
        return Subtitle(np.concatenate([subtitle.ids[:room], words]), subtitle.frames)
