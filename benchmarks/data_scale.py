"""`python -m benchmarks.data_scale [--json]`: the loader at HowTo100M's size, and from a remote store."""

import argparse
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loopback import serving
from benchmarks.setting import in_new_process
from datamodules import BatchPlan, Caption, Record, ShardSet, VideoTextDataModule
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.media import Encoding, transcode, write_video
from datamodules.shards.format.manifest import Extractor, Manifest, VideoSummary
from datamodules.shards.format.writer import encode_features, write_shard
from datamodules.shards.ordering.order import RecordOrder
from datamodules.shards.stored import StoredRecord
from pipeline.measuring.memory import status_bytes

LONG_SECONDS, CLIP_SECONDS, FPS = 420, 3, 10
_NARRATION = tuple(Caption("now we add the onions to the pan", 4.0 * n, 4.0 * n + 4) for n in range(100))
_FEATURES = {"toy": Extractor("toy", "none", 64)}


@dataclass(frozen=True)
class Drawing:
    """A collator that reads what a model would: the captions, and then a few seconds as frames or as features."""

    reader: FrameReader | None = None

    def sample(self, stored: StoredRecord, rng: np.random.Generator) -> np.ndarray:
        start = int(rng.integers(max(1, int(stored.record.duration) - CLIP_SECONDS)))
        if self.reader is None:
            return stored.features("toy").read(start, start + CLIP_SECONDS)
        return self.reader.read(stored, [(start, start + CLIP_SECONDS)], rng)[0]

    def collate(self, groups: list[list[np.ndarray]]) -> tuple[np.ndarray, int]:
        """With the resident bytes of the process that made it."""
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.stack([sample for group in groups for sample in group]), pages * resource.getpagesize()


def linked_shards(folder: Path, members: dict[str, bytes], seconds: float, records: int, shards: int) -> Path:
    """One real tar under many names, which the loader and the cache take for different tars."""
    folder.mkdir()
    narration = tuple(caption for caption in _NARRATION if caption.end and caption.end <= seconds) or _NARRATION[:1]
    entry = write_shard(
        folder / "real.tar", ((Record(f"v{n}", narration, duration=seconds), members) for n in range(records))
    )
    entries = [replace(entry, name=f"shard-{number:06d}.tar") for number in range(shards)]
    for one in entries:
        for suffix in ("tar", "index.json"):
            (folder / one.name.replace("tar", suffix)).symlink_to(f"real.{suffix}")
    video = VideoSummary(256, FPS, 0, True) if "mp4" in members else None
    Manifest(entries, video, {} if video else _FEATURES).write(folder)
    return folder


def feature_shards(folder: Path, records: int, shards: int, seconds: int = 100) -> Path:
    return linked_shards(folder, {"toy.npy": encode_features(np.ones((seconds, 64)))}, seconds, records, shards)


def panning_video(folder: Path, seconds: int, height: int = 256) -> bytes:
    """A smooth random picture that pans, encoded as `prepare` would by default."""
    from PIL import Image

    width, rng = height * 4 // 3 // 2 * 2, np.random.default_rng(0)
    picture = np.asarray(
        Image.fromarray(rng.integers(256, size=(12, 64, 3), dtype=np.uint8)).resize((4 * width, height))
    )
    lefts = (1.5 * width * (1 + np.sin(np.arange(seconds * FPS) / 40))).astype(int)
    write_video(folder / "source.mp4", np.stack([picture[:, left : left + width] for left in lefts]), FPS)
    transcode(folder / "source.mp4", folder / "prepared.mp4", Encoding())
    return (folder / "prepared.mp4").read_bytes()


def batches(shards: str | Path, collator: Drawing, plan: BatchPlan, **options: Any) -> Iterator[Any]:
    with closing(VideoTextDataModule(ShardSet(shards), collator, plan, **options).train_dataloader()) as loader:
        yield from loader


@contextmanager
def empty_cache(gigabytes: float = 10) -> Iterator[None]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VIDLANG_CACHE=folder, VIDLANG_CACHE_GB=str(gigabytes))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def _megabytes(field: str) -> float:
    return status_bytes(field) / 1e6


def _first_batch(folder: Path, share_of_epoch: float) -> tuple[float, float, float]:
    imported = _megabytes("VmRSS")
    started, plan = time.perf_counter(), BatchPlan(1920, 30, world_size=64)
    shards = ShardSet(folder)
    shards.require_whole()
    data = VideoTextDataModule(shards, Drawing(), plan, steps=1, first_position=int(share_of_epoch * len(shards)))
    next(iter(data.train_dataloader()))
    return time.perf_counter() - started, _megabytes("VmHWM") - imported, imported


def planning(scratch: Path) -> dict[str, float]:
    """From opening the set to rank 0's first micro-batch, in a new process. Memory is the peak above its imports."""
    figures: dict[str, float] = {}
    for records, shards in ((2000, 600), (12, 100_000), (100, 100_000)):
        folder = feature_shards(scratch / f"planning-{records}", records, shards)
        for percent in (1, 90):
            seconds, megabytes, figures["megabytes_of_imports"] = in_new_process(_first_batch, folder, percent / 100)
            name = f"planning_{records * shards}_in_{shards}_at_{percent}"
            figures |= {f"{name}_seconds": seconds, f"{name}_megabytes": megabytes}
    return figures


