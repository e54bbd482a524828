"""The layout of the authors' `univl.pretrained.bin`."""

import re
from typing import Any

from torch import Tensor

from datamodules.errors import UserError
from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import (
    KeyMap,
    attention_keys,
    encoder_keys,
    feedforward_keys,
    head_keys,
    module_keys,
    placement_keys,
    text_encoder_keys,
)
from pipeline.models.conversion import Conversion
from pipeline.models.univl.config import UniVLConfig, UniVLData

_WORDS = "bert.embeddings.word_embeddings.weight"
_POSITIONS = "bert.embeddings.position_embeddings.weight"
_PROJECTION = "visual.embeddings.word_embeddings.weight"
_BERT_VOCABULARY = 30522


def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """Sizes come from the tensors' shapes. `settings` gives those that shapes cannot, under the authors' names."""

    def shape(key: str, default: int | None = None) -> tuple[int, ...]:
        if key in tensors:
            return tuple(tensors[key].shape)
        if default is None:
            raise UserError(f"this is not a UniVL checkpoint: it lacks {key}; check the file and the model's name")
        return (default,)

    def layers(prefix: str, default: int) -> int:
        found = [int(match[1]) for key in tensors if (match := re.match(rf"{prefix}\.layer\.(\d+)\.", key))]
        return max(found, default=default - 1) + 1

    vocabulary_size, width = shape(_WORDS)
    paper = UniVLConfig()
    text_positions, video_positions = shape(_POSITIONS)[0], shape("visual.embeddings.position_embeddings.weight")[0]
    max_words = settings.get("max_words", min(paper.cross_video_offset, text_positions))
    config = UniVLConfig(
        width=width,
        heads=settings.get("num_attention_heads", max(1, width // 64)),
        feedforward_width=shape("bert.encoder.layer.0.intermediate.dense.weight")[0],
        text_layers=layers("bert.encoder", paper.text_layers),
        video_layers=layers("visual.encoder", paper.video_layers),
        cross_layers=layers("cross.encoder", paper.cross_layers),
        decoder_layers=layers("decoder.decoder", paper.decoder_layers),
        text_positions=text_positions,
        video_positions=video_positions,
        cross_positions=shape("cross.embeddings.position_embeddings.weight", paper.cross_positions)[0],
        cross_video_offset=max_words,
    )
    return Conversion(
        model=config,
        data=UniVLData(max_tokens=max_words),
        video=VideoConfig(
            backbone="s3d_howto100m", window=16, max_frames=settings.get("max_frames", min(64, video_positions))
        ),
        vocabulary_size=vocabulary_size,
        feature_width=shape(_PROJECTION)[1],
        tokenizer="google-bert/bert-base-uncased" if vocabulary_size == _BERT_VOCABULARY else None,
        keys=_keys(config),
        tied={
            "cls.predictions.decoder.weight": _WORDS,
            "decoder.classifier.cls.predictions.decoder.weight": _WORDS,
            "decoder.embeddings.word_embeddings.weight": _WORDS,
            "decoder.embeddings.position_embeddings.weight": _POSITIONS,
            "cls_visual.predictions.weight": _PROJECTION,
        },
        unused=("bert.pooler.", "visual.pooler."),
    )


def _keys(config: UniVLConfig) -> KeyMap:
    keys = (
        text_encoder_keys("text_encoder.", "bert.", config.text_layers)
        | module_keys("video_encoder.input_norm", "normalize_video.visual_norm2d")
        | module_keys("video_encoder.projection", "visual.embeddings.word_embeddings")
        | placement_keys("video_encoder.placement", "visual.embeddings", types=False)
        | encoder_keys("video_encoder.encoder", "visual.encoder", config.video_layers)
        | placement_keys("cross_encoder.placement", "cross.embeddings", types=True)
        | encoder_keys("cross_encoder.encoder", "cross.encoder", config.cross_layers)
        | module_keys("text_decoder.placement.norm", "decoder.embeddings.LayerNorm")
        | head_keys("text_decoder.head.", "decoder.classifier.cls.predictions")
        | head_keys("word_head.", "cls.predictions")
        | head_keys("frame_head.", "cls_visual.predictions")
        | module_keys("pair_scorer.pooler", "cross.pooler.dense")
        | module_keys("pair_scorer.score", "similarity_dense")
    )
    for number in range(config.decoder_layers):
        ours, theirs = f"text_decoder.decoder.layers.{number}", f"decoder.decoder.layer.{number}"
        keys |= attention_keys(f"{ours}.attention", f"{theirs}.slf_attn.att", f"{theirs}.slf_attn.output")
        keys |= attention_keys(f"{ours}.memory_attention", f"{theirs}.enc_attn.att", f"{theirs}.enc_attn.output")
        keys |= feedforward_keys(f"{ours}.feedforward", theirs)
    return keys
