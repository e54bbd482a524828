"""Synthetic speech, and videos that carry a given sound."""

from functools import cache
from itertools import pairwise

import numpy as np

from datamodules.media import write_video

RATE = 22_050
WHISPER = "openai/whisper-tiny"


@cache
def _voice():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))


@cache
def said(text):
    from piper import SynthesisConfig

    chunks = _voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return 0.5 * np.concatenate([chunk.audio_float_array for chunk in chunks])


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def tones(seconds):
    """A tune of plucked chords."""
    time, notes = np.arange(RATE // 2) / RATE, np.random.default_rng(0).integers(-12, 13, 2 * seconds)
    chord = [(1, 0.2), (1.26, 0.1), (1.5, 0.1), (2, 0.05)]
    played = [sum(v * np.sin(2 * np.pi * 440 * 2 ** (n / 12) * r * time) for r, v in chord) for n in notes]
    return (np.stack(played) * np.exp(-3 * time)).ravel().astype(np.float32)


def write_with_sound(path, *parts):
    """The span of each part."""
    edges = np.cumsum([0, *map(len, parts)]) / RATE
    frames = np.zeros((int(np.ceil(edges[-1])), 16, 16, 3), np.uint8)
    write_video(path, frames, 1, np.concatenate(parts).astype(np.float32), RATE)
    return list(pairwise(edges))
