"""What an architecture is made of: its network, its recipe sections, its collator and its objectives."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor

from datamodules.batches.clip_readers import ClipReader
from datamodules.core.errors import UserError
from datamodules.datamodule import BatchCollator
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from pipeline.config.schema import Recipe
from pipeline.config.sections import VideoConfig
from pipeline.core.weights import read_foreign_weights
from pipeline.models.common.added.matching import HARD_ALIGN, STATE_NCE, TOWER_NCE
from pipeline.models.common.added.objectives import CATEGORY, EMBEDDING_OBJECTIVE, HEADS
from pipeline.models.common.base import Network
from pipeline.models.common.conversion import Conversion
from pipeline.models.common.downstream import Downstream, DualDownstream
from pipeline.models.common.pairs import ClipEncoder, DualEncoder, JointEncoder
from pipeline.objectives.catalogue import OBJECTIVES
from pipeline.tokenizer import TextTokenizer

_FORMER_NAMES = {
    "builder_class": "collator_class",
    "transfer_class": "downstream_class",
    "sound_transfer_class": "sound_downstream_class",
}


class InputSpec(Protocol):
    """What a saved or a new model expects of its input."""

    @property
    def model(self) -> Any: ...
    @property
    def data(self) -> Any: ...
    @property
    def video(self) -> VideoConfig: ...
    @property
    def extractor(self) -> Extractor: ...


class Architecture:
    """A description, never made into an object. A subclass sets the classes and overrides the hooks that it needs."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for former, current in _FORMER_NAMES.items():
            if former in vars(cls):
                setattr(cls, current, vars(cls)[former])
            elif hasattr(cls, current):
                setattr(cls, former, getattr(cls, current))

    network_class: ClassVar[type[Network]]
    config_class: ClassVar[type]
    data_class: ClassVar[type]
    collator_class: ClassVar[Callable[..., BatchCollator[Any, Any]]]
    downstream_class: ClassVar[type[Downstream] | None] = None
    """How tasks use the network. Without one, they use `encode_pairs`, or else its embeddings."""
    sound_downstream_class: ClassVar[type[Downstream] | None] = None
    objectives: ClassVar[tuple[str, ...]]
    """Its own. A recipe can add any other for which the network has the inputs."""
    contrastive: ClassVar[tuple[str, ...]] = ()
    """The objectives that can take their negatives from the whole step."""
    reads_pixels: ClassVar[bool] = False
    """Whether the network takes uint8 frames itself, in place of features or a backbone."""
    has_frame_states: ClassVar[bool] = True
    """Whether its `encode_pairs` gives a state for each frame."""

    @classmethod
    def downstream(cls) -> type[Downstream]:
        is_dual = issubclass(cls.network_class, DualEncoder) and not issubclass(cls.network_class, JointEncoder)
        return cls.downstream_class or (DualDownstream if is_dual else Downstream)

    @classmethod
    def require_inputs_for(cls, objective: str, name: str) -> None:
        if {
            STATE_NCE: issubclass(cls.network_class, JointEncoder) or not cls.reads_pixels,
            TOWER_NCE: not cls.reads_pixels,
            HARD_ALIGN: cls.downstream().match_parts,
        }.get(objective):
            return
        if objective in cls.objectives or (objective == CATEGORY and issubclass(cls.network_class, ClipEncoder)):
            return
        joint = issubclass(cls.network_class, JointEncoder)
        if objective in HEADS and joint and (HEADS[objective].needs == "pairs" or cls.has_frame_states):
            return
        if objective == EMBEDDING_OBJECTIVE and joint and issubclass(cls.network_class, DualEncoder):
            return
        raise UserError(
            f"{name} cannot train {objective}, which needs {OBJECTIVES[objective]}; "
            f"leave it out. Its own objectives are {', '.join(cls.objectives) or 'none'}"
        )

    @staticmethod
    def complete_config(recipe: Recipe, shards: ShardSet) -> Any:
        """A new model's config, with the sizes that the shards decide filled in. All ranks must get the same."""
        return recipe.model

    @staticmethod
    def other_texts(recipe: Recipe, shards: ShardSet) -> list[str]:
        """A sample of what the model reads besides captions, for a vocabulary that is counted from the shards."""
        return []

    @staticmethod
    def counted_tokenizer(model: Any, texts: list[str]) -> TextTokenizer:
        """For a new model without text weights."""
        return TextTokenizer.counted(texts, model.counted_words)

    @staticmethod
    def initialise(network: Any, recipe: Recipe, shards: ShardSet) -> None:
        """Give a new network, which has its backbone and text weights, what else it starts from."""

    @staticmethod
    def initialise_words(network: Any, tokenizer: TextTokenizer) -> None:
        """Give a new network what depends on which token has which id, such as word vectors from a file."""

    @staticmethod
    def fetch(recipe: Recipe) -> list[str]:
        """Download what `initialise` would, and return the names."""
        return []

    @staticmethod
    def clip_reader(spec: InputSpec, shards: ShardSet, video: ClipReader) -> Any:
        """The ClipReader for training and evaluation, given that of the features or frames.

        A model that reads more streams wraps it in a reader that keeps it as `video`, and raises UserError if the
        shards lack one. That reader's clips may be any objects that have `nbytes`.
        """
        return video

    @staticmethod
    def check_shards(recipe: Recipe, shards: ShardSet) -> None:
        """Warn, or raise UserError, if the recipe's objectives would find no inputs in these shards."""

    @staticmethod
    def read_checkpoint(path: Path) -> dict[str, Tensor]:
        """The tensors of the authors' checkpoint. Override it for a format other than PyTorch's or safetensors."""
        return read_foreign_weights(path)

    @staticmethod
    def imported_tokenizer(name: str | None, checkpoint: Path, vocabulary_size: int) -> TextTokenizer | None:
        """That of imported weights. `name` is what the user or the Conversion gave."""
        return TextTokenizer.pretrained(name) if name else None

    @staticmethod
    def convert_checkpoint(tensors: dict[str, Tensor], settings: dict[str, Any]) -> Conversion:
        """Describe the authors' checkpoint, for `vidlang import`."""
        raise UserError("this architecture's authors published no checkpoint that vidlang can import")

    @staticmethod
    def check_lengths(model: Any, data: Any, video: VideoConfig) -> None:
        """Raise UserError if the recipe allows inputs longer than the network's position tables."""
