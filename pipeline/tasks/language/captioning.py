"""Writing a caption for a clip, and scoring it against all of the clip's references."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import torch.nn.functional as F
from torch import nn

from datamodules.batches.clip_readers import Span
from datamodules.batches.clips import span_of
from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.core.record import Caption, Item, Record, Segment
from datamodules.workers.loading import to_device
from pipeline.backbones.catalogue import is_tower
from pipeline.backbones.towers.frozen import TowerSpec, frozen_embeddings
from pipeline.backbones.towers.text import has_both_towers
from pipeline.config.task import TaskConfig
from pipeline.models.common.base import Losses, Network
from pipeline.models.common.downstream import CausalDownstream, Downstream, Inputs, Seen
from pipeline.models.common.registry import find_architecture
from pipeline.objectives.targets import Targets
from pipeline.tasks.common.base import Outcome, Task, TaskBatch
from pipeline.tasks.common.examples import Case, Example, in_batches
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.common.viewing import Viewer
from pipeline.tasks.language.beam_search import BeamSearch
from pipeline.tasks.language.caption_metrics import best_constant, caption_scores, has_java, is_unspaced, tokenised
from pipeline.tasks.language.consensus import Bonus, Consensus
from pipeline.tasks.language.writers import writer_for

log = logging.getLogger("vidlang")

_SAMPLES_AT_ONCE = 512
"""Each has its own cache, and logits for the whole vocabulary."""


class Captioning(Task):
    objectives = ("words",)
    needs = "captions"
    headline = ("CIDEr",)
    keys = ("beams", "length_penalty")

    @classmethod
    def downstream_for(cls, architecture: str, config: TaskConfig) -> type[Downstream]:
        downstream = super().downstream_for(architecture, config)
        if config.subtitles and issubclass(downstream, CausalDownstream):
            raise UserError(f"{architecture} writes a caption where it would read speech; use --task.subtitles false")
        return downstream

    @classmethod
    def items(cls, record: Record) -> Sequence[Item]:
        return [*record.captions, *record.segments]

    def examples(self, record: Record, viewer: Viewer) -> list[Example]:
        """A segment without captions is written for, and not scored."""
        texts: dict[Span, list[str]] = defaultdict(list)
        for caption in self.chosen(record):
            if isinstance(caption, Caption):
                texts[span_of(caption, record.duration)].append(caption.text)
        ids = {span_of(one, record.duration): one.id for one in record.segments if isinstance(one, Segment)}
        return [Example(span, texts.get(span), id=ids.get(span)) for span in dict.fromkeys([*texts, *ids])]

    def sample_view(self, example: Example, rng: np.random.Generator) -> Example:
        return example.with_one_target(rng)

    def prepare(self) -> None:
        """A decoder that pre-training taught to write can be scored as it is."""
        if not self.trained and "lr" not in find_architecture(self.spec.architecture).objectives:
            raise self.needing_head()
        if self.config.samples and self.config.tower_weight:
            _ = self._text_tower

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        return writer_for(self.downstream).new_head(network, self.config.decoder_layers, self.spec.vocabulary_size)

    def parts(self, network: Network, objectives: Collection[str]) -> list[nn.Module]:
        return writer_for(self.downstream).parts(network)

    def collate(self, cases: Sequence[Case], groups: int) -> TaskBatch:
        captions = [self.downstream.sentence(case.example.target[0]) for case in cases]
        inputs, following = self.downstream.clips([case.seen[0] for case in cases]), [ids[1:] for ids in captions]
        targets = Targets.at([np.ones(len(ids), dtype=bool) for ids in following], following, groups)
        return TaskBatch(
            inputs, (writer_for(self.downstream).lay_out(inputs, [ids[:-1] for ids in captions]), targets), groups
        )

    def losses(self, network: Network, batch: TaskBatch, objectives: Collection[str]) -> Losses:
        (layout, targets), writer = batch.targets, writer_for(self.downstream)
        states = writer.states(network, batch.inputs, layout)
        losses = writer.losses(network, states, targets.labels, self.config.label_smoothing)
        return Losses({"words": targets.group_means(losses)}, {})

    def write(self, network: Network, seen: Sequence[Seen]) -> list[str]:
        config, tokenizer, most_words = self.config, self.downstream.tokenizer, self.spec.data.max_tokens - 2
        writer, captions = writer_for(self.downstream), []
        if config.samples:
            consensus = Consensus(tokenizer, config.samples, most_words, config.sampling_temperature)
            for some in in_batches(seen, max(1, _SAMPLES_AT_ONCE // config.samples)):
                inputs = self.downstream.clips(some)
                bonus = self._tower_bonus(network, inputs) if config.tower_weight else None
                captions += consensus.run(
                    writer.start(network, inputs, config.samples), len(some), network.device, bonus
                )
        else:
            search = BeamSearch(tokenizer, config.beams, most_words, config.length_penalty)
            decoding = writer.start(network, self.downstream.clips(seen), config.beams)
            captions = search.run(decoding, len(seen), network.device)
        return [tokenizer.decode(words) for words in captions]

    def _tower_bonus(self, network: Network, inputs: Inputs) -> Bonus:
        """A caption's cosine with its clip, as the public towers embed both, times `tower_weight`."""
        inputs, precision = to_device(inputs, network.device), self.spec.model.text_tower_precision
        clips = F.normalize(inputs.frames.queries.mean(F.normalize(network.features(inputs.video), dim=-1)), dim=-1)

        def bonus(clip: int, captions: list[list[int]]) -> np.ndarray:
            texts = [self.downstream.tokenizer.decode(words) for words in captions]
            embedded = frozen_embeddings(self._text_tower, texts, precision, network.device, cached=False)
            return self.config.tower_weight * F.cosine_similarity(embedded, clips[clip, None]).cpu().numpy()

        return bonus

    @lazy
    def _text_tower(self) -> TowerSpec:
        """The one that was trained with the backbone."""
        extractor = self.spec.extractor
        if "+" not in extractor.name and is_tower(extractor.name) and has_both_towers(extractor.name):
            tower = TowerSpec.of(extractor.name, self.spec.model.text_tower_precision)
            if (tower.weights, tower.width) == (extractor.weights, extractor.width):
                return tower
        raise UserError(f"task.tower_weight needs a backbone with its own text tower, which {extractor} lacks; use 0")

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        results = sweep.map(lambda cases: self.write(network, [case.seen[0] for case in cases]))
        scored = [(caption, case.example.target) for case, caption in results if case.example.target]
        scores, chance, protocol = sweep.cluster.on_first_rank(lambda: _scored(scored, sweep.quick))
        predictions = [case.row(caption, case.example.target) for case, caption in results]
        baseline = "the one of these references with the highest CIDEr, given for every clip"
        sampling = {key: getattr(self.config, key) for key in ("samples", "sampling_temperature", "tower_weight")}
        decoded = {"beams": None, "length_penalty": None, **sampling} if self.config.samples else {}
        return Outcome(scores, chance, baseline, len(scored), predictions, protocol | decoded)


def _scored(
    scored: list[tuple[str, list[str]]], quick: bool
) -> tuple[dict[str, float], dict[str, float], dict[str, str]]:
    if not scored:
        return {}, {}, {}
    by_character = is_unspaced([references[0] for _, references in scored])
    java = has_java() and not (quick or by_character)
    if not (java or quick or by_character):
        log.warning("Java was not found, so there is no METEOR, and the other scores may differ a little from papers'")
    texts = iter(tokenised([text for caption, references in scored for text in (caption, *references)], java))
    captions, references = zip(*[(next(texts), [next(texts) for _ in some]) for _, some in scored], strict=True)
    scores = caption_scores(captions, references, java)
    protocol = {"tokeniser": "PTB" if java else "characters" if by_character else "pattern"}
    if quick:
        return scores, {}, protocol
    constant = best_constant(references)
    chance = caption_scores([constant] * len(captions), references, meteor=False)
    return scores, chance, protocol | {"constant_caption": constant}
