"""Action segmentation: a class for every row of a video, which is read in windows of `video.max_frames` rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.core.record import Item, Label, Record
from pipeline.config.task import TaskConfig
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Inputs, Views
from pipeline.objectives.completion import classification_loss
from pipeline.objectives.targets import Targets
from pipeline.tasks.common.base import Outcome, Task, TaskBatch
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.heads import Classifier
from pipeline.tasks.common.ranking import Standing
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer

BACKGROUND = ""
"""The class of a row that no label covers."""


class Segmentation(Task):
    objectives = ("frames",)
    needs = "timed labels"
    headline = ("frame_accuracy",)
    has_classes = True
    has_kinds = True

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [label for label in record.classes if label.start is not None and label.box is None]

    @classmethod
    def find_classes(cls, config: TaskConfig, records: Iterable[Record]) -> dict[str, list[str]]:
        (kind,) = config.kinds
        labels = (label for record in records for label in cls.items(record) if isinstance(label, Label))
        return {kind: sorted({BACKGROUND, *(label.name for label in labels if label.kind == kind)})}

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        labels = self.chosen(record)
        return [Example((0.0, record.duration), labels, viewer.windows(record.duration))] if labels else []

    def prepare(self) -> None:
        if not self.trained:
            raise self.needing_head()
        if self.config.kinds != list(self.classes):
            raise UserError(f"the model's head is for {next(iter(self.classes))} labels; leave out task.kinds")

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        return {"classifier": Classifier(network, self.downstream.width(network, "frames"), len(self._numbers), "mean")}

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return self.downstream.parts(network, "frames")

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        labels = [self._numbered(_row_names(case)) for case in cases]
        targets = Targets.at([numbers >= 0 for numbers in labels], labels, groups)
        return TaskBatch(self.downstream.clips([case.seen[0] for case in cases]), targets, groups)

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        logits = batch.targets.select(self._logits(network, batch.inputs))
        return Losses({"frames": classification_loss(logits, batch.targets)}, {})

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        classes = list(self._numbers)

        def predict(cases: list[Case]) -> list[tuple[float, list[str], list[str]]]:
            seen, truths = [one for case in cases for one in case.seen], [_row_names(case) for case in cases]
            logits = self.on_clips(network, seen, self._logits, sweep.batch_size).split([*map(len, truths)])
            results = []
            for rows, truth in zip(logits, truths, strict=True):
                right = torch.from_numpy(self._numbered(truth))[:, None] == torch.arange(len(classes))
                hits = Standing.of(rows, right).hits(1).sum().item()
                results.append((hits, [classes[number] for number in rows.argmax(1).tolist()], truth))
            return results

        results = sweep.map(predict)
        counts = Counter(name for _, (_, _, truth) in results for name in truth)
        if not (counts.keys() - {BACKGROUND}) & self._numbers.keys():
            raise UserError(f"no label of {sweep.shards.location} is among the model's, such as {classes[-1]!r}")
        scores = {"frame_accuracy": 100 * sum(hits for _, (hits, _, _) in results) / counts.total()}
        chance = {"frame_accuracy": 100 * max(counts.values()) / counts.total()}
        predictions = [case.row(guesses, truth) for case, (_, guesses, truth) in results]
        protocol = {"classes": len(classes), "rows": counts.total()}
        return Outcome(scores, chance, "the commonest class of these rows", len(results), predictions, protocol)

    def _logits(self, network: Any, inputs: Inputs) -> Tensor:
        return network.head["classifier"](Views(self.downstream.frame_states(network, inputs)))

    @lazy
    def _numbers(self) -> dict[str, int]:
        return {name: number for names in self.classes.values() for number, name in enumerate(names)}

    def _numbered(self, names: list[str]) -> np.ndarray:
        return np.array([self._numbers.get(name, -1) for name in names])


def _row_names(case: Case) -> list[str]:
    """The label at the middle of each row. Of labels that overlap, the later to start wins."""
    middles = np.concatenate([one.times.mean(1) for one in case.seen])
    names = np.full(len(middles), BACKGROUND, dtype=object)
    for label in sorted(case.example.target, key=lambda label: label.start):
        names[(label.start <= middles) & (middles < label.end)] = label.name
    return names.tolist()
