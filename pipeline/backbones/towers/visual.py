"""Any image or video encoder that `transformers` loads, with the preprocessing that it was published with."""

import inspect
from typing import Any

from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.core.framing import Framing
from pipeline.backbones.hub import is_image_text, keep_one_tower, load_whole, loading

_WHAT = "an image or video encoder"
_REMEDY = "name a model such as google/siglip-base-patch16-224, or a folder that `save_pretrained` wrote"
_INPUTS = ("pixel_values", "pixel_values_videos")


def frames_taken_by(name: str) -> int | None:
    """How many frames a video encoder takes at once. None for an image encoder."""
    with loading(name, _WHAT, _REMEDY) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    visual = getattr(config, "vision_config", config)
    return getattr(visual, "num_frames", None) or getattr(visual, "frames_per_clip", None)


class VisualTower(nn.Module):
    """Normalised pixels, `(rows, 3, size, size)` or for a video encoder `(rows, 3, frames, size, size)`, to vectors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.takes_video = frames_taken_by(name) is not None
        with loading(name, _WHAT, _REMEDY) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            kind = transformers.MODEL_MAPPING.get(type(config), None)
            self._is_paired = is_image_text(kind)
            is_encoder = getattr(kind, "main_input_name", None) in _INPUTS and not config.is_encoder_decoder
            if not (self._is_paired or is_encoder):
                raise UserError(f"{name} is a {config.model_type} model, which does not embed pictures; {_REMEDY}")
            self.model = load_whole(transformers.AutoModel, name)
            is_for_video = self.model.main_input_name == "pixel_values_videos"
            processors = transformers.AutoVideoProcessor if is_for_video else transformers.AutoImageProcessor
            processor = processors.from_pretrained(name, trust_remote_code=False)
        if self._is_paired:
            keep_one_tower(self.model, "vision")
        self.size, self.framing = _square(processor, name)
        normalises = getattr(processor, "do_normalize", True)
        self.mean = tuple(processor.image_mean) if normalises else (0.0,) * 3
        self.std = tuple(processor.image_std) if normalises else (1.0,) * 3
        self._has_class_token = any("cls_token" in key for key, _ in self.model.named_parameters())
        self._resizes_positions = "interpolate_pos_encoding" in inspect.signature(self._encode).parameters

    @property
    def _encode(self) -> Any:
        if self._is_paired:
            return self.model.get_video_features if self.takes_video else self.model.get_image_features
        return self.model.forward

    def forward(self, pixels: Tensor) -> Tensor:
        options = (
            {"interpolate_pos_encoding": True} if self._resizes_positions and pixels.shape[-1] != self.size else {}
        )
        encode = self._encode if self._is_paired else self.model  # Calling the module runs a strategy's hooks.
        outputs = encode(pixels.transpose(1, 2) if self.takes_video else pixels, **options)
        if (pooled := getattr(outputs, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        states = outputs.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self._has_class_token else states.mean(1)


def _square(processor: Any, name: str) -> tuple[int, Framing]:
    """The side of the square that the processor makes, and how it makes it."""
    from PIL.Image import Resampling

    def sides(key: str) -> dict[str, int]:
        return {side: value for side, value in dict(getattr(processor, key, None) or {}).items() if value}

    size, crop = sides("size"), sides("crop_size") if getattr(processor, "do_center_crop", False) else {}
    scaled = size.get("shortest_edge") or size.get("height")
    if not scaled:
        raise UserError(f"{name} takes pictures of no fixed size; {_REMEDY}")
    side, resample = crop.get("height", scaled), Resampling(int(processor.resample)).name.lower()
    if "shortest_edge" not in size and side == scaled:
        return side, Framing(resample, None)
    if (share := getattr(processor, "crop_pct", None)) and not crop:  # ConvNeXt's processor, which ResNets share.
        return side, Framing(resample, int(side / share) / side if side < 384 else None)
    return side, Framing(resample, max(1.0, scaled / side))
