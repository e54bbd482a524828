"""Questions about a clip: multiple choice, open-ended, fill in the blank, and statements that are true or false.

One head serves them all. For each pair of text and clip it gives a score as an option, one for false and one for true,
and one for each of the commonest answers.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.batches.clips import span_of
from datamodules.core.lazy import lazy
from datamodules.core.record import Item, Question, Record
from pipeline.config.task import TaskConfig
from pipeline.layers.kernels.packing import Packing
from pipeline.models.common.base import Losses, Network
from pipeline.objectives.completion import classification_loss
from pipeline.objectives.targets import Targets
from pipeline.tasks.common.base import Outcome, Task, TaskBatch
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.heads import Classifier
from pipeline.tasks.common.matching import Matcher
from pipeline.tasks.common.ranking import Standing
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer

_OPTION, _TRUTHS, _FIRST_ANSWER = 0, [1, 2], 3


class QuestionAnswering(Task):
    objectives = ("answers",)
    needs = "questions"
    headline = ("accuracy",)
    has_classes = True

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return record.questions

    @classmethod
    def find_classes(cls, config: TaskConfig, records: Iterable[Record]) -> dict[str, list[str]]:
        asked = (q for record in records for q in record.questions if not config.kinds or q.kind in config.kinds)
        counts = Counter(
            _answer(question) for question in asked if question.form == "open" and question.answer is not None
        )
        return {"answer": sorted(counts, key=lambda answer: (-counts[answer], answer))[: config.answers]}

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        return [Example(span_of(q, record.duration), _answer(q), given=q, id=q.id) for q in self.chosen(record)]

    def prepare(self) -> None:
        if not self.trained:
            if self.classes["answer"]:
                raise self.needing_head(", which open questions need")
            Matcher(self.spec, self.downstream).direct_method(self.config.method)

    def merit(self, scores: dict[str, float]) -> float:
        return scores.get("accuracy", 0)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        width, pooling = self.downstream.width(network, "pairs"), self.downstream.pair_pooling
        return {"classifier": Classifier(network, width, _FIRST_ANSWER + len(self._numbers), pooling, deep=True)}

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return self.downstream.parts(network, "pairs")

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        """Each question's candidates are cells of the table of pairs and outputs."""
        texts, clip_of, cells = list[np.ndarray](), list[int](), []
        outputs = _FIRST_ANSWER + len(self._numbers)
        for number, case in enumerate(cases):
            question, first = case.example.given, len(texts) * outputs
            texts += self._texts(question)
            clip_of += [number] * (len(texts) - len(clip_of))
            if question.form == "choice":
                cells.append(first + _OPTION + outputs * np.arange(len(question.options)))
            elif question.form == "open" and not self._numbers:
                raise self.needing_head(" that has seen open questions")
            else:
                cells.append(
                    first + np.array(_TRUTHS if question.form == "statement" else range(_FIRST_ANSWER, outputs))
                )
        inputs = self.downstream.pairs(
            texts, [case.seen[0] for case in cases], (np.arange(len(texts)), np.array(clip_of))
        )
        candidates = torch.from_numpy(np.concatenate(cells)), Packing.of([*map(len, cells)])
        return TaskBatch(
            inputs, (*candidates, Targets.for_samples([self._right(case) for case in cases], groups)), groups
        )

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        targets = batch.targets[2]
        return Losses({"answers": classification_loss(targets.select(self._logits(network, batch)), targets)}, {})

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        def predict(cases: list[Case]) -> list[tuple[Any, float]]:
            if self.trained:
                logits = self._logits(network, self.on_device(network, cases)).cpu()
            else:
                logits = nn.utils.rnn.pad_sequence([self._matched(network, case) for case in cases], True, -torch.inf)
            right = torch.tensor([-1 if (number := self._right(case)) is None else number for case in cases])
            hits = Standing.of(logits, right[:, None] == torch.arange(logits.shape[1])).hits(1).tolist()
            return list(zip(map(self._worded, cases, logits.argmax(1).tolist()), hits, strict=True))

        results = sweep.map(predict)
        hits, truths = defaultdict(list), defaultdict(list)
        for case, (_, hit) in results:
            if (question := case.example.given).answer is None:
                continue
            for name in ["accuracy", f"{question.kind}/accuracy"] if question.kind else ["accuracy"]:
                hits[name].append(hit)
                truths[name].append((question.form, case.example.target))
        scores = {
            name: 100 * float(np.mean(some)) for name, some in sorted(hits.items(), key=lambda item: "/" in item[0])
        }
        chance = {name: _majority(truths[name]) for name in scores}
        predictions = [
            case.row(guess, case.example.target, question=case.example.given.text, options=case.example.given.options)
            for case, (guess, _) in results
        ]
        protocol = {"known_answers": len(self._numbers)}
        return Outcome(scores, chance, "the commonest answer or option", len(hits["accuracy"]), predictions, protocol)

    def _texts(self, question: Question) -> list[np.ndarray]:
        return [self.downstream.sentence(question.text, option, blanks=True) for option in question.options or [""]]

    def _logits(self, network: Any, batch: TaskBatch) -> Tensor:
        """`(questions, most candidates)`."""
        cells, candidates, _ = batch.targets
        outputs = network.head["classifier"](self.downstream.pair_views(network, batch.inputs))
        return candidates.pad(outputs.flatten().index_select(0, cells)).masked_fill(~candidates.real, -torch.inf)

    def _matched(self, network: Network, case: Case) -> Tensor:
        """Zero-shot: each option as a caption of the clip."""
        question, matcher = case.example.given, Matcher(self.spec, self.downstream)
        if question.form != "choice":
            raise self.needing_head(", which statements and open questions need")
        texts = [self.downstream.sentence(f"{question.text} {option}") for option in question.options]
        return matcher.zero_shot(network, self.config.method, texts, case.seen, 1)[0]

    @lazy
    def _numbers(self) -> dict[str, int]:
        return {answer: number for number, answer in enumerate(self.classes["answer"])}

    def _right(self, case: Case) -> int | None:
        """None if the answer is withheld, or is none of those that the head knows."""
        answer = case.example.target
        return self._numbers.get(answer) if isinstance(answer, str) else None if answer is None else int(answer)

    def _worded(self, case: Case, number: int) -> Any:
        form = case.example.given.form
        return self.classes["answer"][number] if form == "open" else bool(number) if form == "statement" else number


def _answer(question: Question) -> Any:
    if question.form == "open" and question.answer is not None:
        return " ".join(str(question.answer).casefold().split())
    return question.answer


def _majority(truths: list[tuple[str, Any]]) -> float:
    best: dict[str, int] = {}
    for (form, _), count in Counter(truths).most_common():
        best.setdefault(form, count)
    return 100 * sum(best.values()) / len(truths)
