"""The `model` and `data` sections of a VATT recipe.

The default sizes are the paper's. Where `vatt/paper` sets a switch to follow the authors' code, the default is the form
that runs and exports have if they were stored without that key, and so must not change.
"""

from dataclasses import dataclass, fields
from typing import Literal

from datamodules.core.errors import UserError
from pipeline.config.model import ModelConfig, TransformerConfig
from pipeline.config.sections import require_at_least, require_shares

Resizing = Literal["linear", "spline"]


@dataclass(frozen=True)
class VATTConfig(ModelConfig):
    """`width`, `heads`, `feedforward_width` and `video_layers` size the video transformer, or the shared one."""

    variant: Literal["specific", "agnostic"] = "specific"
    """Whether each modality has its own transformer, or all three share one."""
    width: int = 1024
    heads: int = 16
    feedforward_width: int = 4096
    video_layers: int = 12
    audio_width: int = 768
    audio_heads: int = 12
    audio_feedforward_width: int = 3072
    audio_layers: int = 12
    text_width: int = 512
    text_heads: int = 8
    text_feedforward_width: int = 2048
    text_layers: int = 6
    norm_eps: float = 1e-6

    patch_frames: int = 4
    patch_size: int = 16
    patch_samples: int = 128
    time_positions: int = 8
    space_positions: int = 14
    audio_positions: int = 1200
    text_positions: int = 16
    """Only the agnostic variant has such a table. The specific one has a relative bias."""
    relative_buckets: int = 32
    relative_distance: int = 64

    counted_words: int = 65536
    word_width: int = 300
    word_vectors: str | None = None
    """A word2vec file. Its vectors stay frozen, as do those of `text_weights`. With neither, they are learned."""

    audio_space_width: int = 512
    text_space_width: int = 256
    temperature: float = 0.07

    text_form: Literal["plain", "authors"] = "plain"
    """`plain` treats words as it does patches. The authors' has T5's layers or, if agnostic, one Linear fewer."""
    inner_dropout: bool = False
    """Whether there is dropout after each MLP's GELU and after the final norm."""
    initialisation: Literal["glorot", "keras"] = "glorot"
    position_resizing: Resizing = "linear"
    normalise_clips: bool = True
    """Whether each clip's embedding is made a unit vector before those of a span are averaged."""
    delete_punctuation: bool = False
    """For a vocabulary that is counted from the shards."""
    freeze_words: bool = False
    """Keeps word vectors frozen that come with the weights, as imported ones do."""

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {field.name: 1 for field in fields(self) if field.type is int}
        require_at_least(self, "model.", **sizes | {"relative_buckets": 4, "temperature": 1e-4})
        require_at_least(self, "model.", relative_distance=self.relative_buckets // 4 + 1)
        for name in ("audio", "text"):
            width, heads = getattr(self, f"{name}_width"), getattr(self, f"{name}_heads")
            if width % heads:
                raise UserError(f"model.{name}_width {width} must be a multiple of model.{name}_heads {heads}")
        if self.word_vectors and self.text_weights:
            raise UserError("model.word_vectors and model.text_weights both give VATT's word vectors; set one to null")

    @property
    def agnostic(self) -> bool:
        return self.variant == "agnostic"

    def sizes_for(self, modality: Literal["video", "audio", "text"]) -> TransformerConfig:
        """Of the transformer that this modality goes through."""
        prefix = "" if modality == "video" or self.agnostic else f"{modality}_"
        own = {key: getattr(self, prefix + key) for key in ("width", "heads", "feedforward_width")}
        return TransformerConfig(**{field.name: getattr(self, field.name) for field in fields(TransformerConfig)} | own)


@dataclass(frozen=True)
class VATTData:
    captions_per_clip: int = 5
    """MIL-NCE's candidates: the captions nearest to the clip in time."""
    max_tokens: int = 18
    """Sixteen words. As in every model, the count includes `[CLS]` and `[SEP]`, which VATT then drops."""
    sample_rate: int = 48000
    drop_token_rate: float = 0.5
    smallest_crop: float = 0.875
    """With `video.random_crop`, the least share of the short side that a crop spans."""
    stretch_rate: float = 0.0
    """With `video.random_crop`, the share of clips whose height and width are each scaled by 0.8 to 1.2 first."""
    flip_rate: float = 0.0
    """With `video.random_crop`, the share of clips that are mirrored."""
    colour_rate: float = 0.8
    """The share of clips whose colours are changed."""
    colour_strength: float = 1.0
    audio_noise: float = 0.01
    """A standard deviation, for samples between -1 and 1."""
    relative_noise: bool = False
    """Whether `audio_noise` is instead a share of the clip's peak."""

    def __post_init__(self) -> None:
        require_at_least(self, "data.", captions_per_clip=1, max_tokens=3, sample_rate=1)
        require_at_least(self, "data.", colour_strength=0, audio_noise=0)
        require_shares(self, "data.")
        if not 0.1 <= self.smallest_crop <= 1:
            raise UserError(f"data.smallest_crop is {self.smallest_crop}; it must lie between 0.1 and 1")
