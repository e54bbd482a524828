"""UniVL-ready pairs a second from one worker, beside a plain webdataset pipeline on the same tars."""

import io
import json
import tempfile
import time
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

from benchmarks.setting import BERT_WORDS, Setting, markdown, medians, tokenizer_of
from benchmarks.univl_step import PAPER_SLOTS
from datamodules import BatchPlan, ShardSet, VideoTextDataModule
from datamodules.clip_readers import FeatureReader, RowGrid
from pipeline.config.recipe import load_recipe
from pipeline.measuring.drawn_shards import WORDS, draw_shards
from pipeline.models.univl.batch import UniVLBuilder
from pipeline.tokenizer import TextTokenizer

_RECORDS, _WARM_BATCHES, _TIMED_BATCHES = 400, 5, 100
_SPOKEN_WORDS = 20_000


class PlainPairs:
    """From a sample of webdataset to a padded bag, with the same merging and the same three corruptions as ours."""

    def __init__(self, tokenizer: TextTokenizer, data: Any) -> None:
        self._own, self._data, self._rng = tokenizer, data, np.random.default_rng(0)
        self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.definition))

    def __call__(self, sample: dict[str, Any]) -> dict[str, np.ndarray]:
        captions, features = json.loads(sample["json"])["captions"], np.load(io.BytesIO(sample["drawn.npy"]))
        first = self._rng.integers(len(captions) - self._data.bag_size + 1)
        pairs = [self._pair(captions, first + number, features) for number in range(self._data.bag_size)]
        return {name: np.stack([pair[name] for pair in pairs]) for name in pairs[0]}

    def _pair(self, captions: list[dict[str, Any]], centre: int, features: np.ndarray) -> dict[str, np.ndarray]:
        left = right = centre
        while captions[right]["end"] - captions[left]["start"] < self._data.min_clip_seconds:
            left, right = (left, right + 1) if right + 1 < len(captions) else (left - 1, right)
        text = " ".join(caption["text"] for caption in captions[left : right + 1])
        text_slots, video_slots = PAPER_SLOTS
        words = self._tokenizer(text, add_special_tokens=False, truncation=True, max_length=text_slots - 2)["input_ids"]
        ids, video = np.zeros(text_slots, np.int64), np.zeros((video_slots, features.shape[1]), np.float16)
        ids[: len(words) + 2] = [self._own.cls_id, *words, self._own.sep_id]
        rows = features[int(captions[left]["start"]) : int(captions[right]["end"]) + 1][:video_slots]
        video[: len(rows)] = rows
        (masked, labels), video_mask = self._masked(ids, len(words)), np.arange(video_slots) < len(rows)
        return {
            "ids": ids,
            "text_mask": ids > 0,
            "masked_ids": masked,
            "labels": labels,
            "decoder_ids": self._masked(ids, len(words))[0],
            "video": video,
            "video_mask": video_mask,
            "hidden_frames": video_mask & (self._rng.random(video_slots) < self._data.frame_mask_rate),
        }

    def _masked(self, ids: np.ndarray, words: int) -> tuple[np.ndarray, np.ndarray]:
        selected = self._rng.random(len(ids)) < self._data.word_mask_rate
        selected[0] = selected[words + 1 :] = False
        treat, other = self._rng.random(len(ids)), self._rng.integers(self._own.size, size=len(ids))
        changed = np.where(treat < 0.8, self._own.mask_id, np.where(treat < 0.9, other, ids))
        return np.where(selected, changed, ids), np.where(selected, ids, -100)


def measure(setting: Setting) -> dict[str, float]:
    recipe, tokenizer = load_recipe("univl/paper"), tokenizer_of(BERT_WORDS)
    stage, data = recipe.stages["joint"], recipe.data_in("joint")
    plan = BatchPlan(stage.group_size * stage.groups_per_pass, stage.group_size, stage.groups_per_pass)
    reader = FeatureReader(RowGrid(1, recipe.video.max_frames), "drawn", 1)
    builder = UniVLBuilder(data, tokenizer, reader, tuple(stage.weights))

    def pairs_a_second(batches: Iterable[Any]) -> float:
        times = [time.perf_counter() for _ in islice(batches, _WARM_BATCHES + _TIMED_BATCHES + 1)]
        return _TIMED_BATCHES * plan.global_batch_size * data.bag_size / (times[-1] - times[_WARM_BATCHES])

    rows, words = [], [*WORDS, *(f"w{number}" for number in range(_SPOKEN_WORDS))]
    with tempfile.TemporaryDirectory() as name:
        folder = draw_shards(recipe, Path(name), _RECORDS, words=words)
        tars = [str(tar) for tar in folder.glob("*.tar")]
        for _ in range(setting.rounds):
            ours = VideoTextDataModule(ShardSet(folder), builder, plan, steps=10**6, workers=1)
            with closing(ours.train_dataloader()) as loader:
                rate = pairs_a_second(loader)
            samples = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).map(PlainPairs(tokenizer, data))
            plain = pairs_a_second(DataLoader(samples.shuffle(100), plan.global_batch_size, num_workers=1))
            rows.append({"pairs_per_second": rate, "plain_pairs_per_second": plain, "vs_plain": rate / plain})
    return medians(rows, "loader_")


def table(figures: dict[str, float], setting: Setting) -> str:
    plain = f"{figures['loader_plain_pairs_per_second']:,.0f} ({figures['loader_vs_plain']:.2f} times)"
    row = ["UniVL pairs a second", f"{figures['loader_pairs_per_second']:,.0f}", plain]
    return markdown(["One worker", "vidlang", "Plain webdataset"], [row])
