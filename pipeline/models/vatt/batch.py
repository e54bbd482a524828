"""Records to VATT batches. Tokens are dropped here, in loader workers, so the device never receives them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.batches.clip_readers import FrameReader, frame_times
from datamodules.batches.clips import Clip, clip_of
from datamodules.core.skimming import Outline
from datamodules.media import open_video, read_audio
from datamodules.shards.stored import StoredRecord
from pipeline.models.common.base import Collator
from pipeline.models.vatt.colour import draw_colour_map
from pipeline.models.vatt.config import VATTConfig, VATTData
from pipeline.models.vatt.tokens import Grid, Tokens, drop_tokens, video_patches

_STRETCH = 0.8, 1.2


@dataclass(frozen=True)
class Patches:
    """What DropToken leaves of one clip's video or audio."""

    values: np.ndarray
    places: np.ndarray
    grid: Grid


@dataclass(frozen=True)
class Sample:
    video: Patches
    colour_map: np.ndarray
    audio: Patches
    """Empty for a video without sound."""
    sentences: list[np.ndarray]
    """Always `captions_per_clip` arrays of word ids. A caption that is lacking has none."""


@dataclass(frozen=True)
class VATTBatch:
    video: Tokens
    """uint8 `(tokens, pixels, 3)`."""
    colour_maps: Tensor
    audio: Tokens
    """fp32 `(tokens, samples)`."""
    text: Tokens
    """The candidates of each record in turn."""


@dataclass(frozen=True)
class VATTCollator(Collator):
    data: VATTData
    reader: FrameReader
    model: VATTConfig

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> Sample:
        start, texts = draw_clip(stored.checked_outline, 1 / self.reader.grid.rate, self.data.captions_per_clip, rng)
        video = self._video(stored, start, rng)
        colour_map = draw_colour_map(self.data.colour_strength * (rng.random() < self.data.colour_rate), rng)
        sentences = [self.tokenizer.sentence(text, self.data.max_tokens)[1:-1] for text in texts]
        return Sample(video, colour_map, self._audio(stored, start, rng), sentences)

    def collate(self, groups: list[list[Sample]]) -> VATTBatch:
        samples = [sample for group in groups for sample in group]
        sentences = [sentence for sample in samples for sentence in sample.sentences]
        return VATTBatch(
            _tokens([sample.video for sample in samples]),
            torch.from_numpy(np.stack([sample.colour_map for sample in samples])),
            _tokens([sample.audio for sample in samples]),
            Tokens.of_words(torch.from_numpy(np.concatenate(sentences)), list(map(len, sentences)), self.model),
        )

    def previewed(self, sample: Sample) -> dict[str, Any]:
        """The patches back in their places, with those that were dropped in black."""
        patches, size, depth = sample.video, self.model.patch_size, self.model.patch_frames
        pixels = np.zeros((math.prod(patches.grid), *patches.values.shape[1:]), dtype=np.uint8)
        pixels[patches.places] = patches.values
        times, rows, columns = patches.grid
        frames = pixels.reshape(times, rows, columns, depth, size, size, 3).transpose(0, 3, 1, 4, 2, 5, 6)
        video = frames.reshape(times, depth, rows * size, columns * size, 3)
        return {"video": video, "audio_patches": sample.audio.values.T, "sentences": sample.sentences}

    def _video(self, stored: StoredRecord, start: float, rng: np.random.Generator) -> Patches:
        reader, size = self.reader, self.reader.size
        side, across, stretch, flipped = size, (0.5, 0.5), 1.0, False
        if reader.random_crop:
            # The decoder scales the short side, so a tighter crop is cut from a larger picture.
            side, across = round(size / rng.uniform(self.data.smallest_crop, 1)), (rng.random(), rng.random())
            if _happens(self.data.stretch_rate, rng):
                stretch = rng.uniform(*_STRETCH) / rng.uniform(*_STRETCH)
            flipped = _happens(self.data.flip_rate, rng)
        times = start + frame_times(np.arange(1), reader.grid.rate, reader.window)
        with open_video(stored.video_file(), reader.decoder) as video:
            frames = video.frames_at(times, side, across, stretch)
        left, top = (round(share * (side - size)) for share in across)
        clip = torch.from_numpy(frames[None, :, top : top + size, left : left + size])
        patches, grid = video_patches(clip.flip(3) if flipped else clip, self.model)
        kept = drop_tokens(patches.shape[1], self.data.drop_token_rate, rng)
        return Patches(patches[0].numpy()[kept], kept, grid)

    def _audio(self, stored: StoredRecord, start: float, rng: np.random.Generator) -> Patches:
        seconds, length = 1 / self.reader.grid.rate, self.model.patch_samples
        count = round(seconds * self.data.sample_rate) // length
        waveform = None
        if "audio_nce" in self.objectives:
            end = start + count * length / self.data.sample_rate
            waveform = read_audio(stored.video_file(), start, end, self.data.sample_rate)
        if waveform is None:
            return Patches(np.empty((0, length), np.float32), np.arange(0), (count,))
        kept = drop_tokens(count, self.data.drop_token_rate, rng)
        scale = float(np.abs(waveform).max()) if self.data.relative_noise else 1.0
        noise = self.data.audio_noise * scale * rng.standard_normal((len(kept), length), np.float32)
        return Patches(waveform.reshape(count, length)[kept] + noise, kept, (count,))


def draw_clip(record: Outline, seconds: float, candidates: int, rng: np.random.Generator) -> tuple[float, list[str]]:
    """The start of a clip at one caption's time, and the texts of that caption and of those nearest to it.

    The clip lies inside a longer caption and covers a shorter one. Empty texts make up for captions that are lacking.
    """
    spans = [clip_of(caption, record.duration) for caption in record.captions] or [Clip(0.0, record.duration, "")]
    # Shuffled first, so that the sampled caption leads and equally near ones take turns.
    sampled, *others = (spans[number] for number in rng.permutation(len(spans)))
    others.sort(key=lambda other: abs(other.start + other.end - sampled.start - sampled.end))
    start = sampled.start + rng.random() * (sampled.end - sampled.start - seconds)
    texts = [span.text for span in (sampled, *others[: candidates - 1])]
    return max(0.0, min(start, record.duration - seconds)), texts + [""] * (candidates - len(texts))


def _happens(rate: float, rng: np.random.Generator) -> bool:
    """A rate of zero draws nothing, so that a run stored without that key goes on with the same numbers."""
    return rate > 0 and rng.random() < rate


def _tokens(clips: list[Patches]) -> Tokens:
    values = torch.from_numpy(np.concatenate([clip.values for clip in clips]))
    return Tokens.of(values, [clip.places for clip in clips], clips[0].grid)
