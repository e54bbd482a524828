"""Retrieval both ways: every caption is a query over every clip of the set, and every clip over every caption."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.batches.clips import distinct_clips
from datamodules.core.lazy import lazy
from datamodules.core.record import Item, Record
from pipeline.layers.joining import all_pairs
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import Texts, Use, spelled
from pipeline.objectives.completion import dot_products
from pipeline.objectives.matching import distillation_loss
from pipeline.tasks.common.base import Outcome, Task, TaskBatch
from pipeline.tasks.common.examples import Case, Example
from pipeline.tasks.common.matching import DISTIL, EMBEDDINGS, PAIRS, RERANK, Matcher, ranking_loss
from pipeline.tasks.common.ranking import Ranked, Rows, Standing, leaders
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer
from pipeline.tasks.search.teacher import Teacher


class Retrieval(Task):
    objectives: ClassVar[tuple[str, ...]] = (EMBEDDINGS, PAIRS, DISTIL)
    contrastive = (EMBEDDINGS, DISTIL)
    needs = "captions"
    headline = ("R@1", "R@5", "R@10")
    keys: ClassVar[tuple[str, ...]] = ("top_k",)
    reverse = "video_to_text/"

    @property
    def matcher(self) -> Matcher:
        return Matcher(self.spec, self.downstream, self.config.name)

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return record.captions

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        clips = distinct_clips(replace(record, captions=tuple(self.chosen(record))))
        return [Example(span, texts) for span, texts in clips.items()]

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        sampled = example.with_one_target(rng)
        return (
            sampled._replace(views=self.clips_within(sampled.span, [rng.random()]))
            if self.config.clip_seconds
            else sampled
        )

    def prepare(self) -> None:
        self.matcher.method(self.config.method)

    def prepare_training(self) -> None:
        self.prepare()
        if DISTIL in self.trained:
            _ = self._teacher

    @lazy
    def _teacher(self) -> Teacher:
        return Teacher.of(self.config.teacher, self.spec)

    def merit(self, scores: dict[str, float]) -> float:
        return sum(scores[name] for name in self.headline)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        return self.matcher.new_head(network)

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        uses: list[Use] = ["match"] if PAIRS in objectives else []
        embeds = EMBEDDINGS in objectives or DISTIL in objectives
        uses += ["text", "frames"] if embeds else []
        parts = [part for use in uses for part in self.downstream.parts(network, use)]
        return [*parts, network.towers] if embeds and network.towers else parts

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        written, seen = tuple(case.example.target[0] for case in cases), [case.seen[0] for case in cases]
        texts, members = [self.downstream.sentence(text) for text in written], all_pairs(groups, len(cases) // groups)
        pairs = self.downstream.matches(texts, seen, members) if PAIRS in self.trained else None
        inputs = pairs if pairs and list(self.trained) == [PAIRS] else self.downstream.clips(seen)
        taught = self._teacher.collate(written, seen) if DISTIL in self.trained else None
        return TaskBatch(inputs, (Texts.of(texts), pairs, written if self.spec.tower else (), taught), groups)

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        losses, (texts, pairs, written, taught), matcher = Losses({}, {}), batch.targets, self.matcher
        if EMBEDDINGS in objectives or DISTIL in objectives:
            sides = matcher.embed_texts(network, texts, written), matcher.embed_clips(network, batch.inputs)
            if EMBEDDINGS in objectives:
                losses.embeddings[EMBEDDINGS] = sides
            if DISTIL in objectives:
                losses.embeddings[DISTIL] = *sides, *self._teacher.embed(*taught)
        if PAIRS in objectives:
            size = texts.mask.queries.sequences // batch.groups
            scores = matcher.score(network, pairs).view(-1, size, size)
            losses.by_group[PAIRS] = ranking_loss(scores, self.downstream.match_temperature, self.config.margin)
        return losses

    def contrast(self, objective: str, queries: Tensor, clips: Tensor, *taught: Tensor) -> Tensor:
        if objective == DISTIL:
            return distillation_loss(dot_products(queries, clips) / self.matcher.temperature, dot_products(*taught))
        return ranking_loss(dot_products(queries, clips), self.matcher.temperature, self.config.margin)

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        method = self.matcher.method(self.config.method)
        if method == PAIRS:
            # Its work grows with the product of queries and clips.
            cases, ranked = self._by_pairs(network, sweep, 1 if sweep.quick else None)
        else:
            cases, ranked = self._by_embeddings(network, sweep, method)
        clip_of, queries = _clip_of(cases), [query for case in cases for query in case.example.target]
        chance = Standing.by_chance(len(cases), torch.ones_like(clip_of)).recalls()
        chance |= Standing.by_chance(len(clip_of), torch.bincount(clip_of)).recalls(self.reverse)
        rows = zip(queries, clip_of.tolist(), ranked.first_clip.tolist(), ranked.of_clips.ranks().tolist(), strict=True)
        predictions = [
            cases[clip].row(cases[first].key, cases[clip].key, query=query, rank=rank)
            for query, clip, first, rank in rows
        ]
        scores = ranked.of_clips.recalls() | ranked.of_queries.recalls(self.reverse)
        weights = self.matcher.rerank_weights(self.config.pair_weight)
        weighted = {"rerank_weights": list(weights)} if method == RERANK and weights[0] else {}
        return Outcome(scores, chance, "a random order", len(clip_of), predictions, {"method": method} | weighted)

    def embeddings(self, network: Network, sweep: Sweep) -> tuple[list[Case], Rows, Rows]:
        """The readable cases, their queries' embeddings and their own."""
        results = sweep.map(lambda cases: [*self.matcher.clip_embeddings(network, [c.seen[0] for c in cases]).numpy()])
        cases = [case for case, _ in results]
        texts, text_of = self._sentences(cases)
        embedded = sweep.share(texts, lambda some: [*self.matcher.text_embeddings(network, some).numpy()])
        return cases, [embedded[text] for text in text_of], [clip for _, clip in results]

    def _sentences(self, cases: Sequence[Case]) -> tuple[list[np.ndarray], list[int]]:
        """The distinct ones, and which each query is. Equal queries must tie, which two computations might not."""
        sentences = (self.downstream.sentence(text) for case in cases for text in case.example.target)
        distinct: dict[tuple[bytes, str], tuple[int, np.ndarray]] = {}
        text_of = [distinct.setdefault((ids.tobytes(), spelled(ids)), (len(distinct), ids))[0] for ids in sentences]
        return [ids for _, ids in distinct.values()], text_of

    def _by_embeddings(self, network: Network, sweep: Sweep, method: str) -> tuple[list[Case], Ranked]:
        cases, queries, clips = self.embeddings(network, sweep)
        ranked = Ranked.by_embeddings(queries, clips, _clip_of(cases), network.device, sweep.watch)
        return cases, self._reranked(network, sweep, cases, queries, clips, ranked) if method == RERANK else ranked

    def _by_pairs(self, network: Network, sweep: Sweep, captions: int | None) -> tuple[list[Case], Ranked]:
        listed = [c._replace(example=c.example._replace(target=c.example.target[:captions])) for c in sweep.cases()]
        texts, text_of = self._sentences(listed)

        def score(cases: list[Case]) -> list[np.ndarray]:
            return [*self.matcher.matrix(network, PAIRS, texts, [case.seen[0] for case in cases]).T.numpy()]

        results = sweep.map(score)
        read = {case.place for case, _ in results}
        kept = np.array(text_of)[[case.place in read for case in listed for _ in case.example.target]]
        cases = [case for case in listed if case.place in read]
        scores = torch.from_numpy(np.stack([column[kept] for _, column in results], 1))
        return cases, Ranked.by_scores(scores, _clip_of(cases))

    def _reranked(
        self, network: Network, sweep: Sweep, cases: list[Case], queries: Rows, clips: Rows, ranked: Ranked
    ) -> Ranked:
        """Each query's and each clip's leaders are put in the order of their scores as pairs. The rest stay behind."""
        k, (texts, text_of), clip_of = self.config.top_k, self._sentences(cases), _clip_of(cases)
        lead_clips = leaders(queries, clips, k, network.device, sweep.watch)
        lead_queries = leaders(clips, queries, k, network.device, sweep.watch)
        wanted = [{text_of[query] for query in row if query >= 0} for row in lead_queries.tolist()]
        for query, row in enumerate(lead_clips.tolist()):
            for clip in set(row) - {-1}:
                wanted[clip].add(text_of[query])
        number = {case.place: n for n, case in enumerate(cases)}

        def score(batch: list[Case]) -> list[dict[int, float]]:
            asked = [sorted(wanted[number[case.place]]) if case.place in number else [] for case in batch]
            members = np.array([n for some in asked for n in some]), np.repeat(range(len(batch)), [*map(len, asked)])
            scores = iter(self.matcher.listed(network, texts, [case.seen[0] for case in batch], members).tolist())
            return [{text: next(scores) for text in some} for some in asked]

        by_clip = {number[case.place]: some for case, some in sweep.map(score) if case.place in number}

        of_embeddings, of_pair = self.matcher.rerank_weights(self.config.pair_weight)

        def refined(query: int, clip: int) -> float:
            first = of_embeddings and of_embeddings * float(queries[query] @ clips[clip])
            return first + of_pair * by_clip[clip][text_of[query]]

        def rescored(before: Standing, query: Tensor, clip: Tensor) -> tuple[Standing, Tensor]:
            query, clip = torch.broadcast_tensors(query, clip)
            pairs = zip(query.flatten().tolist(), clip.flatten().tolist(), strict=True)
            found = [refined(q, c) if q >= 0 and c in by_clip else -torch.inf for q, c in pairs]
            scores = torch.tensor(found).view(query.shape)
            right = (clip_of[query] == clip) & (query >= 0)
            after = zip(Standing.of(scores, right), before, strict=True)
            return Standing(*(torch.where(right.any(1), new, old) for new, old in after)), scores.argmax(1)

        of_clips, best = rescored(ranked.of_clips, torch.arange(len(queries))[:, None], lead_clips)
        of_queries, _ = rescored(ranked.of_queries, lead_queries, torch.arange(len(clips))[:, None])
        first = lead_clips.gather(1, best[:, None])[:, 0]
        return Ranked(of_clips, of_queries, torch.where(first >= 0, first, ranked.first_clip))


def _clip_of(cases: Sequence[Case]) -> Tensor:
    return torch.repeat_interleave(torch.tensor([len(case.example.target) for case in cases]))
