"""A trained model on video files, without the trainer."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from datamodules.batches.video_files import VideoFiles
from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.core.progress import with_progress
from datamodules.evaluation_data import read_records
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.backbones.catalogue import needs_file
from pipeline.config.task import FineTuning
from pipeline.core.devices import inferring, pick_device
from pipeline.core.naming import is_index
from pipeline.core.readiness import warning_if_untrained
from pipeline.hub.exporting import Location, find_model
from pipeline.hub.search_index import Found as Found
from pipeline.hub.search_index import SearchIndex
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Seen
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader, reading_any, with_backbone
from pipeline.tasks.common.base import Task
from pipeline.tasks.common.matching import EMBEDDINGS, Matcher
from pipeline.tasks.common.sweep import batches_of, readable
from pipeline.tasks.registry import find_task
from pipeline.tasks.tuning import settings_for

Videos = Location | Sequence[Location] | ShardSet
"""Video or picture files, a folder of them, or shards."""


PART_VIDEOS = 2**15
_PART_SECONDS = 600
"""The most work that a kill may cost an index."""


@dataclass(frozen=True)
class Model(SavedModel):
    """Each video is one clip, sampled as in evaluation. An unreadable one raises UserError, unless `skipped` is given:
    then it is added to that list and left out.
    """

    device: str = "auto"
    workers: int = 1
    """Decoding processes, in which a decoder that hangs or crashes costs only its video."""
    _networks: dict[bool, Network] = field(default_factory=dict, init=False, compare=False, repr=False)

    def embed_texts(self, texts: str | Sequence[str]) -> Tensor:
        """`(texts, width)`. The dot product with a video's embedding scores the pair."""
        self._matcher.method(EMBEDDINGS)
        with inferring(pick_device(self.device)):
            return self._matcher.text_embeddings(self._network(self), self._sentences(texts))

    def embed_videos(self, videos: Videos) -> Tensor:
        """`(videos, width)`."""
        self._matcher.method(EMBEDDINGS)
        return torch.stack([row for _, row in self._each(videos, "retrieval", self._matcher.clip_embeddings)])

    def score(self, texts: str | Sequence[str], videos: Videos, method: str = "auto") -> Tensor:
        """`(texts, videos)`, higher for a better match. `method` is `embeddings` or `pairs`."""
        return torch.stack([column for _, column in self._scored(texts, videos, method, None)], 1)

    def index(self, videos: Videos, out: Location, skipped: list[Problem] | None = None) -> int:
        """Add the videos that it lacks to the search index in `out`, or to a new one. Returns how many those were."""
        self._matcher.method(EMBEDDINGS)
        index = SearchIndex.for_weights(out, self._index_digest)
        before, since, waiting = len(index), time.monotonic(), {}
        embedded = self._stream(videos, "retrieval", self._matcher.clip_embeddings, skipped, set(index.names()))
        with closing(embedded), closing(with_progress(embedded, "Indexing", None, transient=True)) as results:
            for name, embedding in results:
                waiting[name] = embedding
                if len(waiting) == PART_VIDEOS or time.monotonic() - since > _PART_SECONDS:
                    index.add(list(waiting), torch.stack(list(waiting.values())).numpy())
                    since, waiting = time.monotonic(), {}
        if waiting:
            index.add(list(waiting), torch.stack(list(waiting.values())).numpy())
        return len(index) - before

    def search(
        self,
        query: str,
        videos: Videos | SearchIndex,
        top: int = 10,
        method: str = "auto",
        skipped: list[Problem] | None = None,
    ) -> list[Found]:
        """The best matches, best first. `videos` may be a search index, or its folder."""
        if isinstance(videos, str | os.PathLike) and is_index(videos):
            videos = SearchIndex(videos)
        if isinstance(videos, SearchIndex):
            if method not in ("auto", EMBEDDINGS):
                raise UserError(f"an index holds only embeddings; leave out the method {method}, or name the videos")
            return videos.made_by(self._index_digest).nearest(self.embed_texts(query)[0].numpy(), top)
        found = [Found(name, float(score)) for name, score in self._scored(query, videos, method, skipped)]
        return sorted(found, key=lambda one: -one.score)[:top]

    def caption(self, videos: Videos, **settings: Any) -> list[str]:
        """`settings` are keys of the `task` section, such as `beams`."""
        return [caption for _, caption in self.named_captions(videos, None, **settings)]

    def named_captions(self, videos: Videos, skipped: list[Problem] | None, **settings: Any) -> list[tuple[str, str]]:
        task: Any = self._task("captioning", settings)
        task.prepare()
        return self._each(videos, "captioning", task.write, skipped)

    def _scored(
        self, texts: str | Sequence[str], videos: Videos, method: str, skipped: list[Problem] | None
    ) -> list[tuple[str, Tensor]]:
        matcher, sentences = self._matcher, self._sentences(texts)
        method = matcher.direct_method(method)
        return self._each(
            videos, "retrieval", lambda net, seen: matcher.matrix(net, method, sentences, seen).T, skipped
        )

    def _each(
        self,
        videos: Videos,
        task: str,
        compute: Callable[[Network, list[Seen]], Any],
        skipped: list[Problem] | None = None,
    ) -> list[tuple[str, Any]]:
        results = list(self._stream(videos, task, compute, skipped))
        if skipped and not results:
            raise UserError(f"cannot use {skipped[0].key}: {skipped[0].reason}")
        return results

    def _stream(
        self,
        videos: Videos,
        task: str,
        compute: Callable[[Network, list[Seen]], Any],
        skipped: list[Problem] | None,
        known: Container[str] = (),
    ) -> Generator[tuple[str, Any], None, None]:
        shards = videos if isinstance(videos, ShardSet) else VideoFiles.of(videos)
        model = reading_any(self, shards) if shards is videos else self._for_files
        try:
            viewer = self._task(task).viewer(open_reader(model.spec, shards, "video"))
        except UserError as error:
            if shards is videos:
                raise
            needs = f"this {self.spec.architecture} reads a stream that only shards hold"
            raise UserError(f"{needs}, so `vidlang prepare` the videos first. Then: {error}") from error
        network = self._network(model)

        def read(_: int, stored: StoredRecord) -> list[_Video]:
            if (stored.record.video_id if shards is videos else stored.key) in known:  # A file is not even opened.
                return []
            return [_Video(stored.record.video_id, viewer.see(stored, [(0.0, stored.record.duration)], None))]

        problems = [] if skipped is None else skipped
        with closing(read_records(shards, read, range(len(shards)), self.workers)) as clips:
            for batch in batches_of(readable(clips, problems)):
                if problems and skipped is None:
                    break
                with inferring(pick_device(self.device)):
                    results = compute(network, [one.seen[0] for one in batch])
                yield from zip((one.name for one in batch), results, strict=True)
        if problems and skipped is None:
            raise UserError(f"cannot use {problems[0].key}: {problems[0].reason}")

    def _network(self, model: SavedModel) -> Network:
        if (key := model.spec.has_backbone) not in self._networks:
            self._networks[key] = warning_if_untrained(model.build()).to(pick_device(self.device))
            if towers := self._networks[key].towers:
                towers.caches_texts = False  # A user's queries stay off the disk.
        return self._networks[key]

    def _task(self, name: str, settings: dict[str, Any] | None = None) -> Task:
        config, tuned = settings_for(self, name, settings or {})
        return find_task(name)(self.spec, self.tokenizer, FineTuning(config, tuned.objectives if tuned else [], {}))

    @lazy
    def _for_files(self) -> SavedModel:
        """With the recorded backbone, which is loaded once."""
        return reading_any(self, VideoFiles([], "the videos"))

    @lazy
    def _index_digest(self) -> str:
        """Without a backbone that came from a file, so that a query needs no such file."""
        if not needs_file(self.spec.extractor):
            return self.digest
        own = {name: tensor for name, tensor in self.weights.items() if not name.startswith("backbone.")}
        return SavedModel(self.spec, own, self.text).digest

    @lazy
    def _matcher(self) -> Matcher:
        return Matcher(self.spec, self._task("retrieval").downstream)

    def _sentences(self, texts: str | Sequence[str]) -> list[Any]:
        if not texts:
            raise UserError("there is no text; give at least one word")
        return [self._matcher.downstream.sentence(text) for text in ([texts] if isinstance(texts, str) else texts)]


class _Video(NamedTuple):
    name: str
    seen: list[Seen]


def load(
    path: Location, *, best: bool = False, device: str = "auto", workers: int = 1, video_weights: Location | None = None
) -> Model:
    """The model in an export, a Hugging Face Hub repository, one checkpoint, or a run: its newest, or its best.

    `video_weights` is the file of its backbone, if it knows features whose extractor cannot be downloaded.
    """
    saved = with_backbone(find_model(path, best=best).model(), video_weights)
    return Model(saved.spec, saved.weights, saved.text, device, workers)
