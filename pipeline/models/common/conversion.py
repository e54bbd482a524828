"""What an architecture's converter makes of its authors' checkpoint."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.config.sections import VideoConfig
from pipeline.layers.pretrained import KeyMap

_BERT_VOCABULARY = 30522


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
    reshaped: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Gives each of our tensors, once its parts are joined, the shape that the network holds it in."""


@dataclass(frozen=True)
class Shapes:
    """Reads a model's sizes from its checkpoint. `model` is its name in messages."""

    model: str
    tensors: dict[str, Tensor]

    def of(self, key: str, default: int | None = None) -> tuple[int, ...]:
        """A tensor's shape. If the file lacks it, `(default,)`, or without a default an error."""
        if key in self.tensors:
            return tuple(self.tensors[key].shape)
        if default is None:
            raise UserError(
                f"this is not a {self.model} checkpoint: it lacks {key}; check the file and the model's name"
            )
        return (default,)

    def layers(self, encoder: str, default: int) -> int:
        """How many `<encoder>.layer.<number>` there are."""
        return self.count(f"{encoder}.layer", default)

    def count(self, prefix: str, default: int) -> int:
        """How many `<prefix>.<number>` there are, or `default` if the file has none."""
        found = [int(match[1]) for key in self.tensors if (match := re.match(rf"{re.escape(prefix)}\.(\d+)\.", key))]
        return max(found, default=default - 1) + 1


def heads_for(width: int, settings: dict[str, Any]) -> int:
    """Shapes cannot tell the number of heads. BERT's are 64 wide."""
    return settings.get("num_attention_heads", max(1, width // 64))


def bert_tokenizer(vocabulary_size: int) -> str | None:
    """BERT's, for a vocabulary of its size."""
    return "google-bert/bert-base-uncased" if vocabulary_size == _BERT_VOCABULARY else None
