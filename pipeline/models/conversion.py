"""What an architecture's converter makes of its authors' checkpoint."""

from dataclasses import dataclass
from typing import Any

from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import KeyMap


@dataclass(frozen=True)
class Conversion:
    model: Any
    data: Any
    video: VideoConfig
    """Its `backbone` names the extractor that the authors used."""
    vocabulary_size: int
    feature_width: int
    tokenizer: str | None
    """The Hugging Face model whose vocabulary the weights use, where that is known."""
    keys: KeyMap
    tied: dict[str, str]
    """Tensors that the file repeats, each with the one that it must equal."""
    unused: tuple[str, ...]
    """Prefixes of tensors that the authors' model holds and never uses."""
    optional: tuple[str, ...] = ()
    """Prefixes of parts that a file may lack as a whole. They are then reported as missing, and start at random."""
