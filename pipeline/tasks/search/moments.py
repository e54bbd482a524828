"""HERO's moment retrieval: the span that a query describes, in its own video or among all of them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.batches.clips import span_of
from datamodules.core.errors import UserError
from datamodules.core.record import Item, Record
from datamodules.workers.loading import to_device
from pipeline.config.task import TaskConfig
from pipeline.core.chance import Guesses, added_up, note
from pipeline.layers.joining import all_pairs
from pipeline.layers.kernels.packing import pack
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Downstream
from pipeline.models.hero.batch import filled_rows
from pipeline.models.hero.downstream import HERODownstream
from pipeline.objectives.hinge import best_frame_cosine
from pipeline.tasks.common.base import Outcome, Task, TaskBatch, group_means
from pipeline.tasks.common.examples import Case, Example, in_batches
from pipeline.tasks.common.matching import PAIRS, ranking_loss
from pipeline.tasks.common.ranking import Standing
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer

OVERLAPS = (0.5, 0.7)
_VIDEO_WEIGHT = 20
"""Of a video's cosine beside the log-probabilities of a span's edges."""
_VIDEOS_SEARCHED = 100
_QUERIES_AT_ONCE = 64


class Moments(Task):
    """An example is a whole video, whose target is its timed captions."""

    objectives = ("span", PAIRS)
    needs = "timed captions"
    headline = ("R@1 IoU 0.5", "R@1 IoU 0.7")
    downstream: HERODownstream

    @classmethod
    def downstream_for(cls, architecture: str, config: TaskConfig) -> type[Downstream]:
        if not issubclass(downstream := super().downstream_for(architecture, config), HERODownstream):
            raise UserError(f"moments needs HERO's span head, which {architecture} lacks; try localisation")
        return downstream

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [caption for caption in record.captions if caption.start is not None]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        queries = [(caption.text, span_of(caption, record.duration), caption.id) for caption in self.chosen(record)]
        return [Example((0.0, record.duration), queries)] if queries else []

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        return example.with_one_target(rng)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        return {}

    def parts(self, network: Any, objectives: Collection[str]) -> list[nn.Module]:
        return [*self.downstream.parts(network, "match"), *([network.span_head] if "span" in objectives else [])]

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        texts, seen = (
            [self.downstream.sentence(case.example.target[0][0]) for case in cases],
            [c.seen[0] for c in cases],
        )
        edges = [np.abs(case.seen[0].times - case.example.target[0][1]).argmin(0) for case in cases]
        inputs = self.downstream.matches(texts, seen, all_pairs(groups, len(cases) // groups))
        return TaskBatch(inputs, torch.from_numpy(np.maximum.accumulate(edges, 1)), groups)

    def losses(self, network: Any, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        losses, (queries, frames) = Losses({}, {}), self.downstream.queries_and_frames(network, batch.inputs)
        if "span" in objectives:
            logits = network.span_head(queries[:, None], frames, batch.inputs.frames.queries)
            each = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="none")
            note(lambda: Guesses.among(logits.flatten(0, 1), batch.targets.flatten()))
            losses.by_group["span"] = added_up(mean := group_means(each, batch.groups), mean)
        if PAIRS in objectives:
            size = len(queries) // batch.groups
            scores = self.downstream.match_states(batch.inputs, queries, frames).view(-1, size, size)
            losses.by_group[PAIRS] = ranking_loss(scores, self.downstream.match_temperature, self.config.margin)
        return losses

    def evaluate(self, network: Any, sweep: Sweep) -> Outcome:
        def encode(cases: list[Case]) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            texts = [self.downstream.sentence(text) for case in cases for text, _, _ in case.example.target]
            counts, seen = [len(case.example.target) for case in cases], [case.seen[0] for case in cases]
            inputs = self.downstream.matches(texts, seen, (np.arange(len(texts)), np.repeat(range(len(cases)), counts)))
            queries, frames = self.downstream.queries_and_frames(network, to_device(inputs, network.device))
            sides = queries.float().cpu().split(counts), frames.float().cpu().split([len(one.times) for one in seen])
            return [(q.numpy(), f.numpy(), one.times.copy()) for q, f, one in zip(*sides, seen, strict=True)]

        results = sweep.map(encode)
        cases, (queries, frames, times) = (
            [case for case, _ in results],
            zip(*(parts for _, parts in results), strict=True),
        )
        asked = [(number, query) for number, case in enumerate(cases) for query in case.example.target]
        corpus, vectors = _Corpus(network, frames), pack(queries)[0].to(network.device)
        standings: dict[str, list[Standing]] = {}
        chances: dict[str, list[Standing]] = {}
        predictions, spans_in_corpus = [], sum(len(rows) * (len(rows) + 1) // 2 for rows in times)
        for numbers in sweep.watch(in_batches(range(len(asked)), _QUERIES_AT_ONCE)):
            for number, cosines in zip(numbers, corpus.cosines(vectors[list(numbers)]), strict=True):
                video, (text, span, query_id) = asked[number]
                own, searched, is_searched = corpus.spans(vectors[number], cosines, video)
                first, last = np.triu_indices(len(times[video]))
                spans = np.stack([times[video][first, 0], times[video][last, 1]], 1)
                for overlap in OVERLAPS:
                    right = torch.from_numpy(temporal_iou(spans, span) >= overlap - 1e-9)[None]
                    inside = Standing.of(own[None], right)
                    best = own.masked_fill(~right[0], -torch.inf).max()
                    rivals = inside.ahead + (searched > best).sum(), inside.tied + (searched == best).sum()
                    for name, standing, items in (
                        (f"R@{{}} IoU {overlap}", inside, len(spans)),
                        (
                            f"corpus/R@{{}} IoU {overlap}",
                            Standing(*rivals, inside.right * is_searched),
                            spans_in_corpus,
                        ),
                    ):
                        standings.setdefault(name, []).append(standing)
                        chances.setdefault(name, []).append(Standing.by_chance(items, right.sum(1)))
                row = cases[video].row(spans[int(own.argmax())].tolist(), span, query=text)
                predictions.append(row | {"id": query_id})
        scores, chance = (
            {name.format(k): Standing.joined(some).percent(k) for name, some in sorted(side.items()) for k in (1, 10)}
            for side in (standings, chances)
        )
        return Outcome(scores, chance, "a random span", len(asked), predictions, {"videos_searched": _VIDEOS_SEARCHED})


class _Corpus:
    """The timelines of all videos."""

    def __init__(self, network: Any, frames: Sequence[np.ndarray]) -> None:
        self._network, self._frames = network, frames
        flat, rows = pack(frames)
        self._filled = flat[filled_rows(rows, rows.longest)].to(network.device)

    def cosines(self, queries: Tensor) -> Tensor:
        return best_frame_cosine(queries, self._filled).cpu()

    @torch.no_grad()
    def spans(self, query: Tensor, cosines: Tensor, own: int) -> tuple[Tensor, Tensor, bool]:
        """The scores of the spans of the query's own video, those of the other leading videos, and whether it leads."""
        leading = cosines >= cosines.topk(min(_VIDEOS_SEARCHED, len(cosines))).values[-1]
        videos = [own, *(video for video in leading.nonzero()[:, 0].tolist() if video != own)]
        frames, rows = pack([self._frames[video] for video in videos])
        timelines = to_device((frames, rows), query.device)
        edges = self._network.span_head(query.expand(len(videos), 1, -1), *timelines).log_softmax(2).cpu()
        first, last = torch.triu_indices(rows.longest, rows.longest)
        scores = edges[:, 0, first] + edges[:, 1, last] + _VIDEO_WEIGHT * cosines[videos, None]
        real = last < rows.lengths[:, None]
        return scores[0][real[0]], scores[1:][real[1:]], bool(leading[own])


def temporal_iou(spans: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    shared = np.minimum(spans[:, 1], span[1]) - np.maximum(spans[:, 0], span[0])
    return shared.clip(min=0) / (np.maximum(spans[:, 1], span[1]) - np.minimum(spans[:, 0], span[0]))
