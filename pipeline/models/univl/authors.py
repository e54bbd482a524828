"""The layout of the authors' `univl.pretrained.bin`."""

from typing import Any

from torch import Tensor

from datamodules.shards.format.manifest import S3D_HOWTO100M
from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import (
    KeyMap,
    attention_keys,
    encoder_keys,
    feedforward_keys,
    head_keys,
    module_keys,
    position_keys,
    text_encoder_keys,
)
from pipeline.models.common.conversion import Conversion, Shapes, bert_tokenizer, heads_for
from pipeline.models.univl.config import UniVLConfig, UniVLData

_WORDS = "bert.embeddings.word_embeddings.weight"
_POSITIONS = "bert.embeddings.position_embeddings.weight"
_PROJECTION = "visual.embeddings.word_embeddings.weight"


def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """Sizes come from the tensors' shapes. `settings` gives those that shapes cannot, under the authors' names."""
    shapes = Shapes("UniVL", tensors)
    vocabulary_size, width = shapes.of(_WORDS)
    paper = UniVLConfig()
    text_positions = shapes.of(_POSITIONS)[0]
    video_positions = shapes.of("visual.embeddings.position_embeddings.weight")[0]
    max_words = settings.get("max_words", min(paper.cross_video_offset, text_positions))
    config = UniVLConfig(
        width=width,
        heads=heads_for(width, settings),
        feedforward_width=shapes.of("bert.encoder.layer.0.intermediate.dense.weight")[0],
        text_layers=shapes.layers("bert.encoder", paper.text_layers),
        video_layers=shapes.layers("visual.encoder", paper.video_layers),
        cross_layers=shapes.layers("cross.encoder", paper.cross_layers),
        decoder_layers=shapes.layers("decoder.decoder", paper.decoder_layers),
        text_positions=text_positions,
        video_positions=video_positions,
        cross_positions=shapes.of("cross.embeddings.position_embeddings.weight", paper.cross_positions)[0],
        cross_video_offset=max_words,
    )
    return Conversion(
        model=config,
        data=UniVLData(max_tokens=max_words),
        video=VideoConfig(
            backbone=S3D_HOWTO100M, window=16, max_frames=settings.get("max_frames", min(64, video_positions))
        ),
        vocabulary_size=vocabulary_size,
        feature_width=shapes.of(_PROJECTION)[1],
        tokenizer=bert_tokenizer(vocabulary_size),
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
        | position_keys("video_encoder.placement", "visual.embeddings", types=False)
        | encoder_keys("video_encoder.encoder", "visual.encoder", config.video_layers)
        | position_keys("cross_encoder.placement", "cross.embeddings", types=True)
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
