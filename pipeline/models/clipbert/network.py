"""ClipBERT (Lei et al., 2021): a 2D CNN turns a short clip into one grid, and BERT runs on `[text; grid]`.

A video is a few such clips, each scored alone. Departures from the authors' code are in docs/models/clipbert.md.
"""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from pipeline.layers.appending import append_rows
from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead, fuse_clips
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.runtime.execution import by_rows, count_flops
from pipeline.layers.transformer import LayerNorm, Subset
from pipeline.models.clipbert.batch import ClipBERTBatch
from pipeline.models.clipbert.cnn import GridCNN, frame_flops
from pipeline.models.clipbert.config import ClipBERTConfig
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.objectives.completion import classification_loss, word_loss


class GridEmbedding(nn.Module):
    """Adds a row, a column and the visual type to each cell, then normalises. Nothing tells it the time."""

    def __init__(self, config: ClipBERTConfig) -> None:
        super().__init__()
        self.rows = nn.Embedding(config.grid_rows, config.width)
        self.columns = nn.Embedding(config.grid_columns, config.width)
        self.types = nn.Embedding(1, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, grids: Tensor, kept: Tensor | None = None) -> Tensor:
        """`(grids, rows, columns, width)` to flat cells: all, or each grid's line of `kept`."""
        count, rows, columns, _ = grids.shape
        row, column, grid = (torch.arange(stop, device=grids.device) for stop in (rows, columns, count))
        places = self.rows(row).float()[:, None] + self.columns(column) + self.types(row[:1])
        cells = (grids + places).flatten(0, 2)
        if kept is not None:
            cells = cells.index_select(0, (kept + grid[:, None] * rows * columns).flatten())
        return self.dropout(self.norm(cells))


class MatchHead(nn.Module):
    """BERT's pooler and two logits, of which the second says that the pair is matched."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pooler = nn.Linear(width, width)
        self.classifier = nn.Linear(width, 2)

    def forward(self, first_states: Tensor) -> Tensor:
        return self.classifier(torch.tanh(self.pooler(first_states))).float()


class ClipBERT(RanksByMatch):
    architecture = "clipbert"
    config: ClipBERTConfig

    def __init__(self, config: ClipBERTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.cnn = GridCNN(config)
        self.grid_embedding = GridEmbedding(config)
        self.bert = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.word_head = TiedHead(config, self.bert.words.weight)
        self.match_head = MatchHead(config.width)
        self.draw_weights(self)
        self._grid_cells = 1  # Of the latest frames, for `pair_flops`: pairs do not tell their frames' size.

    def features(self, video: Tensor) -> Tensor:
        """`(clips, rows, columns, width)`: the mean of the grids of each clip's frames."""
        count_flops(lambda: self.backbone_flops(video))
        grids = by_rows(self.cnn, video.flatten(0, 1)).unflatten(0, video.shape[:2]).mean(1)
        self._grid_cells = grids.shape[1] * grids.shape[2]
        return grids

    def encode(self, ids: Tensor, text: Packing, cells: Tensor, joint: Joint, keep: Subset | None = None) -> Tensor:
        """Each text and each grid is embedded once, however many sequences hold it."""
        words = self.bert.placement(self.bert.words(ids), text.position)
        return self.bert.encoder(torch.cat([words, cells]), joint.mask, joint.rows, keep)

    def losses(self, batch: ClipBERTBatch, objectives: Collection[str]) -> Losses:
        cells = self.grid_embedding(self.features(batch.video), batch.cells)
        states = self.encode(batch.masked_ids, batch.text, cells, batch.joint, batch.kept)
        losses = {}
        if "mlm" in objectives:
            losses["mlm"] = word_loss(self.word_head, states, batch.words)
        if "match" in objectives:
            logits = self.match_head(states.index_select(0, batch.first_rows.flatten()))
            fused = fuse_clips(logits.unflatten(0, batch.first_rows.shape), self.config.clip_fusion)
            losses["match"] = classification_loss(fused, batch.matches)
        return Losses(losses, {})

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """For added objectives, all of a video's short clips make one grid by their mean."""
        grids = pairs.frames.queries.mean(features.flatten(1)).unflatten(1, features.shape[1:])
        joint = _with_cells(pairs, grids.shape[1] * grids.shape[2])
        states = self.encode(pairs.ids, pairs.text.queries, self.grid_embedding(grids), joint)
        return PairStates(states.index_select(0, joint.part_rows[0]), None, states.index_select(0, joint.firsts.rows))

    def pair_flops(self, pairs: Pairs) -> int:
        embedded = len(pairs.ids) + pairs.frames.queries.sequences * self._grid_cells
        return self.bert.encoder.flops(_with_cells(pairs, self._grid_cells).mask, embedded)

    def encoder_parts(self) -> list[nn.Module]:
        return [*self.cnn.trainable_parts(), self.grid_embedding, self.bert]

    def word_table(self) -> Tensor:
        return self.bert.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        heads = {"mlm": self.word_head, "match": self.match_head}
        return [*self.encoder_parts(), *(head for objective, head in heads.items() if objective in objectives)]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.bert, self.word_head)

    def backbone_flops(self, video: Tensor) -> int:
        clips, window, size = video.shape[:3]
        return clips * window * frame_flops(self.config, size, self.cnn.grid_encoder.weight.requires_grad)

    def work(self, batch: ClipBERTBatch, objectives: Collection[str]) -> Work:
        embedded = batch.text.tokens + batch.cells.numel()
        flops = self.bert.encoder.flops(batch.joint.mask, embedded, batch.kept)
        flops += len(batch.words) * self.word_head.flops_per_row
        if "match" in objectives:
            flops += 2 * batch.first_rows.numel() * self.config.width**2
        return Work(batch.joint.mask.queries.tokens, 3 * flops + self.backbone_flops(batch.video))


def _with_cells(pairs: Pairs, cells: int) -> Joint:
    """The pairs' sequences with a grid's cells in place of their frames."""
    text = pairs.text.queries
    word_rows = pairs.joint.rows.index_select(0, pairs.joint.part_rows[0])
    cell_rows = text.tokens + pairs.clip_of[:, None] * cells + torch.arange(cells, device=word_rows.device)
    return append_rows(word_rows, text.lengths.index_select(0, pairs.text_of), text.longest, cell_rows)
