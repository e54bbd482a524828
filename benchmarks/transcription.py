"""`transcribe` beside the speech pipeline of `transformers`, with the same model on the same recording.

    python -m benchmarks.transcription talk.mp4 talk.srt [MODEL]

Each is timed from the video's bytes to timed text, the loading of its model included. They take turns, and the first
round, which pays for the imports, does not count.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torchmetrics.functional.text import word_error_rate

import datamodules
import pipeline
from datamodules.formats.common.cues import read_cues
from datamodules.media import read_audio

_SAMPLE_RATE, _MODEL = 16_000, "openai/whisper-tiny"
_GREEDY = {"generate_kwargs": {"num_beams": 1}}
PIPELINES: dict[str, dict[str, Any]] = {
    "pipeline": {},
    "pipeline_greedy": _GREEDY,
    "pipeline_greedy_batched": _GREEDY | {"chunk_length_s": 30, "batch_size": 8},
}


def measure(video: Path, subtitles: Path, model: str, rounds: int = 3) -> dict[str, dict[str, float]]:
    """For each way its median seconds, its word error rate in percent, and how many times faster ours is."""
    spoken: list[str] = []
    read_cues(subtitles, lambda where, text, span: spoken.append(str(text)))
    normalise = transformers.AutoTokenizer.from_pretrained(model).normalize
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "videos")).mkdir()
        (folder / video.name).symlink_to(video.resolve())
        datamodules.prepare("videos", None, folder, shards := Path(scratch, "shards"))
        outs = (Path(scratch, f"narrated-{number}") for number in count())
        ways: dict[str, Callable[[], str]] = {"vidlang": lambda: _ours(shards, next(outs), model)}
        ways |= {name: partial(_theirs, shards, model, options) for name, options in PIPELINES.items()}
        seconds, texts = {name: list[float]() for name in ways}, {}
        for _ in range(1 + rounds):
            for name, run in ways.items():
                start = time.perf_counter()
                texts[name] = run()
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    return {
        name: {
            "seconds": medians[name],
            "word_error_rate": 100 * float(word_error_rate(normalise(texts[name]), normalise(" ".join(spoken)))),
            "speed_up": medians[name] / medians["vidlang"],
        }
        for name in ways
    }


def _ours(shards: Path, out: Path, model: str) -> str:
    pipeline.transcribe(shards, out, model=model)
    return " ".join(caption.text for caption in datamodules.ShardSet(out)[0].captions)


def _theirs(shards: Path, model: str, options: dict[str, Any]) -> str:
    stored = datamodules.ShardSet(shards)[0]
    samples = read_audio(stored.video_file(), 0, stored.record.duration, _SAMPLE_RATE)
    half = {"dtype": torch.float16} if torch.cuda.is_available() else {}
    recogniser = transformers.pipeline("automatic-speech-recognition", model, **half)
    return recogniser(samples, return_timestamps=True, **options)["text"]


if __name__ == "__main__":
    video_path, subtitles_path, *named = sys.argv[1:]
    print(json.dumps(measure(Path(video_path), Path(subtitles_path), next(iter(named), _MODEL)), indent=1))
