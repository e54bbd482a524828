"""The layout of the weights in the authors' `checkpoint_best.pt`."""

from typing import Any

from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import S3D_HOWTO100M_VLM, S3D_VLM_WINDOW
from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import module_keys, text_encoder_keys
from pipeline.models.common.conversion import Conversion, Shapes, bert_tokenizer, heads_for
from pipeline.models.vlm.config import VLMConfig, VLMData

_ROOT = "mmmodel.mm_encoder"
_EMBEDDINGS = f"{_ROOT}.bert.embeddings"
_WORDS = f"{_EMBEDDINGS}.word_embeddings.weight"
_BERT_SEPARATOR = 102
_SLOTS = 96


def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """Sizes come from the tensors' shapes. `settings` gives those that shapes cannot, under the authors' names."""
    shapes, paper = Shapes("VLM", tensors), VLMConfig()
    vocabulary_size, width = shapes.of(_WORDS)
    config = VLMConfig(
        width=width,
        heads=heads_for(width, settings),
        feedforward_width=shapes.of(f"{_ROOT}.bert.encoder.layer.0.intermediate.dense.weight")[0],
        text_layers=shapes.layers(f"{_ROOT}.bert.encoder", paper.text_layers),
        text_positions=shapes.of(f"{_EMBEDDINGS}.position_embeddings.weight")[0],
        frame_slots=settings.get("max_video_len", paper.frame_slots),
        separator_id=settings.get("sep_token_id", _BERT_SEPARATOR),
    )
    slots = min(settings.get("max_len", _SLOTS), config.text_positions)
    if (max_tokens := slots - config.frame_slots - 1) < 3:
        raise UserError(
            f"{config.frame_slots} frames leave no room for text in {slots} positions; "
            "give max_video_len and max_len in a config.json beside the file"
        )
    return Conversion(
        model=config,
        data=VLMData(max_tokens=max_tokens),
        video=VideoConfig(backbone=S3D_HOWTO100M_VLM, window=S3D_VLM_WINDOW, max_frames=config.frame_slots),
        vocabulary_size=vocabulary_size,
        feature_width=shapes.of(f"{_ROOT}.videomlp.linear1.weight")[1],
        tokenizer=bert_tokenizer(vocabulary_size),
        keys=text_encoder_keys("bert.", f"{_ROOT}.bert.", config.text_layers)
        | module_keys("video_mlp.dense", f"{_ROOT}.videomlp.linear1")
        | module_keys("video_mlp.norm", f"{_ROOT}.videomlp.LayerNorm")
        | module_keys("video_mlp.output", f"{_ROOT}.videomlp.linear2")
        | module_keys("token_head.dense", f"{_ROOT}.cls.predictions.transform.dense")
        | module_keys("token_head.norm", f"{_ROOT}.cls.predictions.transform.LayerNorm"),
        tied={f"{_ROOT}.cls.predictions.decoder.weight": _WORDS},
        unused=(f"{_ROOT}.bert.pooler.", f"{_EMBEDDINGS}.seg_embeddings.", f"{_EMBEDDINGS}.position_ids"),
    )
