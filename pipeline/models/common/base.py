"""What training asks of every network. `pairs.py` has the capabilities that a network may offer besides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from datamodules.batches.clip_readers import ClipReader
from pipeline.backbones import Backbone
from pipeline.config.model import ModelConfig as ModelConfig
from pipeline.core import chance
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.runtime.execution import by_rows, count_flops
from pipeline.layers.transformer import initialise_like_bert
from pipeline.models.common.added import matching
from pipeline.models.common.added.batch import WithAdded
from pipeline.models.common.added.objectives import EMBEDDING_OBJECTIVE, HEADS, Sizes
from pipeline.models.common.added.towers import Towers
from pipeline.models.common.downstream import Downstream
from pipeline.models.common.pairs import ClipEncoder, DualEncoder, JointEncoder, PairStates
from pipeline.objectives.completion import dot_products
from pipeline.objectives.matching import mil_nce, ranking_loss
from pipeline.tokenizer import TextTokenizer

TRAINING_ONLY_KEYS = (
    *("dropout", "attention_dropout", "attention_kernel", "initial_std"),
    *("train_text_tower", "text_tower_precision", "tower_temperature"),
)
"""Model keys that saved weights do not depend on."""


@dataclass(frozen=True)
class Collator:
    """What a model's collator has to work with. It adds the `sample` and `collate` of a BatchCollator."""

    data: Any
    tokenizer: TextTokenizer
    reader: ClipReader
    objectives: Collection[str]
    """Those of the model's own that this step trains."""
    model: Any = None
    """The network's config."""


class Losses(NamedTuple):
    """What a forward pass gives. A tuple, because FSDP and ZeRO must find its tensors to hook the backward pass."""

    by_group: dict[str, Tensor]
    """`(groups,)` losses."""
    embeddings: dict[str, tuple[Tensor, ...]]
    """For each contrastive objective, fp32 `(records, ...)` inputs whose other sizes are the same in every batch.
    The recipe decides their pool of negatives."""
    remembered: dict[str, Tensor] | None = None
    """`(records, ...)` tensors, likewise of fixed sizes, that `Network.after_step` gets for the whole step."""


@dataclass(frozen=True)
class Work:
    """The real tokens and frames of a batch, and the FLOPs of its forward and backward pass on them."""

    tokens: int
    flops: int


ExactWeights = Callable[[Collection[str]], Iterator[tuple[str, Tensor]]]
"""Gives the named parameters whole, in fp32 and on the device. All ranks must ask for the same ones."""


