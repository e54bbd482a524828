"""The authors' pre-training checkpoints (google-research, `vatt/`): their tensors' names and layouts, and our own."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.config.parsing import parse_section
from pipeline.config.sections import VideoConfig
from pipeline.core.naming import tensorflow_prefix
from pipeline.core.tensorflow_checkpoint import read_tensorflow_checkpoint
from pipeline.core.weights import MEMORY, read_foreign_weights
from pipeline.layers.pretrained import KeyMap
from pipeline.models.common.conversion import Conversion, Shapes
from pipeline.models.vatt.config import VATTConfig, VATTData

VOCABULARY_NAME = "howto100m_en.txt"
_FPS, _HEAD_WIDTH, _TEST_CLIPS = 10, 64, 4
_MODEL, _VALUE = "model/layer_with_weights-0/", "/.ATTRIBUTES/VARIABLE_VALUE"
_VIDEO, _AUDIO, _TEXT = "_base_layer/vid_backbone/_base", "_base_layer/aud_backbone/_base", "_base_layer/txt_backbone"
_SHARED, _HEAD = "_base_layer/unified_backbone/unified_transformer", "_head_layer/_bridge_heads/0"
_AXES = {"video": ("temporal", "vertical", "horizontal"), "audio": ("temporal",), "text": ("temporal",)}
_FIXED = {"activation": "gelu", "pre_norm": True}
"""Settings of theirs that leave no trace in the tensors, at the only values that we compute."""
_AUTHORS_FORM = {
    "text_form": "authors",
    "inner_dropout": True,
    "initialisation": "keras",
    "position_resizing": "spline",
    "normalise_clips": False,
    "delete_punctuation": True,
}


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The model's variables by their short names. A kernel has its outputs first, as a weight does in torch."""
    prefix = tensorflow_prefix(path)
    stored = read_tensorflow_checkpoint(prefix) if prefix else read_foreign_weights(path)
    variables = {
        name.removeprefix(_MODEL).removesuffix(_VALUE): tensor
        for name, tensor in stored.items()
        if not name.startswith(("optimizer/", "save_counter/")) and "/.OPTIMIZER_SLOT/" not in name
    }
    return {
        name: tensor.movedim(-1, 0) if name.endswith("/kernel") and tensor.dim() else tensor
        for name, tensor in variables.items()
    }


