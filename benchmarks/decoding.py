"""CPU milliseconds to open a clip and draw frames from it, with each decoder.

Run `python -m benchmarks.decoding`. It measures real videos when VIDLANG_TEST_DATA names the folder of real data.
"""

import importlib.util
import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from datamodules.media import DECODERS, Encoding, open_video, transcode, write_video

SIZE = 224
REPEATS = 3
PREPARED = Encoding(crf=26, audio=False)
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


def prepare(clip: bytes, folder: Path) -> bytes:
    (folder / "source.mp4").write_bytes(clip)
    transcode(folder / "source.mp4", folder / "prepared.mp4", PREPARED)
    return (folder / "prepared.mp4").read_bytes()


def milliseconds(clip: bytes, decoder: str, times: Callable[[float], np.ndarray]) -> float:
    """The best of a few runs, in CPU time of all the process's threads."""
    runs = []
    for _ in range(REPEATS):
        start = time.process_time()
        with open_video(io.BytesIO(clip), decoder) as video:
            video.frames_at(times(video.info.duration), SIZE)
        runs.append(time.process_time() - start)
    return 1000 * min(runs)


def measure(data: Path | None) -> dict[str, float]:
    """Mean CPU milliseconds per clip, keyed `<decoder>_<sparse|dense>_<source|prepared>_ms`.

    Without `data` the clips are generated. decord is left out where it is not installed.
    """
    with tempfile.TemporaryDirectory() as name:
        sources = list(real_clips(data) if data else generated_clips(Path(name)))
        sets = {"source": sources, "prepared": [prepare(clip, Path(name)) for clip in sources]}
    decoders = [decoder for decoder in DECODERS if decoder != "decord" or importlib.util.find_spec("decord")]
    return {
        f"{decoder}_{pattern}_{kind}_ms": float(np.mean([milliseconds(clip, decoder, times) for clip in clips]))
        for kind, clips in sets.items()
        for pattern, times in (("sparse", sparse_times), ("dense", dense_times))
        for decoder in decoders
    }


if __name__ == "__main__":
    folder = os.environ.get("VIDLANG_TEST_DATA")
    figures = measure(Path(folder) if folder else None)
    print(json.dumps({name: round(figure, 1) for name, figure in figures.items()}, indent=2))
