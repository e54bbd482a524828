"""A clip's frames with the dense captions that describe them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datamodules.batches.clip_readers import FeatureReader, FrameReader, Span
from datamodules.batches.clips import without_captions
from datamodules.shards.stored import StoredRecord
from pipeline.models.decembert.config import DeCEMBERTData
from pipeline.streams.texts import TextReader
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class DescribedClip:
    video: np.ndarray
    dense_captions: list[str]
    dense_tokens: int
    """The most tokens that those may take."""

    @property
    def nbytes(self) -> int:
        return self.video.nbytes

    def dense_ids(self, tokenizer: TextTokenizer) -> np.ndarray:
        """`words [SEP]` for each dense caption, until the tokens are spent."""
        captions, left = [np.zeros(0, dtype=np.int64)], self.dense_tokens
        for text in self.dense_captions:
            if left > 1:
                captions.append(tokenizer.sentence(text, left + 1)[1:])
                left -= len(captions[-1])
        return np.concatenate(captions)


@dataclass(frozen=True)
class DescribedClipReader:
    """A dense caption that repeats one of the record's own is left out, so the model gets nothing of the answer."""

    video: FeatureReader | FrameReader
    dense: TextReader | None
    data: DeCEMBERTData

    def read(self, stored: StoredRecord, spans: Sequence[Span], rng: np.random.Generator | None) -> list[DescribedClip]:
        return [
            DescribedClip(video, self._dense_captions(stored, span, rng), self.data.dense_tokens)
            for span, video in zip(spans, self.video.read(stored, spans, rng), strict=True)
        ]

    def frames_within(self, part: Span, span: Span, duration: float) -> np.ndarray:
        """The places, among the frames of `span`, of those that belong to `part`."""
        rows, rate = self.video.grid.rows(span, duration), self.video.grid.rate
        if self.data.centre_frames == "rounded_up":
            return np.flatnonzero((rows >= np.ceil(part[0] * rate)) & (rows <= np.ceil(part[1] * rate)))
        return np.flatnonzero((rows + 1 > part[0] * rate) & (rows < part[1] * rate))

    def _dense_captions(self, stored: StoredRecord, span: Span, rng: np.random.Generator | None) -> list[str]:
        """A few for each of a few frames, none twice. Without `rng`, the first ones of evenly spaced frames."""
        by_time: dict[float, list[str]] = {}
        for caption in without_captions(self.dense.read(stored, span), stored.record) if self.dense else []:
            by_time.setdefault(caption.start or 0.0, []).append(caption.text)
        frames, most = [by_time[time] for time in sorted(by_time)], self.data.dense_frames
        if rng and self.data.dense_sampling == "pooled":
            pool = list(dict.fromkeys(text for texts in frames for text in texts))
            count = self.data.dense_captions_per_frame * min(len(frames), most)
            return [pool[number] for number in rng.permutation(len(pool))[:count]]
        if len(frames) > most:
            spread = (np.arange(most) + 0.5) * len(frames) / most
            frames = [frames[int(n)] for n in (np.sort(rng.choice(len(frames), most, False)) if rng else spread)]
        sampled: list[str] = []
        for texts in frames:
            new = [text for text in dict.fromkeys(texts) if text not in sampled]
            order = rng.permutation(len(new)) if rng else np.arange(len(new))
            sampled += [new[number] for number in order[: self.data.dense_captions_per_frame]]
        return sampled