def worker_growth(scratch: Path) -> dict[str, float]:
    """A worker's resident memory after 10,000 more decoded clips, over that after its first batch."""
    folder = linked_shards(scratch / "growth", {"mp4": panning_video(scratch, 8, 64)}, 8, 2000, 600)
    collator = Drawing(FrameReader(RowGrid(1, CLIP_SECONDS), 64, 2))
    resident = [
        one.batch[1] for one in batches(folder, collator, BatchPlan(400, 50, world_size=8), steps=201, workers=1)
    ]
    return {"worker_megabytes": resident[0] / 1e6, "worker_growth": resident[-1] / resident[0] - 1}


def fetched_by_ranks(scratch: Path, records: int = 24, ranks: int = 64) -> dict[str, float]:
    """One epoch, each rank with a cache of its own, over the bytes of the tars. No batch divides into the lanes."""
    folder = feature_shards(scratch / "ranks", records, 256, seconds=400)
    plan, shards = BatchPlan(3 * ranks + 16, 1, 4, ranks), ShardSet(folder)
    with serving(folder) as server:
        for rank in range(ranks):
            with empty_cache():
                for _ in batches(
                    server.url, Drawing(), plan, steps=-(-len(shards) // plan.global_batch_size), rank=rank
                ):
                    pass
        return {"fetched_over_stored": server.sent_bytes / sum(entry.bytes for _, entry in shards.shards)}


def remote_clips(scratch: Path, rounds: int = 3) -> dict[str, float]:
    """3 s as 12 frames of 224 pixels, from 7-minute videos. No video is drawn twice, so the cache never helps."""
    video = panning_video(scratch, LONG_SECONDS)
    folder = linked_shards(scratch / "long", {"mp4": video}, LONG_SECONDS, 16, 64)
    collator, plan, steps, warm = Drawing(FrameReader(RowGrid(1, CLIP_SECONDS), 224, 4)), BatchPlan(8, 8), 100, 10
    rates: dict[float, list[float]] = {0.0: [], 0.05: []}
    for latency in list(rates) * rounds:
        with serving(folder, latency) as server, empty_cache():
            loader = batches(server.url, collator, plan, steps=steps, workers=1)
            for _ in islice(loader, warm):
                pass
            started = time.perf_counter()
            rates[latency].append(sum(len(one.keys) for one in loader) / (time.perf_counter() - started))
            share = server.sent_bytes / (steps * plan.global_batch_size) / len(video)
    near, far = (float(np.median(some)) for some in rates.values())
    return {
        "long_video_megabytes": len(video) / 1e6,
        "share_of_video_read": share,
        "clips_per_second": near,
        "clips_per_second_at_50_ms": far,
        "latency_cost": 1 - far / near,
    }


def shuffle_quality(scratch: Path, records: int = 2000, shards: int = 600, size: int = 1920) -> dict[str, float]:
    """Our order beside a permutation of all records, over 100 batches of an epoch."""
    order, plan, total = RecordOrder(np.full(shards, records), 0), BatchPlan(size, 30), records * shards
    firsts = np.linspace(0, total - size, 100).astype(int)
    places = [map(order.locate, plan.grouped_positions(order, int(first)).ravel().tolist()) for first in firsts]
    ours = np.array([[place.shard * records + place.record for place in batch] for batch in places])
    full = np.random.default_rng(0).permutation(total)[firsts[:, None] + np.arange(size)]

    def distinct(rows: np.ndarray) -> float:
        return float(np.mean([len(set(row)) for row in (rows // records).tolist()]))

    figures: dict[str, float] = {}
    for name, numbers in (("ours", ours), ("full", full)):
        figures |= {
            f"shards_a_batch_{name}": distinct(numbers),
            f"shards_a_group_{name}": distinct(numbers.reshape(-1, plan.group_size)),
            f"neighbours_in_a_batch_{name}": float((np.diff(np.sort(numbers)) == 1).mean()),
            f"correlation_with_stored_order_{name}": float(np.corrcoef(np.repeat(firsts, size), numbers.ravel())[0, 1]),
        }
    return figures


PARTS: list[Callable[[Path], dict[str, float]]] = [
    planning,
    worker_growth,
    fetched_by_ranks,
    remote_clips,
    shuffle_quality,
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data_scale", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in PARTS], help="measure just these")
    options = parser.parse_args()
    figures: dict[str, float] = {}
    for part in PARTS:
        if not options.only or part.__name__ in options.only:
            with tempfile.TemporaryDirectory() as scratch:
                figures |= part(Path(scratch))
    print(
        json.dumps(figures) if options.json else "\n".join(f"{name:50}{value:10.4g}" for name, value in figures.items())
    )


if __name__ == "__main__":
    main()
