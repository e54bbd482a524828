"""Digests of the training loader's batches on generated shards, by which a later loader is held to a released one.

`batches.json` was written by running this file against a checkout of commit 9960ccc:

    PYTHONPATH=CHECKOUT python tests/compatibility/batches.py

It lists the fields that the batches had then, and only those count. Decoded pixels and sound count by their shape
alone, as their values vary with the codec's build.
"""

import dataclasses
import hashlib
import json
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import pipeline
from datamodules import BatchPlan, Caption, Record, ShardSet, VideoTextDataModule
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, encode_texts, write_shard
from pipeline.tokenizer import TextTokenizer
from tests.every_model import Bench

PINNED = Path(__file__).with_name("batches.json")
WORDS = ["stir", "chop", "pour", "the", "The", "onion's", "pan,", "slowly", "café", "切菜", "[SEP]", "a\tb", ""]
WORDS += ['"so"', "}, {", *(f"word{number}" for number in range(40))]
STREAMS = {
    "toy": Extractor("toy", "drawn", 12),
    "fine": Extractor("fine", "drawn", 4, rate=2.5),
    "wide": Extractor("wide", "drawn", 1024),
    "regions": Extractor("drawn", "drawn", 6, 0.5, kind="regions", classes=4),
    "actions": Extractor("drawn", "drawn", 0, kind="actions", classes=3),
    "dense": Extractor("drawn", "drawn", 0, kind="dense_captions"),
}
TOY = {"video.features": "toy", "video.train_backbone": False}
FIRST_ROWS = {"video.long_clips": "first", "video.max_frames": 32}
BAGS = TOY | FIRST_ROWS | {"data.bag_size": 3, "data.max_tokens": 20}
ADDED = {f"stages.all.objectives.{name}": 1 for name in ("som", "match", "fom", "mfm_regression", "intra_mfm")}


@dataclasses.dataclass
class Case:
    model: str
    keys: dict
    shards: str = "{0}/features"
    stage: str | None = None
    seed: int = 7
    first_position: int = 30


CASES = {
    **{model: Case(model, TOY) for model in ("cbt", "hero", "univl", "victor", "videobert", "vlm")},
    "actbert": Case("actbert", TOY | {"data.regions": "auto", "data.actions": "auto"}),
    "decembert": Case("decembert", TOY | {"data.dense_captions": "auto"}),
    **{model: Case(model, {}, "{0}/videos") for model in ("clipbert", "vatt")},
    "univl on frames": Case("univl", {}, "{0}/videos"),
    "univl stage 1": Case("univl", TOY, stage="encoders"),
    "univl bags": Case("univl", BAGS),
    "univl wide": Case("univl", BAGS | {"video.features": "wide"}),
    "univl two streams": Case("univl", BAGS | {"video.features": "toy+fine"}),
    "univl added": Case("univl", BAGS | ADDED),
    "univl mixture": Case("univl", BAGS, "3*{0}/features::1*{0}/others"),
    "univl far on": Case("univl", BAGS, seed=2**40 + 1, first_position=2**32 - 20),
    "vlm many clips": Case("vlm", TOY | {"data.clips_per_video": 32, "video.long_clips": "first"}),
    "vlm alone": Case("vlm", TOY | {"data.clips_per_video": 9, "stages.all.objectives.mil_nce": 0}),
    "vlm wide": Case("vlm", TOY | {"data.clips_per_video": 8, "video.features": "wide"}),
}
PINNED_AS = {"MicroBatch": "ForwardPass", "AttentionMask": "Pattern"}


class Damaged(Record):
    def to_json(self):
        return b"{"


