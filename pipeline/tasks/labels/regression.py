"""Predicting a number for a clip, such as its sentiment."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.batches.clips import span_of
from datamodules.core.record import Item, Record
from pipeline.core.chance import Guesses, note
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Inputs
from pipeline.tasks.common.base import Outcome, Task, TaskBatch, group_means
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.heads import Classifier
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer


class Regression(Task):
    objectives = ("values",)
    needs = "scores"
    headline = ("MAE",)
    has_kinds = True

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return record.scores

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        return [Example(span_of(score, record.duration), score.value) for score in self.chosen(record)]

    def prepare(self) -> None:
        if not self.trained:
            raise self.needing_head()

    def merit(self, scores: dict[str, float]) -> float:
        return -super().merit(scores)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        return {
            "classifier": Classifier(network, self.downstream.width(network, "pairs"), 1, self.downstream.pair_pooling)
        }

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return self.downstream.parts(network, "pairs")

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        inputs = self.downstream.pairs([self.downstream.sentence()] * len(cases), [case.seen[0] for case in cases])
        return TaskBatch(inputs, torch.tensor([float(case.example.target) for case in cases]), groups)

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        errors = self._values(network, batch.inputs) - batch.targets
        # Chance gives every example of a group the mean.
        by_group = batch.targets.view(batch.groups, -1)
        note(lambda: Guesses((by_group - by_group.mean(1, keepdim=True)).square().flatten()))
        return Losses({"values": group_means(errors.square(), batch.groups)}, {})

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        results = sweep.map(lambda cases: self._values(network, self.on_device(network, cases).inputs).tolist())
        truth, guesses = np.array([(case.example.target, value) for case, value in results]).T
        chance = regression_scores(np.full_like(truth, np.median(truth)), truth)
        predictions = [case.row(value, case.example.target) for case, value in results]
        return Outcome(regression_scores(guesses, truth), chance, "the median of these clips", len(truth), predictions)

    def _values(self, network: Any, inputs: Inputs) -> Tensor:
        return network.head["classifier"](self.downstream.pair_views(network, inputs)).squeeze(1)


def regression_scores(guesses: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The sign's accuracy leaves out neutral clips, and counts a guess of zero as half right."""
    varies, signed = np.ptp(guesses) > 0 and np.ptp(truth) > 0, truth != 0
    agreement = (np.sign(guesses) * np.sign(truth))[signed]
    return {
        "MAE": float(np.abs(guesses - truth).mean()),
        "correlation": float(np.corrcoef(guesses, truth)[0, 1]) if varies else 0.0,
        **({"sign_accuracy": float(50 + 50 * agreement.mean())} if signed.any() else {}),
    }