def convert(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
    """`settings` has the keys of the authors' configuration by section, as in `video.num_heads`."""
    _require_supported(settings)
    agnostic = any(name.startswith(_SHARED) for name in tensors)
    keys = (_agnostic_keys if agnostic else _specific_keys)(tensors) | _head_keys()
    shapes = Shapes("VATT pre-training", tensors)

    def shape(ours: str, rank: int = 2, part: int = 0) -> tuple[int, ...]:
        if len(found := shapes.of(keys[ours][part])) != rank or not all(found):
            raise UserError(f"{keys[ours][part]} has the shape {found}, unlike VATT's; check the file")
        return found

    width, frames, size, _, _ = shape("video_encoder.embedding.projection.weight", 5)
    audio_width, samples, _ = shape("audio_encoder.embedding.projection.weight", 3)
    words, word_width = shape("words.weight")
    found = {
        "variant": "agnostic" if agnostic else "specific",
        "patch_frames": frames,
        "patch_size": size,
        "patch_samples": samples,
        "time_positions": shape("video_encoder.embedding.positions.tables")[0],
        "space_positions": shape("video_encoder.embedding.positions.tables", part=1)[0],
        "audio_positions": shape("audio_encoder.embedding.positions.tables")[0],
        "word_width": word_width,
        "freeze_words": True,
        "audio_space_width": shape("audio_head.weight")[0],
        "text_space_width": shape("text_head.weight")[0],
    }

    def transformer(ours: str, modality: str, width: int, heads: Any) -> dict[str, Any]:
        prefix = "" if modality == "video" else f"{modality}_"
        return {
            f"{prefix}width": width,
            f"{prefix}heads": heads,
            f"{prefix}feedforward_width": shape(f"{ours}.layers.0.feedforward.expand.weight")[0],
            f"{modality}_layers": sum(bool(re.fullmatch(rf"{ours}\..*\.query\.weight", name)) for name in keys),
        }

    section, head_width = "unified" if agnostic else "video", _HEAD_WIDTH
    if agnostic:
        found["text_positions"] = shape("text_encoder.embedding.positions.tables")[0]
    else:
        # Only the text encoder's shapes show its heads. The authors' are equally wide in all three transformers.
        found["relative_buckets"], text_heads = shape("text_encoder.transformer.relative_bias.table")
        text_width = shape("text_encoder.embedding.projection.weight")[0]
        head_width = max(1, text_width // text_heads)
        audio_heads = settings.get("audio.num_heads", max(1, audio_width // head_width))
        found |= transformer("text_encoder.transformer", "text", text_width, text_heads)
        found |= transformer("audio_encoder.transformer", "audio", audio_width, audio_heads)
    heads = settings.get("num_attention_heads", settings.get(f"{section}.num_heads", max(1, width // head_width)))
    found |= transformer("shared_transformer" if agnostic else "video_encoder.transformer", "video", width, heads)
    stated = {"norm_eps": f"{section}.layer_norm_epsilon", "dropout": f"{section}.dropout_rate"}
    stated |= {"relative_distance": "text.max_relative_distance", "temperature": "loss.temperature"}
    found |= {ours: settings[theirs] for ours, theirs in stated.items() if theirs in settings}

    model = parse_section(VATTConfig, _AUTHORS_FORM | found, "model")
    window, side = model.time_positions * frames, model.space_positions * size
    video = VideoConfig(
        rate=_FPS / window, size=side, window=window, max_frames=_TEST_CLIPS, long_clips="spread", random_crop=True
    )
    data = VATTData(
        max_tokens=model.text_positions + 2, smallest_crop=1.0, stretch_rate=0.8, flip_rate=0.5, relative_noise=True
    )
    return Conversion(model, data, video, words, 3, None, keys, {}, (), reshaped=_patches_flat)


def _patches_flat(weight: Tensor) -> Tensor:
    """A convolution's kernel as the weight of a Linear."""
    return weight.flatten(1) if weight.dim() > 2 else weight


def _require_supported(settings: dict[str, Any]) -> None:
    fixed = {f"{part}.{key}": value for part in (*_AXES, "unified") for key, value in _FIXED.items()}
    if "audio.temporal_patch_size" in settings:
        fixed["audio.temporal_patch_stride"] = settings["audio.temporal_patch_size"]
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise UserError(f"config.json gives {key} as {settings[key]}; only a VATT with {value} can be imported")


def _specific_keys(tensors: dict[str, Tensor]) -> KeyMap:
    relative_bias = f"{_TEXT}/base_lm/layers/0/self_attention/attention/relative_attention_bias/embeddings"
    keys: KeyMap = {
        "words.weight": (f"{_TEXT}/embedding/embeddings",),
        "text_encoder.embedding.aggregation": (f"{_TEXT}/agg_embedding",),
        "text_encoder.transformer.relative_bias.table": (relative_bias,),
    }
    keys |= _linear("text_encoder.embedding.projection", f"{_TEXT}/pre_proj", bias=False)
    keys |= _transformer("text_encoder.transformer", f"{_TEXT}/base_lm", tensors, t5=True)
    for modality, theirs, patches in (("video", _VIDEO, "voxel_to_patch"), ("audio", _AUDIO, "wave_to_patch")):
        keys |= _linear(f"{modality}_encoder.embedding.projection", f"{theirs}/{patches}")
        keys |= _places(modality, f"{theirs}/pos_embedding_lookup", f"{theirs}/agg_embedding")
        keys |= _transformer(f"{modality}_encoder.transformer", f"{theirs}/tx", tensors)
    return keys


def _agnostic_keys(tensors: dict[str, Tensor]) -> KeyMap:
    keys = _transformer("shared_transformer", f"{_SHARED}/tx", tensors)
    keys["words.weight"] = (f"{_SHARED}/raw_to_embeddings/text/embeddings",)
    keys |= _linear("text_encoder.embedding.projection", f"{_SHARED}/pre_proj/text")
    for modality in ("video", "audio"):
        keys |= _linear(f"{modality}_encoder.embedding.projection", f"{_SHARED}/raw_to_embeddings/{modality}")
        keys |= _linear(f"{modality}_encoder.embedding.adapter.0", f"{_SHARED}/pre_proj/{modality}")
    for modality, short in (("video", "vid"), ("audio", "aud"), ("text", "txt")):
        keys |= _places(modality, f"{_SHARED}/pos_embedding_lookup/{modality}", f"{_SHARED}/{short}_agg_embedding")
        keys |= _linear(f"{modality}_encoder.adapter.0", f"{_SHARED}/post_proj/{modality}")
    return keys


def _head_keys() -> KeyMap:
    keys = _linear("audio_head", f"{_HEAD}/aud_to_va") | _linear("text_head", f"{_HEAD}/txt_to_vat")
    steps = ("vid_to_hid", "hid_to_va/pre_bn"), ("hid_to_va/dense", "hid_to_va/bn"), ("va_to_vat/dense", "va_to_vat/bn")
    for number, (dense, norm) in enumerate(steps):
        keys |= _linear(f"video_head.{number}", f"{_HEAD}/{dense}", bias=False)
        keys[f"video_head.{number}.scale"] = (f"{_HEAD}/{norm}/gamma",)
        keys[f"video_head.{number}.shift"] = (f"{_HEAD}/{norm}/beta",)
        keys |= {f"{MEMORY}{number}.{kind}": (f"{_HEAD}/{norm}/moving_{kind}",) for kind in ("mean", "variance")}
    return keys


def _places(modality: str, positions: str, aggregation: str) -> KeyMap:
    ours = f"{modality}_encoder.embedding"
    tables = tuple(f"{positions}/{axis}_position_embeddings/embeddings" for axis in _AXES[modality])
    keys = {f"{ours}.aggregation": (aggregation,), f"{ours}.positions.tables": tables}
    return keys | _norm(f"{ours}.positions.norm", f"{positions}/layernorm")


def _transformer(ours: str, theirs: str, tensors: dict[str, Tensor], t5: bool = False) -> KeyMap:
    numbers = [int(match[1]) for name in tensors if (match := re.match(rf"{theirs}/layers/(\d{{1,3}})/", name))]
    keys = _norm(f"{ours}.norm", f"{theirs}/final_layer_norm", rms=t5)
    for number in range(max(numbers, default=0) + 1):
        mine, layer = f"{ours}.layers.{number}", f"{theirs}/layers/{number}"
        branch = f"{layer}/self_attention" if t5 else layer
        attention = f"{branch}/attention" if t5 else f"{branch}/mha"
        keys |= _norm(f"{mine}.attention.norm", f"{branch}/layer_norm", rms=t5)
        keys |= _linear(f"{mine}.attention.query", f"{attention}/q", bias=not t5)
        keys |= _linear(f"{mine}.attention.key_value", f"{attention}/k", f"{attention}/v", bias=not t5)
        keys |= _linear(f"{mine}.attention.output", f"{attention}/o", bias=not t5)
        keys |= _norm(f"{mine}.feedforward.norm", f"{layer}/feed_forward/layer_norm")
        keys |= _linear(f"{mine}.feedforward.expand", f"{layer}/feed_forward/mlp/wi", bias=not t5)
        keys |= _linear(f"{mine}.feedforward.contract", f"{layer}/feed_forward/mlp/wo", bias=not t5)
    return keys


def _linear(ours: str, *theirs: str, bias: bool = True) -> KeyMap:
    kinds = {"weight": "kernel"} | ({"bias": "bias"} if bias else {})
    return {f"{ours}.{mine}": tuple(f"{name}/{kind}" for name in theirs) for mine, kind in kinds.items()}


def _norm(ours: str, theirs: str, rms: bool = False) -> KeyMap:
    kinds = {"weight": "weight"} if rms else {"weight": "gamma", "bias": "beta"}
    return {f"{ours}.{mine}": (f"{theirs}/{kind}",) for mine, kind in kinds.items()}