class Network(nn.Module, ABC):
    """A plain module whose forward pass takes its own batch type and the names of the objectives wanted.

    Sharding asks two things of it. Every rank calls the same modules in the same order, whatever its batch holds.
    And a parameter is used only inside the forward pass of a module that holds it, or holds it too.
    """

    backbone: Backbone | None
    towers: Towers | None
    downstream: Downstream
    """Through which the added objectives that match use it."""
    memory: nn.Module | None
    """State that no gradient trains, such as queues. It is saved with the weights, and no strategy shards or rounds
    it. Set it with `keep_in_memory`, and change it only in `after_step`."""
    tokenizer: TextTokenizer | None = None
    """That of the saved weights, for a model whose clips come with texts of their own."""
    task: Any = None
    """The Task that it is fine-tuned for, whose new modules are in `head`."""
    head: nn.ModuleDict
    step = 0
    """The optimiser steps that the run has done."""

    def __init__(self, config: Any, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self.feature_width = feature_width
        self.backbone = None
        self.towers = None
        self.memory = None

    @abstractmethod
    def losses(self, batch: Any, objectives: Collection[str]) -> Losses:
        """For the architecture's own objectives."""

    @abstractmethod
    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        """The modules that get a gradient. A stage freezes the rest, so no strategy waits for them."""

    @abstractmethod
    def load_text_weights(self, weights: TextWeights) -> None: ...

    @abstractmethod
    def work(self, batch: Any, objectives: Collection[str]) -> Work: ...

    def contrast(self, objective: str, *embeddings: Tensor) -> Tensor:
        """`(pools,)` losses from this objective's `Losses.embeddings`, arranged as `(pools, records, ...)`."""
        texts, videos = embeddings
        return mil_nce(videos, texts[:, :, None])

    def pool_losses(self, objective: str, *embeddings: Tensor) -> Tensor:
        """`contrast`, whether the objective is the architecture's, an added one or a task's."""
        temperatures = {
            matching.STATE_NCE: matching.COSINE_TEMPERATURE,
            matching.TOWER_NCE: self.config.tower_temperature,
        }
        if objective in temperatures:
            losses = ranking_loss(dot_products(*embeddings), temperatures[objective])
        else:
            losses = (self.task or self).contrast(objective, *embeddings)
        chance.claim(objective, losses)
        return losses

    def after_step(self, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        """Update `memory`. It is called without gradients and alike on every rank, after each step not skipped."""

    def after_step_if(self, taken: Tensor, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        """`taken` is a bool on the device. Reading it waits for the whole step, which an override can avoid."""
        if taken:
            self.after_step(remembered, weights)

    @property
    def loss_phase(self) -> int:
        """Changes at a step from which the losses have another scale by design, which is then no spike."""
        return 0

    @property
    def updates_memory(self) -> bool:
        return self.memory is not None and self.task is None and type(self).after_step is not Network.after_step

    def draw_weights(self, part: nn.Module) -> None:
        part.apply(partial(initialise_like_bert, std=self.config.initial_std))

    def keep_in_memory(self, memory: nn.Module) -> None:
        self.__dict__["memory"] = memory.requires_grad_(False).eval()  # Outside the tree that strategies walk.

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def features(self, video: Tensor) -> Tensor:
        """fp32 `(rows, features)`, from stored features or, through the backbone, from uint8 frames."""
        if video.is_floating_point():
            return video.float()
        assert self.backbone is not None
        count_flops(lambda: self.backbone_flops(video))
        return by_rows(self.backbone, video).float()

    def backbone_flops(self, video: Tensor) -> int:
        if self.backbone is None or video.is_floating_point():
            return 0
        trains = any(parameter.requires_grad for parameter in self.backbone.parameters())
        return len(video) * self.backbone.flops_per_row * (3 if trains else 1)

    def add_heads(self, objectives: Collection[str], category_counts: Sequence[int] = ()) -> None:
        """Give the network new heads for these added objectives."""
        if names := [name for name in objectives if name in HEADS]:
            table = self.word_table() if isinstance(self, JointEncoder) else torch.empty(0)
            sizes = Sizes(self.config, table, self.feature_width, tuple(category_counts))
            self.added = nn.ModuleDict({name: HEADS[name](sizes) for name in names})
            self.draw_weights(self.added)

    def forward(self, batch: Any, objectives: Collection[str]) -> Losses:
        losses = self._all_losses(batch, objectives)
        for name, loss in losses.by_group.items():
            chance.claim(name, loss)
        return losses

    def _all_losses(self, batch: Any, objectives: Collection[str]) -> Losses:
        if self.task is not None:
            return self.task.losses(self, batch, objectives)
        if not isinstance(batch, WithAdded):
            return self.losses(batch, objectives)
        own = self._own(batch, objectives)
        losses = self.losses(batch.own, own) if own else Losses({}, {})
        if EMBEDDING_OBJECTIVE in batch.added:
            assert isinstance(self, DualEncoder)
            clean = batch.clean
            sides = self.embed_text(clean.ids, clean.text), self.embed_video(batch.video, clean.frames)
            losses.embeddings[EMBEDDING_OBJECTIVE] = tuple(side.float() for side in sides)
        if batch.matching:
            losses.embeddings.update(matching.embeddings_of(self, batch.matching, batch.added))
            if batch.matching.candidates:
                losses.by_group[matching.HARD_ALIGN] = matching.hard_align_loss(self, batch.matching)
        if not batch.views:
            return losses
        if isinstance(self, JointEncoder):
            features = self.features(batch.video)
            for name, view in batch.views.items():
                seen = features if view.frame_order is None else features.index_select(0, view.frame_order)
                losses.by_group[name] = self.added[name](self.encode_pairs(view.pairs, seen), view, features)
                chance.claim(name, None)
        else:
            assert isinstance(self, ClipEncoder)
            summary = self.clip_states(batch.video, batch.clean.frames)
            for name, view in batch.views.items():
                losses.by_group[name] = self.added[name](PairStates(summary[:0], None, summary), view, batch.video)
                chance.claim(name, None)
        return losses

    def total_work(self, batch: Any, objectives: Collection[str]) -> Work:
        """With the encoder's forward passes for added objectives. Their heads are left out.

        A task may use the network in any way, as may the objectives that match. Their FLOPs are counted as they are
        done, not here.
        """
        if self.task is not None:
            return Work(len(batch.inputs.video) + len(batch.inputs.pairs.ids), 0)
        if not isinstance(batch, WithAdded):
            return self.work(batch, objectives)
        own = self._own(batch, objectives)
        work = self.work(batch.own, own) if own else Work(0, 0)
        if batch.matching:
            return Work(work.tokens + len(batch.clean.ids) + len(batch.video), 0)
        if not isinstance(self, JointEncoder):
            assert isinstance(self, ClipEncoder)
            return Work(work.tokens + len(batch.video), work.flops + self.clip_flops(batch.video))
        encoded = [view.pairs for view in batch.views.values()] or [batch.clean]
        flops = 3 * sum(self.pair_flops(pairs) for pairs in encoded) + self.backbone_flops(batch.video)
        return Work(work.tokens + len(batch.clean.ids) + len(batch.video), work.flops + flops)

    def _own(self, batch: WithAdded, objectives: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in objectives if name not in batch.added)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The memory follows the network to a device, and never to another type."""
        if self.memory is not None:
            here = next(iter(self.memory.state_dict().values())).device
            self.memory.to(fn(torch.empty(0, device=here)).device)
        return super()._apply(fn, recurse)
