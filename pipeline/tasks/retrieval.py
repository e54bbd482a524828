"""Text-to-video retrieval, by embeddings or by scoring pairs: every caption is a query over every clip of the set."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.clip_readers import ClipReader
from datamodules.clips import distinct_clips
from datamodules.errors import BadSample, UserError
from datamodules.evaluation_data import LabelledClip, read_clips
from datamodules.loading import DEADLINE_SECONDS, to_device
from datamodules.progress import with_progress
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.shards.writer import Problem
from pipeline.devices import autocast, pick_device, pick_precision
from pipeline.exporting import load
from pipeline.layers.attention import Pattern
from pipeline.layers.packing import pack
from pipeline.models.base import Network
from pipeline.models.pairs import DualEncoder, PairRanker
from pipeline.tasks.ranking import chance_scores, ranking_scores, ranks_of
from pipeline.tokenizer import TextTokenizer
from pipeline.training.cluster import Cluster
from pipeline.video_input import open_reader, with_backbone_if_needed

_BATCH_CLIPS = 64
_BATCH_BYTES = 2**24


@dataclass(frozen=True)
class RetrievalResult:
    scores: dict[str, float]
    chance: dict[str, float]
    queries: int
    clips: int
    unreadable: list[Problem]

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields.pop("scores") | fields


class _Embedded(NamedTuple):
    videos: Tensor
    texts: Tensor
    captions_per_clip: list[int]


class _Scored(NamedTuple):
    scores: Tensor
    """`(all queries, clips)`."""
    records: list[int]


@dataclass(frozen=True)
class RetrievalSet:
    shards: ShardSet
    reader: ClipReader
    tokenizer: TextTokenizer
    max_tokens: int
    workers: int = 0
    paired_captions: int | None = None
    """A model that scores pairs gets only this many of each clip's captions, as its work grows with their product."""
    deadline: float = DEADLINE_SECONDS

    def score(
        self,
        network: Network,
        cluster: Cluster,
        watch: Callable[[Iterable[LabelledClip | Problem]], Iterable[LabelledClip | Problem]] = iter,
    ) -> RetrievalResult:
        """Every rank must call this, with an unsharded network in evaluation mode. All get the same result."""
        if isinstance(network, DualEncoder):
            process: Callable[[list[LabelledClip]], Any] = partial(self._embed, network, cluster.device)
        elif isinstance(network, PairRanker):
            queries = self._queries()
            texts = [text for clips in queries.values() for captions in clips for text in captions]
            process = partial(self._score_pairs, network, cluster.device, texts)
        else:
            raise UserError(f"{type(network).__name__} neither embeds texts and videos nor scores pairs of them")
        unreadable: list[Problem] = []
        records = range(cluster.rank, len(self.shards), cluster.world_size)
        with closing(read_clips(self.shards, self.reader, records, self.workers, self.deadline)) as clips:
            embedded = [process(batch) for batch in _batches(watch(clips), unreadable)]
        everyone = cluster.gather((embedded, unreadable))
        embedded = [batch for batches, _ in everyone for batch in batches]
        unreadable = sorted((problem for _, problems in everyone for problem in problems), key=lambda p: p.key)
        if not embedded:
            first = unreadable[0]
            raise UserError(f"no clip in {self.shards.location} can be scored; the first, {first.key}: {first.reason}")

        if not isinstance(network, DualEncoder):
            return _rank_pairs(embedded, queries, unreadable)
        videos, embeddings = torch.cat([b.videos for b in embedded]), torch.cat([b.texts for b in embedded])
        right = torch.repeat_interleave(torch.tensor([count for b in embedded for count in b.captions_per_clip]))
        scores = ranking_scores(*(tensor.to(cluster.device) for tensor in (embeddings, videos, right)))
        return RetrievalResult(scores, chance_scores(len(videos)), len(embeddings), len(videos), unreadable)

    @torch.no_grad()
    def _embed(self, network: DualEncoder, device: torch.device, clips: list[LabelledClip]) -> _Embedded:
        video, frames = pack([clip.video for clip in clips])
        ids, tokens = pack([self.tokenizer.sentence(text, self.max_tokens) for clip in clips for text in clip.captions])
        with autocast(device, pick_precision("auto", device)):
            videos = network.embed_video(*to_device((video, Pattern.full(frames)), device))
            texts = network.embed_text(*to_device((ids, Pattern.full(tokens)), device))
        return _Embedded(videos.float().cpu(), texts.float().cpu(), [len(clip.captions) for clip in clips])

    def _queries(self) -> dict[int, list[list[np.ndarray]]]:
        """For each record, the sentences of each of its clips."""
        queries = {}
        for number, stored in enumerate(self.shards):
            with suppress(BadSample):  # Reading its clips names it.
                clips = [captions[: self.paired_captions] for captions in _captions_by_clip(stored)]
                queries[number] = [[self.tokenizer.sentence(text, self.max_tokens) for text in one] for one in clips]
        return queries

    @torch.no_grad()
    def _score_pairs(
        self, network: PairRanker, device: torch.device, texts: list[np.ndarray], clips: list[LabelledClip]
    ) -> _Scored:
        with autocast(device, pick_precision("auto", device)):
            scores = network.score_pairs(texts, [clip.video for clip in clips])
        return _Scored(scores.float().cpu(), [clip.record for clip in clips])


