"""Classifying a clip, a picture or a sound: by a head, one for each kind of label, or zero-shot by prompts."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.batches.clip_readers import Span
from datamodules.batches.clips import span_of
from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.core.record import Item, Record
from pipeline.config.task import TaskConfig
from pipeline.core import chance
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Inputs
from pipeline.tasks.common.base import Outcome, Task, TaskBatch, group_means
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.heads import Classifier
from pipeline.tasks.common.matching import Matcher
from pipeline.tasks.common.ranking import Standing
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer


class Classification(Task):
    """An example's target has the names of its labels, by kind."""

    objectives = ("classes",)
    needs = "labels"
    headline: ClassVar[tuple[str, ...]] = ("top1", "mAP")
    keys: ClassVar[tuple[str, ...]] = ("modality", "multi_label", "clip_seconds", "test_clips")
    has_classes = True
    hears = True
    has_kinds = True
    several_kinds = True

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [label for label in record.classes if label.box is None]

    @classmethod
    def find_classes(cls, config: TaskConfig, records: Iterable[Record]) -> dict[str, list[str]]:
        found = {(label.kind, label.name) for record in records for label in record.classes if label.box is None}
        return {kind: sorted(name for of, name in found if of == kind) for kind in config.kinds}

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        labels: dict[Span, dict[str, list[str]]] = defaultdict(dict)
        for label in self.chosen(record):
            labels[span_of(label, record.duration)].setdefault(label.kind, []).append(label.name)
        count = self.config.test_clips
        places = np.linspace(0, 1, count).tolist() if count > 1 else [0.5]
        return [Example(span, names, self.clips_within(span, places)) for span, names in labels.items()]

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        return example._replace(views=self.clips_within(example.span, [rng.random()]))

    def prepare(self) -> None:
        if not self.trained:
            if self.config.modality == "audio":
                raise self.needing_head(", and no prompt can be compared with a sound")
            self._zero_shot_method()
        elif unknown := [kind for kind in self.config.kinds if kind not in self.classes]:
            raise UserError(f"the model's head is for labels of the kinds {', '.join(self.classes)}, not {unknown[0]}")

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        outputs, downstream = sum(map(len, self.classes.values())), self.downstream
        return {
            "classifier": Classifier(network, downstream.width(network, "frames"), outputs, downstream.clip_pooling)
        }

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return self.downstream.parts(network, "frames")

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        targets = [self._right(cases, kind).float() for kind in self.classes]
        return TaskBatch(self.downstream.clips([case.seen[0] for case in cases]), targets, groups)

    def logits(self, network: Any, inputs: Inputs) -> Tensor:
        return network.head["classifier"](self.downstream.clip_views(network, inputs))

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        each = [
            self._loss(logits, right) * right.amax(1)
            for logits, right in zip(self._by_kind(self.logits(network, batch.inputs)), batch.targets, strict=True)
        ]
        return Losses({"classes": group_means(torch.stack(each).sum(0), batch.groups)}, {})

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        results = sweep.map(lambda cases: self._beliefs(network, cases, sweep.batch_size))
        cases, beliefs = [case for case, _ in results], torch.from_numpy(np.stack([belief for _, belief in results]))
        scores, by_chance, predictions, unknown = dict[str, float](), dict[str, float](), [], 0
        for (kind, names), believed in zip(self.classes.items(), self._by_kind(beliefs), strict=True):
            numbers = [number for number, case in enumerate(cases) if kind in case.example.target]
            if kind not in self.config.kinds or not numbers:
                continue
            some, believed = [cases[number] for number in numbers], believed[numbers]
            right, prefix = self._right(some, kind), f"{kind}/" if len(self.config.kinds) > 1 else ""
            if not right.any():
                raise UserError(
                    f"no {kind} label of {sweep.shards.location} is among the model's, such as {names[0]!r}"
                )
            scores |= self._scores(believed, right, prefix)
            by_chance |= self._scores(right.sum(0).double().expand_as(right), right, prefix)
            unknown += int((~right.any(1)).sum())
            guesses = zip(some, believed.argmax(1).tolist(), strict=True)
            predictions += [case.row(names[guess], case.example.target[kind], kind=kind) for case, guess in guesses]
        protocol: dict[str, Any] = {"classes": sum(map(len, self.classes.values())), "unknown_to_the_head": unknown}
        if not self.trained:
            protocol |= {"prompt": self.config.prompt, "method": self._zero_shot_method()}
        return Outcome(scores, by_chance, "the commonest classes of these clips", len(cases), predictions, protocol)

    def _beliefs(self, network: Network, cases: list[Case], at_once: int) -> list[np.ndarray]:
        """Each class's probability, averaged over a case's views."""
        seen = [one for case in cases for one in case.seen]
        if self.trained:
            logits = self.on_clips(network, seen, self.logits, at_once)
        else:
            matcher = Matcher(self.spec, self.downstream)
            logits = matcher.zero_shot(network, self.config.method, self._prompts, seen, at_once)
        parts = [
            part.sigmoid() if self.config.multi_label else part.softmax(1) for part in self._by_kind(logits.double())
        ]
        return [views.mean(0).numpy() for views in torch.cat(parts, 1).split([len(case.seen) for case in cases])]

    def _zero_shot_method(self) -> str:
        return Matcher(self.spec, self.downstream).direct_method(self.config.method)

    @lazy
    def _prompts(self) -> list[np.ndarray]:
        names = [in_words(name) for names in self.classes.values() for name in names]
        return [self.downstream.sentence(self.config.prompt.replace("{}", name)) for name in names]

    def _by_kind(self, outputs: Tensor) -> Sequence[Tensor]:
        return outputs.split([len(names) for names in self.classes.values()], 1)

    @lazy
    def _numbers(self) -> dict[str, dict[str, int]]:
        return {kind: {name: number for number, name in enumerate(names)} for kind, names in self.classes.items()}

    def _right(self, cases: Sequence[Case], kind: str) -> Tensor:
        numbers, right = self._numbers[kind], np.zeros((len(cases), len(self.classes[kind])), dtype=bool)
        for row, case in zip(right, cases, strict=True):
            row[[numbers[name] for name in case.example.target.get(kind, ()) if name in numbers]] = True
        return torch.from_numpy(right)

    def _loss(self, logits: Tensor, right: Tensor) -> Tensor:
        def guesses() -> chance.Guesses:
            found, evens = chance.Guesses.of_shares(logits, right), right.amax(1) * logits.shape[1] * math.log(2)
            return found._replace(chance_loss=evens) if self.config.multi_label else found

        chance.note(guesses)
        if self.config.multi_label:
            return F.binary_cross_entropy_with_logits(logits, right, reduction="none").sum(1)
        shares = right / right.sum(1, keepdim=True).clamp(min=1)
        return F.cross_entropy(logits, shares, reduction="none", label_smoothing=self.config.label_smoothing)

    def _scores(self, beliefs: Tensor, right: Tensor, prefix: str) -> dict[str, float]:
        if self.config.multi_label:
            return {f"{prefix}mAP": mean_average_precision(beliefs, right)}
        standing = Standing.of(beliefs, right)
        return {f"{prefix}top{k}": standing.percent(k) for k in (1, 5)}


def mean_average_precision(beliefs: Tensor, right: Tensor) -> float:
    """In percent, over the classes that occur. Tied clips share one precision, so a constant scores chance."""
    precisions = []
    for believed, is_right in zip(beliefs.nan_to_num(nan=-1).T.numpy(), right.T.numpy(), strict=True):
        if is_right.any():
            everyone, positives = np.sort(believed), np.sort(believed[is_right])
            hits, taken = (len(some) - some.searchsorted(positives) for some in (positives, everyone))
            precisions.append((hits / taken).mean())
    return 100 * float(np.mean(precisions))


def in_words(name: str) -> str:
    """`ApplyEyeMakeup` or `apply_eye_makeup` as a prompt would say it."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()
