"""Step localisation as in CrossTask: one moment for each step of a task, in the steps' order."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.batches.clip_readers import row_count
from datamodules.core.record import Item, Label, Record
from datamodules.workers.loading import to_device
from pipeline.core.chance import Guesses, note
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Inputs, Texts
from pipeline.objectives.completion import dot_products
from pipeline.objectives.targets import Targets
from pipeline.tasks.common.base import Outcome, Task, TaskBatch
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.heads import Projection
from pipeline.tasks.common.matching import COSINE_TEMPERATURE, Matcher
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer


class Localisation(Task):
    """An example is given its task's steps, and its target is the labels that time them."""

    objectives = ("steps",)
    needs = "timed steps of a task"
    headline = ("recall",)

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [label for label in _steps_and_labels(record)[1] if label.start is not None]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        if not (labels := self.chosen(record)):
            return []
        # Without a head, a step is matched with each row as a clip of its own.
        rows = [viewer.span_of_rows(row, row + 1) for row in range(row_count(record.duration, viewer.rate))]
        views = viewer.windows(record.duration) if self.trained else rows
        return [Example((0.0, record.duration), labels, views, _steps_and_labels(record)[0])]

    def prepare(self) -> None:
        if not self.trained:
            Matcher(self.spec, self.downstream).direct_method(self.config.method)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        width, downstream = self.spec.model.width, self.downstream
        return {
            "step": Projection(downstream.width(network, "text"), width),
            "frame": Projection(downstream.width(network, "frames"), width),
        }

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return [*self.downstream.parts(network, "frames"), *self.downstream.parts(network, "text")]

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        """A prediction for each row with each step of its own task, as a cell of the batch's table of both."""
        steps = list(dict.fromkeys(step for case in cases for step in case.example.given))
        selected, labels = [], []
        for case in cases:
            columns, shown = [steps.index(step) for step in case.example.given], _shown(case)
            own, right = np.zeros((2, len(shown), len(steps)), dtype=bool)
            own[:, columns] = True
            for column, rows in zip(columns, shown.T, strict=True):  # A task may list a step twice.
                right[:, column] |= rows
            selected.append(own.ravel())
            labels.append(right.ravel())
        texts = Texts.of([self.downstream.sentence(step) for step in steps])
        inputs = self.downstream.clips([case.seen[0] for case in cases])
        return TaskBatch(inputs, (texts, Targets.at(selected, labels, groups)), groups)

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        texts, targets = batch.targets
        logits = dot_products(self._frames(network, batch.inputs), self._steps(network, texts)) / COSINE_TEMPERATURE
        chosen = targets.select(logits.flatten())
        each = F.binary_cross_entropy_with_logits(chosen, targets.labels.float(), reduction="none")
        note(lambda: Guesses.among(F.pad(chosen[:, None], (1, 0)), targets.labels.long()))
        return Losses({"steps": targets.group_means(each)}, {})

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        def predict(case: Case) -> tuple[list[float], np.ndarray]:
            scores, shown = self._scores(network, case, sweep.batch_size), _shown(case)
            (rows, steps), middles = shown.shape, np.concatenate([one.times.mean(1) for one in case.seen])
            chosen, spaced = assign_in_order(scores), ((np.arange(steps) + 0.5) * rows / steps).astype(int)
            hits = [shown[places, np.arange(steps)].sum() for places in (chosen, spaced)]
            return middles[chosen].tolist(), np.array([*hits, len({label.index for label in case.example.target})])

        results = sweep.map(lambda cases: [predict(case) for case in cases])
        by_task: dict[tuple[str, ...], Any] = defaultdict(int)
        for case, (_, counts) in results:
            by_task[case.example.given] += counts
        recall, spaced = 100 * np.mean([counts[:2] / counts[2] for counts in by_task.values()], 0)
        predictions = [
            case.row(
                times,
                [[label.index, label.start, label.end] for label in case.example.target],
                steps=case.example.given,
            )
            for case, (times, _) in results
        ]
        scores, chance, protocol = {"recall": float(recall)}, {"recall": float(spaced)}, {"tasks": len(by_task)}
        return Outcome(scores, chance, "evenly spaced steps", len(results), predictions, protocol)

    def _scores(self, network: Network, case: Case, at_once: int) -> np.ndarray:
        """`(rows, steps)`."""
        steps = [self.downstream.sentence(step) for step in case.example.given]
        if self.trained:
            texts = self._steps(network, to_device(Texts.of(steps), network.device)).cpu()
            return dot_products(self.on_clips(network, case.seen, self._frames, at_once), texts).numpy()
        return (
            Matcher(self.spec, self.downstream)
            .zero_shot(network, self.config.method, steps, case.seen, at_once)
            .numpy()
        )

    def _frames(self, network: Any, inputs: Inputs) -> Tensor:
        return network.head["frame"](self.downstream.frame_states(network, inputs))

    def _steps(self, network: Any, texts: Texts) -> Tensor:
        return network.head["step"](self.downstream.text_states(network, texts))


def assign_in_order(scores: np.ndarray) -> np.ndarray:
    """For `(rows, steps)` scores, the rising rows, one for each step, with the highest sum. Of equals, the earliest.

    Steps share a row only if there are fewer rows than steps.
    """
    rows, steps = scores.shape
    gap = int(rows >= steps)
    totals = [np.nan_to_num(scores.astype(np.float64), nan=-1e30)[:, step] for step in range(steps)]
    for step in range(1, steps):
        best_before = np.concatenate([[-np.inf] * gap, np.maximum.accumulate(totals[step - 1])])
        totals[step] = totals[step] + best_before[:rows]
    chosen = [rows - 1 + gap]
    for total in reversed(totals):
        chosen.append(int(total[: chosen[-1] + 1 - gap].argmax()))
    return np.array(chosen[:0:-1])


def _steps_and_labels(record: Record) -> tuple[tuple[str, ...], list[Label]]:
    """A record that lists no steps has those of its timed `step` labels, in the order in which they first show."""
    labels = [label for label in record.classes if label.kind == "step" and label.start is not None]
    if record.steps:
        return record.steps, [label for label in labels if label.index is not None and label.index < len(record.steps)]
    steps = tuple(dict.fromkeys(label.name for label in sorted(labels, key=lambda label: label.start or 0)))
    return steps, [Label(label.name, "step", steps.index(label.name), label.start, label.end) for label in labels]


def _shown(case: Case) -> np.ndarray:
    """bool `(rows, steps)`: whether a row overlaps a showing of the step, as in CrossTask's own evaluation."""
    starts, ends = np.concatenate([one.times for one in case.seen]).T
    shown = np.zeros((len(starts), len(case.example.given)), dtype=bool)
    slack = 0.01 * (ends - starts)
    for label in case.example.target:
        shown[:, label.index] |= (starts + slack < label.end) & (label.start < ends - slack)
    return shown
