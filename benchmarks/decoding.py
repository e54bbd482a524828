"""Clips for each CPU second from tars, beside webdataset with decord resizing in the decoder.

It measures real videos when VIDLANG_TEST_DATA names the folder of real data, and otherwise generated ones.
"""

import io
import os
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import webdataset

from benchmarks.setting import Setting, markdown, medians
from datamodules import ShardSet, prepare
from datamodules.media import Encoding, open_video, probe, write_video
from datamodules.media.video import scaled_size

Times = Callable[[float], np.ndarray]

SIZE = 224
_LEAST_SECONDS = 0.3
# The shard's other ".mp4" members are pictures.
SHARD_VIDEOS = ("0000008_00001.mp4", "0000030_00005.mp4", "0000038_00003.mp4")


def sparse_times(duration: float) -> np.ndarray:
    """The middles of the clip's four quarters."""
    return (np.arange(4) + 0.5) * duration / 4


def dense_times(duration: float) -> np.ndarray:
    """32 frames at 10 fps, around the clip's middle."""
    return max(0.0, (duration - 3.2) / 2) + np.arange(32) / 10


def real_clips(data: Path) -> Iterator[bytes]:
    videos = data / "data" / "videos"
    for path in [*sorted((videos / "msrvtt").glob("*.mp4")), videos / "kinetics" / "SOX5yA1l24A.mp4"]:
        yield path.read_bytes()
    with tarfile.open(data / "data" / "shards" / "video2dataset_return_all_test.tar") as shard:
        for member in shard:
            if member.name.endswith(SHARD_VIDEOS) and (file := shard.extractfile(member)):
                yield file.read()


def generated_clips(folder: Path) -> Iterator[bytes]:
    """Six seconds of a panning texture, at two sizes."""
    generator = np.random.default_rng(0)
    for height, width in ((240, 320), (360, 640)):
        texture = generator.integers(0, 256, (height // 8, width // 8, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
        write_video(folder / "generated.mp4", np.stack([np.roll(texture, shift, 1) for shift in range(180)]), fps=30)
        yield (folder / "generated.mp4").read_bytes()


def our_clips(shards: Path, times: Times) -> Iterator[np.ndarray]:
    for stored in ShardSet(shards):
        with open_video(stored.video_file()) as video:
            yield video.frames_at(times(stored.record.duration), SIZE)


def baseline_clips(shards: Path, times: Times) -> Iterator[np.ndarray]:
    """The same centre square of the scaled picture. It is told each size, which would cost it a second opening."""
    import decord

    sizes = _scaled_sizes(shards)
    for sample in webdataset.WebDataset([str(tar) for tar in shards.glob("*.tar")], shardshuffle=False):
        width, height = sizes[sample["__key__"]]
        video = decord.VideoReader(io.BytesIO(sample["mp4"]), width=width, height=height, num_threads=1)
        numbers = (times(len(video) / video.get_avg_fps()) * video.get_avg_fps()).astype(int)
        frames = video.get_batch(numbers.clip(0, len(video) - 1)).asnumpy()
        left, top = (width - SIZE) // 2, (height - SIZE) // 2
        yield np.ascontiguousarray(frames[:, top : top + SIZE, left : left + SIZE])


@cache
def _scaled_sizes(shards: Path) -> dict[str, tuple[int, int]]:
    return {stored.key: scaled_size(probe(stored.video_file()), SIZE) for stored in ShardSet(shards)}


def measure(setting: Setting) -> dict[str, float]:
    data = os.environ.get("VIDLANG_TEST_DATA")
    if not data:
        print("VIDLANG_TEST_DATA is not set, so the clips are generated", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clips = list(real_clips(Path(data)) if data else generated_clips(folder))
        for number, clip in enumerate(clips):
            (folder / f"{number}.mp4").write_bytes(clip)
        (folder / "table.csv").write_text("video,caption\n" + "".join(f"{n}.mp4,a clip\n" for n in range(len(clips))))
        prepare("table", folder / "table.csv", folder, folder / "source", encoding=None, workers=0)
        start = time.process_time()
        prepare("table", folder / "table.csv", folder, folder / "prepared", workers=0)
        spent = time.process_time() - start
        sizes = [sum(tar.stat().st_size for tar in (folder / kind).glob("*.tar")) for kind in ("source", "prepared")]
        seconds = sum(stored.record.duration for stored in ShardSet(folder / "source"))
        return medians([_round(folder) for _ in range(1 + 3 * setting.rounds)][1:]) | {
            "prepare_cpu_seconds_an_hour": 3600 * spent / seconds,
            "source_megabytes_an_hour": 3600 * sizes[0] / seconds / 1e6,
            "prepared_megabytes_an_hour": 3600 * sizes[1] / seconds / 1e6,
            **_quality(folder),
        }


def table(figures: dict[str, float], setting: Setting) -> str:
    def row(kind: str, videos: str, pattern: str, frames: str) -> list[str]:
        ours, baseline = figures[f"{pattern}_{kind}_rate"], figures[f"{pattern}_{kind}_baseline_rate"]
        return [videos, frames, f"{baseline:.1f}", f"{ours:.1f}", f"{ours / baseline:.1f} times"]

    header = ["Videos", "Frames of a clip", "Baseline", "vidlang", "Speed-up on the same bytes"]
    cost = (
        "Preparing an hour of video takes {prepare_cpu_seconds_an_hour:.0f} CPU seconds, and turns "
        "{source_megabytes_an_hour:.0f} MB into {prepared_megabytes_an_hour:.0f} MB.\nIts frames have a PSNR of "
        "{prepared_psnr:.1f} dB against the source's, and {prepared_worst_psnr:.1f} dB in the worst clip."
    )
    rows = [
        row(*videos, *frames)
        for videos in (("source", "Source files"), ("prepared", "Prepared shards"))
        for frames in (("sparse", "4, spread over the clip"), ("dense", "32, at 10 fps"))
    ]
    return f"{markdown(header, rows)}\n\n{cost.format(**figures)}"


def _round(folder: Path) -> dict[str, float]:
    """A ratio here is over the baseline on the source bytes, so a prepared one includes the gain from re-encoding."""
    figures = {}
    for pattern, times in (("sparse", sparse_times), ("dense", dense_times)):
        for kind in ("source", "prepared"):
            name = f"{pattern}_{kind}"
            for suffix, clips in (("baseline_rate", baseline_clips), ("rate", our_clips)):
                start, count = time.process_time(), 0  # Of all the process's threads.
                while time.process_time() - start < _LEAST_SECONDS:
                    count += sum(1 for _ in clips(folder / kind, times))
                figures[f"{name}_{suffix}"] = count / (time.process_time() - start)
            figures[name] = figures[f"{name}_rate"] / figures[f"{pattern}_source_baseline_rate"]
    return figures


def _quality(folder: Path) -> dict[str, float]:
    """In RGB at the size that a model sees, at the times of the prepared frames."""

    def on_frames(duration: float) -> np.ndarray:
        return np.arange(0, 30, 3) / Encoding().fps

    pairs = zip(*(our_clips(folder / kind, on_frames) for kind in ("source", "prepared")), strict=True)
    ratios = [10 * np.log10(255**2 / np.mean((source.astype(float) - kept) ** 2)) for source, kept in pairs]
    return {"prepared_psnr": float(np.mean(ratios)), "prepared_worst_psnr": float(min(ratios))}
