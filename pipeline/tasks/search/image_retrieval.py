"""Finding a video from its cover picture, which the model embeds as a video of one frame."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.core.lazy import lazy
from datamodules.core.record import Item, Record, Segment
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Seen
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskBatch
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.matching import EMBEDDINGS
from pipeline.tasks.common.ranking import Rows
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer
from pipeline.tasks.search.retrieval import Retrieval


class ImageRetrieval(Retrieval):
    objectives = (EMBEDDINGS,)
    needs = "video"
    keys = ("pictures",)
    reverse = "video_to_image/"

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [Segment()]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        return [Example((0.0, record.duration), [record.video_id])]

    def prepare(self) -> None:
        if self.config.method not in ("auto", EMBEDDINGS):
            raise UserError("image_retrieval ranks by embeddings; leave out task.method")
        self.config = replace(self.config, method="embeddings")
        super().prepare()
        _ = self._pictures

    def see(
        self, stored: StoredRecord, viewer: Viewer, examples: Sequence[Example], rng: np.random.Generator | None
    ) -> list[list[Seen]]:
        shards, numbers, pictures = self._pictures
        if stored.key not in numbers:
            raise BadSample(f"{shards.location} has no picture of its id")
        picture = shards[numbers[stored.key]]
        return [
            [
                *super().see(stored, viewer, examples, rng)[0],
                *pictures.see(picture, [(0, picture.record.duration)], rng),
            ]
        ]

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        videos, pictures = (self.downstream.clips([case.seen[side] for case in cases]) for side in (0, 1))
        return TaskBatch(videos, pictures, groups)

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        sides = tuple(self.matcher.embed_clips(network, side) for side in (batch.targets, batch.inputs))
        return Losses({}, {EMBEDDINGS: sides})

    def embeddings(self, network: Network, sweep: Sweep) -> tuple[list[Case], Rows, Rows]:
        def embed(cases: list[Case]) -> list[tuple[np.ndarray, ...]]:
            sides = (self.matcher.clip_embeddings(network, [case.seen[side] for case in cases]) for side in (0, 1))
            return list(zip(*(side.numpy() for side in sides), strict=True))

        results = sweep.map(embed)
        return [case for case, _ in results], [both[1] for _, both in results], [both[0] for _, both in results]

    @lazy
    def _pictures(self) -> tuple[ShardSet, dict[str, int], Viewer]:
        if self.config.pictures is None:
            raise UserError("image_retrieval needs the pictures, under their videos' ids; add --task.pictures SHARDS")
        shards = ShardSet(self.config.pictures)
        numbers = {stored.key: number for number, stored in enumerate(shards)}
        return shards, numbers, self.viewer(open_reader(self.spec, shards, "video"))
