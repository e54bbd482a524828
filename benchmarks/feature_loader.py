"""UniVL-ready pairs a second from one worker, beside the first release and a plain webdataset pipeline."""

import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

from benchmarks import loader_rate
from benchmarks.setting import BERT_WORDS, Setting, markdown, medians, tokenizer_of
from benchmarks.univl_step import PAPER_SLOTS
from pipeline.measuring.synthetic_shards import WORDS, write_synthetic_shards
from pipeline.recipe_loading import load_recipe
from pipeline.tokenizer import TextTokenizer

_RECORDS, _SPOKEN_WORDS = 400, 20_000
_RELEASED = "9960ccc"
_ROOT = Path(__file__).resolve().parents[1]


class PlainPairs:
    """From a sample of webdataset to a padded bag, with the same merging and the same three corruptions as ours."""

    def __init__(self, tokenizer: TextTokenizer, data: Any) -> None:
        self._own, self._data, self._rng = tokenizer, data, np.random.default_rng(0)
        self._tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.definition))

    def __call__(self, sample: dict[str, Any]) -> dict[str, np.ndarray]:
        captions, features = json.loads(sample["json"])["captions"], np.load(io.BytesIO(sample["synthetic.npy"]))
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
    recipe, tokenizer = load_recipe(loader_rate.RECIPE), tokenizer_of(BERT_WORDS)
    data = recipe.data_in(loader_rate.STAGE)
    records = recipe.stages[loader_rate.STAGE].group_size * loader_rate.GROUPS_PER_MICRO_BATCH
    rows, words = [], [*WORDS, *(f"w{number}" for number in range(_SPOKEN_WORDS))]
    with ExitStack() as stack:
        folder, scratch = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        tars = [str(tar) for tar in write_synthetic_shards(recipe, folder, _RECORDS, words=words).glob("*.tar")]
        (definition := scratch / "tokenizer.json").write_text(tokenizer.definition)
        ours = stack.enter_context(_timer(_ROOT, folder, definition))
        older = _as_version_1(folder, scratch / "shards")
        released = stack.enter_context(_timer(scratch, older, definition)) if _unpack_release(scratch) else None
        for _ in range(setting.rounds):
            (rate, cpu_rate), others = ours(), {"released": released()} if released else {}
            samples = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).map(PlainPairs(tokenizer, data))
            batches = DataLoader(samples.shuffle(100), records, num_workers=1)
            others["plain"] = loader_rate.pairs_a_second(batches, records * data.bag_size)
            rows.append(row := {"pairs_per_second": rate})
            for name, (theirs, their_cpu_rate) in others.items():
                row |= {f"{name}_pairs_per_second": theirs, f"vs_{name}": rate / theirs}
                row[f"vs_{name}_in_cpu_time"] = cpu_rate / their_cpu_rate
    return medians(rows, "loader_")


def table(figures: dict[str, float], setting: Setting) -> str:
    columns = {"One worker": "UniVL pairs a second", "vidlang": f"{figures['loader_pairs_per_second']:,.0f}"}
    for title, name in (("The first release", "released"), ("Plain webdataset", "plain")):
        if ratio := figures.get(f"loader_vs_{name}"):
            columns[title] = f"{figures[f'loader_{name}_pairs_per_second']:,.0f} ({ratio:.2f} times)"
    note = f"\n\nThe first release was not timed, as this folder's history lacks commit {_RELEASED}."
    return markdown(list(columns), [list(columns.values())]) + note * ("loader_vs_released" not in figures)


def _as_version_1(shards: Path, folder: Path) -> Path:
    """The same tars without their checksums, as the first release reads them."""
    folder.mkdir()
    for path in shards.glob("*.tar"):
        (folder / path.name).symlink_to(path)
    for path in shards.glob("*.json"):
        fields = {name: value for name, value in json.loads(path.read_text()).items() if name != "checksums"}
        (folder / path.name).write_text(json.dumps(fields | {"version": 1}))
    return folder


def _unpack_release(folder: Path) -> bool:
    command = ["git", "-C", str(_ROOT), "archive", _RELEASED, "datamodules", "pipeline", "recipes"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return False
    subprocess.run(["tar", "-x", "-C", str(folder)], input=archive, check=True)
    return True


@contextmanager
def _timer(tree: Path, shards: Path, tokenizer: Path) -> Iterator[Callable[[], tuple[float, ...]]]:
    """A function that times one round of the loader in `tree`. Its process sleeps between rounds."""
    command = [sys.executable, "-P", loader_rate.__file__, str(shards), str(tokenizer)]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as timer:

        def answer() -> str:
            assert timer.stdout is not None
            if not (line := timer.stdout.readline().strip()):
                raise RuntimeError(f"the loader in {tree} failed, with the error above")
            return line

        def one_round() -> tuple[float, ...]:
            print(file=timer.stdin, flush=True)
            return tuple(map(float, answer().split()))

        if (imported := Path(answer())) != tree.resolve():
            raise RuntimeError(f"Python took the loader from {imported}, not from {tree}")
        yield one_round
