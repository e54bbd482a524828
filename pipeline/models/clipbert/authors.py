"""The layout of the authors' `clipbert_image_text_pretrained.pt`."""

from typing import Any

import torch
from torch import Tensor

from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import KeyMap, head_keys, module_keys, text_encoder_keys
from pipeline.models.clipbert.cnn import GridCNN
from pipeline.models.clipbert.config import ClipBERTConfig, ClipBERTData
from pipeline.models.common.conversion import Conversion, Shapes, bert_tokenizer, heads_for

_BERT = "transformer.bert"
_GRID = f"{_BERT}.visual_embeddings"
_HEAD = "transformer.cls.predictions"
_WORDS = f"{_BERT}.embeddings.word_embeddings.weight"
_DETECTOR = "cnn.feature."
_RESNET = f"{_DETECTOR}backbone."
_VIDEO_SIZE = 448


def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """Sizes come from the tensors' shapes. The video input is that of the authors' retrieval experiments."""
    shapes, paper = Shapes("ClipBERT", tensors), ClipBERTConfig()
    vocabulary_size, width = shapes.of(_WORDS)
    config = ClipBERTConfig(
        width=width,
        heads=heads_for(width, settings),
        feedforward_width=shapes.of(f"{_BERT}.encoder.layer.0.intermediate.dense.weight")[0],
        text_layers=shapes.layers(f"{_BERT}.encoder", paper.text_layers),
        text_positions=shapes.of(f"{_BERT}.embeddings.position_embeddings.weight")[0],
        grid_rows=shapes.of(f"{_GRID}.row_position_embeddings.weight")[0],
        grid_columns=shapes.of(f"{_GRID}.col_position_embeddings.weight")[0],
    )
    largest = 2 * config.cnn_stride * min(config.grid_rows, config.grid_columns)
    detector_heads = [key for key in tensors if key.startswith(_DETECTOR) and not key.startswith(_RESNET)]
    return Conversion(
        model=config,
        data=ClipBERTData(max_tokens=min(ClipBERTData().max_tokens, config.text_positions)),
        video=VideoConfig(size=min(_VIDEO_SIZE, largest), window=2, rate=1, max_frames=16),
        vocabulary_size=vocabulary_size,
        feature_width=3,
        tokenizer=bert_tokenizer(vocabulary_size),
        keys=_keys(config),
        tied={f"{_HEAD}.decoder.weight": _WORDS, f"{_HEAD}.decoder.bias": f"{_HEAD}.bias"},
        unused=(f"{_GRID}.position_embeddings.", *detector_heads),
        optional=("cnn.",),
    )


def _keys(config: ClipBERTConfig) -> KeyMap:
    with torch.device("meta"):
        resnet = GridCNN(config).backbone.state_dict()
    own: KeyMap = {
        **{f"cnn.backbone.{name}": (f"{_RESNET}{name}",) for name in resnet},
        "cnn.grid_encoder.weight": ("cnn.grid_encoder.0.weight",),
        "grid_embedding.rows.weight": (f"{_GRID}.row_position_embeddings.weight",),
        "grid_embedding.columns.weight": (f"{_GRID}.col_position_embeddings.weight",),
        "grid_embedding.types.weight": (f"{_GRID}.token_type_embeddings.weight",),
    }
    return (
        own
        | module_keys("grid_embedding.norm", f"{_GRID}.LayerNorm")
        | text_encoder_keys("bert.", f"{_BERT}.", config.text_layers)
        | head_keys("word_head.", _HEAD)
        | module_keys("match_head.pooler", f"{_BERT}.pooler.dense")
        | module_keys("match_head.classifier", "transformer.cls.seq_relationship")
    )
