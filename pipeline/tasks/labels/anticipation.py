"""Naming an action before it starts, from the seconds that lead up to it."""

from collections.abc import Sequence

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.record import Item, Record
from pipeline.config.task import TaskConfig
from pipeline.models.common.downstream import Downstream
from pipeline.tasks.common.examples import Example
from pipeline.tasks.common.viewing import Viewer
from pipeline.tasks.labels.classification import Classification


class Anticipation(Classification):
    needs = "timed labels with video before them"
    keys = ("multi_label", "observed_seconds", "gap_seconds")

    @classmethod
    def downstream_for(cls, architecture: str, config: TaskConfig) -> type[Downstream]:
        if config.subtitles:
            raise UserError("a subtitle may run on into the action to anticipate; use --task.subtitles false")
        return super().downstream_for(architecture, config)

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [label for label in super().items(record) if label.start]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        """Whole rows only, as one that reached into the gap would show what follows."""
        rows = min(max(1, round(self.config.observed_seconds * viewer.rate)), viewer.video.max_frames)
        return [
            example._replace(views=[viewer.span_of_rows(max(0, stop - rows), stop)])
            for example in super().examples(record, viewer)
            if (stop := int((example.span[0] - self.config.gap_seconds) * viewer.rate)) > 0
        ]

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        return example