def write_shards(folder):
    """Every sixth record is bad, or is so for some models and some clips."""
    rng, clips = np.random.default_rng(0), ShardSet(Path(__file__).with_name("version-1") / "videos")

    def text(most):
        return " ".join(WORDS[number] for number in rng.integers(len(WORDS), size=rng.integers(most)))

    def narration(number, seconds):
        count, tenths = int(rng.integers(1, 3 + seconds // 3)), round(10 * seconds)
        if number % 7 == 3:
            return tuple(Caption(text(30)) for _ in range(count))
        starts = np.sort(rng.integers(tenths, size=count)).tolist()
        captions = [Caption(text(12), start / 10, (start + int(rng.integers(60))) / 10) for start in starts]
        if number % 5 == 1:  # Another wording, a caption with more fields, and one without times.
            captions[1:1] = [dataclasses.replace(captions[0], text=text(9)), Caption(text(9), 1, 2, "step", "s1")]
            captions.append(Caption(text(9)))
        return tuple(captions)

    def record(number, seconds):
        kind = Damaged if number % 24 == 5 else Record
        return kind(f"v{number}", () if number % 24 == 11 else narration(number, seconds), duration=seconds)

    def with_features(number):
        seconds = int(rng.integers(5, 1500 if number % 2 else 200)) / 10
        members = {}
        for name in ("toy", "fine", "wide", "regions"):
            stream = STREAMS[name]
            count = max(1, round(seconds * stream.rate) - 3 * (number % 4 == 0))
            rows = rng.integers(1, 256, (count, *[3] * (name == "regions"), stream.stored_width)) / 256
            if number % 24 in (17, 23):
                rows[:: 1 if number % 24 == 17 else 15, ..., -1] = np.inf
            members[f"{name}.npy"] = encode_features(rows)
        starts = range(0, round(seconds), 2)
        members["actions.json"] = encode_texts([Caption(WORDS[rng.integers(3)], s, s + 3) for s in starts], seconds)
        members["dense.json"] = encode_texts([Caption(text(6), s, s + 2) for s in starts for _ in range(2)], seconds)
        return record(number, seconds), members

    def with_video(number):
        return record(number, 3.0), {"mp4": clips[number % len(clips)].video_file().read()}

    for name, make, counts, manifest in (
        ("features", with_features, [3, 9, 1, 7, 5, 8, 4, 6, 5], {"streams": STREAMS}),
        ("others", with_features, [7], {"streams": STREAMS}),
        ("videos", with_video, [5, 8], {"video": clips.video}),
    ):
        (folder / name).mkdir()
        parts = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
        shards = [write_shard(folder / name / f"shard-{n:06d}.tar", map(make, p.tolist())) for n, p in enumerate(parts)]
        Manifest(shards, **manifest).write(folder / name)
    return folder


def stored_vocabulary(texts, max_words):
    """What the first release counted, and its runs therefore bring with them. It has no accents and no rare letters."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)))
    words = sorted(counts, key=lambda word: (-counts[word], word))[:max_words]
    special, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], sorted(set("".join(words)))
    pieces = dict.fromkeys([*special, *words, *letters, *(f"##{letter}" for letter in letters)])
    tokenizer = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.add_special_tokens(special)
    return TextTokenizer(tokenizer.to_str())


def micro_batches_of(case, folder, workers=0):
    shards = case.shards.format(folder)
    with mock.patch.object(TextTokenizer, "counted", stored_vocabulary):
        bench = Bench.new(case.model, shards, case.keys | {"model.counted_words": 30})
    stage = bench.recipe.stages[case.stage or bench.stage]
    collator = bench.collator(tuple(stage.weights), **vars(bench.recipe.data_in(case.stage or bench.stage)))
    options = {"steps": 1 if "videos" in shards else 4, "seed": case.seed, "first_position": case.first_position}
    data = VideoTextDataModule(bench.shards, collator, BatchPlan(15, 3, 3), workers=workers, **options)
    with closing(data.train_dataloader()) as loader:
        return list(loader)


def leaves(value, fields, path=""):
    """Each tensor and plain value with its path. A class that `fields` lacks is added to it."""
    if dataclasses.is_dataclass(value):
        kind = PINNED_AS.get(type(value).__name__, type(value).__name__)
        for name in fields.setdefault(kind, [field.name for field in dataclasses.fields(value)]):
            yield from leaves(
                getattr(value, name if hasattr(value, name) else name.replace("pattern", "mask")),
                fields,
                f"{path}.{name}",
            )
    elif isinstance(value, dict | tuple | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, fields, f"{path}[{key}]")
    else:
        yield path, value


def digests(micro_batches, fields):
    """One for each field of the batch, so that a failure says where to look."""
    found = {}
    for one in micro_batches:
        for path, value in leaves(one, fields):
            digest = found.setdefault(".".join(path.split("[")[0].split(".")[1:3]), hashlib.sha256())
            if isinstance(value, torch.Tensor):
                is_decoded = value.dtype == torch.uint8 or path.endswith("audio.values")
                value = value.dtype, tuple(value.shape), None if is_decoded else value.numpy().tobytes()
            digest.update(repr((path, value)).encode())
    return {name: digest.hexdigest()[:8] for name, digest in found.items()}


if __name__ == "__main__":
    print(f"pinning the batches of {Path(pipeline.__file__).parents[1]}")
    with tempfile.TemporaryDirectory() as scratch:
        folder, fields = write_shards(Path(scratch)), {}
        pinned = {name: digests(micro_batches_of(case, folder), fields) for name, case in CASES.items()}
    rows = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in {"fields": fields, **pinned}.items())
    PINNED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