def _captions_by_clip(stored: StoredRecord) -> list[list[str]]:
    """Untimed captions need no duration, which in another program's tar only an unguarded decoder could tell."""
    if all(caption.start is None for caption in stored.captions):
        return [[caption.text for caption in stored.captions]]
    return list(distinct_clips(stored.record).values())


def _rank_pairs(
    scored: list[_Scored], queries: dict[int, list[list[np.ndarray]]], unreadable: list[Problem]
) -> RetrievalResult:
    records = [record for batch in scored for record in batch.records]
    # A record's clips are neighbours, in the order of its queries.
    first_clip = {record: number for number, record in reversed(list(enumerate(records)))}
    right = torch.tensor(
        [
            first_clip[record] + clip if record in first_clip else -1
            for record, clips in queries.items()
            for clip, captions in enumerate(clips)
            for _ in captions
        ]
    )
    scores, right = torch.cat([batch.scores for batch in scored], 1)[right >= 0], right[right >= 0]
    chance = chance_scores(len(records))
    return RetrievalResult(ranks_of([(scores, right)]), chance, len(right), len(records), unreadable)


def _batches(items: Iterable[LabelledClip | Problem], unreadable: list[Problem]) -> Iterator[list[LabelledClip]]:
    batch: list[LabelledClip] = []
    for item in items:
        if isinstance(item, Problem):
            unreadable.append(item)
            continue
        batch.append(item)
        if len(batch) == _BATCH_CLIPS or sum(clip.video.nbytes for clip in batch) >= _BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def evaluate_retrieval(
    model: str | os.PathLike[str],
    shards: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str = "auto",
    workers: int = 1,
    allow_other_extractor: bool = False,
) -> RetrievalResult:
    """Score a run, a checkpoint or an export on every clip of `shards`."""
    shard_set, saved = ShardSet(shards), load(model, best=best)
    video = replace(saved.spec.video, features="auto", allow_other_extractor=allow_other_extractor)
    saved = with_backbone_if_needed(replace(saved, spec=replace(saved.spec, video=video)), shard_set)
    shard_set.require_whole()
    reader = open_reader(saved.spec, shard_set)
    cluster = Cluster(pick_device(device))
    retrieval = RetrievalSet(shard_set, reader, saved.tokenizer, saved.spec.data.max_tokens, workers)
    return retrieval.score(
        saved.build().to(cluster.device), cluster, lambda clips: with_progress(clips, "Embedding", None)
    )
