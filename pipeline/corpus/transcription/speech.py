"""Finding speech, and cutting it at pauses into the windows that Whisper takes.

Whisper invents sentences for silence and music, so it never gets them alone, and what it writes over them is dropped.
"""

import warnings
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

SAMPLE_RATE = 16_000
FRAME = 512
"""The samples that the detector judges at a time."""
FRAME_SECONDS = FRAME / SAMPLE_RATE

_SPEECH = 0.5
_LANE_FRAMES, _WARM_UP_FRAMES = 128, 32
_SHORTEST_SPEECH_FRAMES = 7
_MARGIN_FRAMES = 10
_WINDOW_FRAMES = int(30 / FRAME_SECONDS)
_EARLIEST_CUT = _WINDOW_FRAMES * 3 // 4
_PAUSE_FRAMES = 9


class Sound(NamedTuple):
    samples: np.ndarray
    """`(frames, FRAME)`."""
    speech: np.ndarray
    """`(frames,)` probabilities."""


class Window(NamedTuple):
    start: float
    samples: np.ndarray
    is_speech: np.ndarray

    @property
    def speech_seconds(self) -> float:
        return float(self.is_speech.sum()) * FRAME_SECONDS

    def spoken_within(self, start: float, end: float) -> tuple[float, float] | None:
        """The part of a span of this window from its first speech to its last, on the video's clock."""
        first = max(0, int(start / FRAME_SECONDS))
        (spoken,) = self.is_speech[first : int(np.ceil(end / FRAME_SECONDS))].nonzero()
        if not len(spoken):
            return None
        begins, ends = (first + int(frame) for frame in (spoken[0] - 1, spoken[-1] + 2))
        return self.start + max(start, begins * FRAME_SECONDS), self.start + min(end, ends * FRAME_SECONDS)


@cache
def load_detector() -> Any:
    threads = torch.get_num_threads()
    from silero_vad import load_silero_vad

    torch.set_num_threads(threads)  # Importing it sets them to 1.
    with warnings.catch_warnings(action="ignore"):  # Of `torch.jit.load`.
        return load_silero_vad()


def listen(samples: np.ndarray) -> Sound:
    """The detector is recurrent and tiny, so it takes stretches of 4 s side by side, each after a second to warm up."""
    frames = np.pad(samples, (0, -len(samples) % FRAME)).reshape(-1, FRAME)
    if not frames.any():
        return Sound(frames, np.zeros(len(frames), np.float32))
    padded = torch.from_numpy(np.pad(frames, ((_WARM_UP_FRAMES, -len(frames) % _LANE_FRAMES), (0, 0))))
    lanes = padded.flatten().unfold(0, (_WARM_UP_FRAMES + _LANE_FRAMES) * FRAME, _LANE_FRAMES * FRAME)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        speech = load_detector().audio_forward(lanes, SAMPLE_RATE)
    return Sound(frames, speech[:, _WARM_UP_FRAMES:].flatten()[: len(frames)].numpy())


def windows_of(pieces: Iterable[Sound]) -> Iterator[Window]:
    """From one video's consecutive pieces. How the sound is divided into those makes no difference."""
    samples, speech, passed = np.empty((0, FRAME), np.float32), np.empty(0, np.float32), 0
    remaining, has_ended = iter(pieces), False
    while True:
        # A run of speech is known only once all of its first frames have come.
        while not has_ended and len(speech) < 2 * _WINDOW_FRAMES:
            if (piece := next(remaining, None)) is None:
                has_ended = True
            else:
                samples, speech = np.concatenate([samples, piece.samples]), np.concatenate([speech, piece.speech])
        if not len(speech):
            return
        is_speech = _without_blips(speech[: 2 * _WINDOW_FRAMES] >= _SPEECH)
        (spoken,) = is_speech[:_WINDOW_FRAMES].nonzero()
        if len(spoken):
            first = max(0, int(spoken[0]) - _MARGIN_FRAMES)
            used = first + _cut(speech[first:])
            stop = min(used, int(is_speech[:used].nonzero()[0][-1]) + 1 + _MARGIN_FRAMES)
            yield Window((passed + first) * FRAME_SECONDS, samples[first:stop].flatten(), is_speech[first:stop])
        else:
            used = _WINDOW_FRAMES - _MARGIN_FRAMES
        samples, speech, passed = samples[used:], speech[used:], passed + used


def _without_blips(is_speech: np.ndarray) -> np.ndarray:
    edges = np.flatnonzero(np.diff(is_speech, prepend=False, append=False))
    for first, stop in edges.reshape(-1, 2):
        is_speech[first:stop] = stop - first >= _SHORTEST_SPEECH_FRAMES
    return is_speech


def _cut(speech: np.ndarray) -> int:
    """How many frames the next window takes: up to the clearest pause in its last quarter."""
    if len(speech) <= _WINDOW_FRAMES:
        return len(speech)
    smoothed = np.convolve(speech[_EARLIEST_CUT:_WINDOW_FRAMES], np.ones(_PAUSE_FRAMES), "valid")
    return _EARLIEST_CUT + int(smoothed.argmin()) + _PAUSE_FRAMES // 2
