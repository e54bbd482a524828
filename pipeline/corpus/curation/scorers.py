"""What judges how well a text fits a clip: a public image-text model, or a model that vidlang trained."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from datamodules.batches.clip_readers import FeatureReader, Span
from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.backbones.hub import weights_label
from pipeline.backbones.towers.text import TextTower
from pipeline.config.task import FineTuning, TaskConfig
from pipeline.core import naming
from pipeline.core.devices import DTYPES, Precision, inferring
from pipeline.hub.exporting import find_model
from pipeline.models.common.downstream import Members
from pipeline.models.common.video_input import open_reader, reading_any
from pipeline.tasks.common.examples import in_batches
from pipeline.tasks.common.matching import EMBEDDINGS, Matcher
from pipeline.tasks.registry import find_task


class Scorer(Protocol):
    decodes: bool
    """Whether `read` decodes video, which a guarded process must then do, for few spans at a time."""

    def read(self, stored: StoredRecord, spans: Sequence[Span]) -> Sequence[Any]: ...

    def score(self, texts: Sequence[str], clips: Sequence[Any], members: Members) -> np.ndarray:
        """For each pair of a text and a clip that `members` lists. Higher is better."""


def is_image_text(name: str) -> bool:
    """Or else it is vidlang's own."""
    folder = naming.download(name, [naming.CONFIG_NAME]) if naming.is_hub_name(name) else name
    with suppress(OSError, ValueError, TypeError):
        return "model_type" in json.loads(Path(folder, naming.CONFIG_NAME).read_bytes())
    return False


def stream_of(name: str, shards: ShardSet) -> str | None:
    """The stored embeddings that this image-text model made of the frames."""
    label = weights_label(name)
    return next((stream for stream, made_by in shards.streams_of("features").items() if made_by.weights == label), None)


class ImageTextScorer:
    """The cosine between a text and the mean of a clip's frames."""

    decodes = False

    def __init__(self, name: str, shards: ShardSet, device: torch.device, precision: Precision) -> None:
        self._stream = stream_of(name, shards) or ""
        self._extractor = shards.streams[self._stream]
        self._tower = TextTower(name).to(device, DTYPES[precision])
        self._at_once = 512 if device.type == "cuda" else 64

    def read(self, stored: StoredRecord, spans: Sequence[Span]) -> Sequence[Any]:
        table = stored.rows(self._stream, self._extractor)
        # The rows whose frame lies in the span, or else the next one.
        firsts, stops = np.ceil(np.array(spans).T * self._extractor.rate - 0.5).astype(int)
        firsts = firsts.clip(0, len(table) - 1)
        stops, least = np.maximum(stops.clip(0, len(table)), firsts + 1), int(firsts.min())
        rows = _unit(table.read(least, int(stops.max())).astype(np.float32))
        sums = np.concatenate([np.zeros((1, rows.shape[1])), rows.cumsum(0, np.float64)])
        return list(_unit(sums[stops - least] - sums[firsts - least]).astype(np.float32))

    @torch.inference_mode()
    def score(self, texts: Sequence[str], clips: Sequence[Any], members: Members) -> np.ndarray:
        embedded = torch.cat([self._tower(some).float().cpu() for some in in_batches(texts, self._at_once)])
        return np.einsum("ij,ij->i", _unit(embedded.numpy())[members[0]], np.stack(clips)[members[1]])


class ExportScorer:
    """The cosine between its embeddings or, for a model that has none, its own score for the pair."""

    def __init__(self, name: str, shards: ShardSet, device: torch.device) -> None:
        model = reading_any(find_model(name).model(), shards)
        task = find_task("retrieval")(model.spec, model.tokenizer, FineTuning(TaskConfig("retrieval"), [], {}))
        self._matcher = Matcher(model.spec, task.downstream)
        self._method = self._matcher.direct_method("auto")
        reader = open_reader(model.spec, shards, "video")
        # Speech beside the frames would give a narration away.
        self._viewer = replace(task.viewer(reader), subtitles=False)
        self.decodes = not isinstance(getattr(reader, "video", reader), FeatureReader)
        self._network, self._device = model.build().to(device), device

    def read(self, stored: StoredRecord, spans: Sequence[Span]) -> Sequence[Any]:
        return self._viewer.see(stored, spans, None)

    def score(self, texts: Sequence[str], clips: Sequence[Any], members: Members) -> np.ndarray:
        matcher, network = self._matcher, self._network
        sentences = [matcher.downstream.sentence(text) for text in texts]
        with inferring(self._device):
            if self._method != EMBEDDINGS:
                return matcher.listed(network, sentences, clips, members).float().numpy()
            sides = matcher.text_embeddings(network, sentences), matcher.clip_embeddings(network, clips)
            return F.cosine_similarity(sides[0][members[0]], sides[1][members[1]]).numpy()


def require_frames(name: str, shards: ShardSet, hosts: int) -> None:
    """For an image-text model whose embeddings of the frames are not stored yet."""
    if shards.video is None:
        raise UserError(
            f"{name} judges frames, and {shards.location} has no video; give --scorer a model that you trained on "
            "these features, or `none`"
        )
    if hosts > 1:
        raise UserError(
            f"several hosts need the frames' embeddings first; run `vidlang extract {shards.location} --backbone "
            f"{name} --out DIR` on them, and then curate DIR"
        )


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-12)[:, None]
