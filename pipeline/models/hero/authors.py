"""The layout of the authors' `hero-tv-ht100.pt`."""

from typing import Any

from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import (
    KeyMap,
    attention_keys,
    encoder_keys,
    module_keys,
    position_keys,
    text_encoder_keys,
)
from pipeline.models.common.conversion import Conversion, Shapes, heads_for
from pipeline.models.hero.config import HEROConfig, HEROData

_CROSS_MODAL, _TEMPORAL, _QUERY = "v_encoder.f_encoder", "v_encoder.c_encoder", "q_feat_attn"
_FRAMES, _WORD_HEAD = f"{_CROSS_MODAL}.img_embeddings", f"{_CROSS_MODAL}.lm_head"
_WORDS = f"{_CROSS_MODAL}.embeddings.word_embeddings.weight"
_TYPES = f"{_CROSS_MODAL}.embeddings.token_type_embeddings.weight"
_MASKS = {"cross_modal": f"{_FRAMES}.mask_embedding.weight", "residual": "v_encoder.mask_embedding.weight"}
_ROBERTA_VOCABULARY, _ROBERTA_PADDED = 50265, 50272


def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """Sizes come from the tensors' shapes, or else from `settings`. Unused rows are cut from `tensors` in place."""
    shapes, paper = Shapes("HERO", tensors), HEROConfig()

    def positions(prefix: str, default: int) -> int:
        return shapes.of(f"{prefix}.position_embeddings.weight", default)[0]

    rows, width = shapes.of(_WORDS)
    vocabulary_size = settings.get("vocab_size", _ROBERTA_VOCABULARY if rows == _ROBERTA_PADDED else rows)
    if not 0 <= rows - vocabulary_size < 8:
        raise UserError(
            f"config.json gives vocab_size {vocabulary_size}, which no padding to a multiple of 8 makes the "
            f"checkpoint's {rows} words; correct it or move it away"
        )
    config = HEROConfig(
        width=width,
        heads=heads_for(width, settings),
        feedforward_width=shapes.of(f"{_CROSS_MODAL}.encoder.layer.0.intermediate.dense.weight")[0],
        text_layers=shapes.layers(f"{_CROSS_MODAL}.encoder", paper.text_layers),
        temporal_layers=shapes.layers(f"{_TEMPORAL}.encoder", paper.temporal_layers),
        text_positions=positions(f"{_CROSS_MODAL}.embeddings", paper.text_positions),
        subtitle_frame_positions=positions(_FRAMES, paper.subtitle_frame_positions),
        temporal_positions=positions(f"{_TEMPORAL}.embeddings", paper.temporal_positions),
        query_positions=positions(f"{_QUERY}.query_pos_embed", paper.query_positions),
        order_classes=shapes.of("v_encoder.fom_output.linear_2.weight", paper.order_classes)[0],
        span_kernel=shapes.of("video_st_predictor.weight", paper.span_kernel)[-1],
    )
    _keep_used_rows(tensors, vocabulary_size)
    return Conversion(
        model=config,
        data=HEROData(max_tokens=min(HEROData().max_tokens, config.most_tokens)),
        video=VideoConfig(backbone="resnet152_slowfast", rate=2 / 3, window=32, max_frames=config.most_frames),
        vocabulary_size=vocabulary_size,
        feature_width=shapes.of(f"{_FRAMES}.img_linear.weight")[-1],
        tokenizer="FacebookAI/roberta-base" if vocabulary_size == _ROBERTA_VOCABULARY else None,
        keys=_keys(config),
        tied={f"{_WORD_HEAD}.decoder.weight": _WORDS},
        unused=(f"{_CROSS_MODAL}.pooler.", f"{_TEMPORAL}.pooler.", f"{_CROSS_MODAL}.pad", "v_encoder.pad"),
    )


def _keep_used_rows(tensors: dict[str, Tensor], vocabulary_size: int) -> None:
    """The authors pad the vocabulary, and use row 1 of the type table and of each mask table. We use row 0."""
    words = dict.fromkeys((_WORDS, f"{_WORD_HEAD}.decoder.weight", f"{_WORD_HEAD}.bias"), slice(vocabulary_size))
    for key, rows in (words | dict.fromkeys(_MASKS.values(), slice(1, None))).items():
        if key in tensors:
            tensors[key] = tensors[key][rows]
    if _TYPES in tensors:
        tensors[_TYPES] = tensors[_TYPES].flip(0)


def _keys(config: HEROConfig) -> KeyMap:
    attention = f"{_QUERY}.query_self_attention"
    modules = {
        "frame_embedding.input_norm": f"{_FRAMES}.img_LayerNorm",
        "frame_embedding.projection": f"{_FRAMES}.img_linear",
        "frame_residual.norm": "v_encoder.frame_transform.LayerNorm",
        "frame_residual.linear": "v_encoder.frame_transform.net.1",
        "query_encoder.projection.norm": f"{_QUERY}.query_input_proj.LayerNorm",
        "query_encoder.projection.linear": f"{_QUERY}.query_input_proj.net.1",
        "word_head.dense": f"{_WORD_HEAD}.dense",
        "word_head.norm": f"{_WORD_HEAD}.LayerNorm",
        "frame_head.dense": "v_encoder.feat_regress.net.0",
        "frame_head.norm": "v_encoder.feat_regress.net.2",
        "frame_head.output": "v_encoder.feat_regress.net.3",
        "order_head.dense": "v_encoder.fom_output.linear_1",
        "order_head.norm": "v_encoder.fom_output.LayerNorm",
        "order_head.output": "v_encoder.fom_output.linear_2",
        "span_head.query": "video_query_linear",
    }
    keys = (
        text_encoder_keys("cross_modal_encoder.", f"{_CROSS_MODAL}.", config.text_layers)
        | position_keys("frame_embedding.placement", _FRAMES, types=False)
        | position_keys("temporal_encoder.placement", f"{_TEMPORAL}.embeddings", types=False)
        | encoder_keys("temporal_encoder.encoder", f"{_TEMPORAL}.encoder", config.temporal_layers)
        | position_keys("query_encoder.placement", f"{_QUERY}.query_pos_embed", types=False)
        | attention_keys("query_encoder.attention", f"{attention}.self", f"{attention}.output")
    )
    for ours, theirs in modules.items():
        keys |= module_keys(ours, theirs)
    for path, theirs in _MASKS.items():
        keys[f"frame_masks.{path}"] = (theirs,)
    keys["query_encoder.score.weight"] = (f"{_QUERY}.modular_vector_mapping.weight",)
    keys["word_head.bias"] = (f"{_WORD_HEAD}.bias",)
    keys["span_head.edges.weight"] = ("video_st_predictor.weight", "video_ed_predictor.weight")
    return keys
