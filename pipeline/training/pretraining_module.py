"""The released base class of outside models, which described an architecture and trained it too."""

from collections.abc import Callable
from typing import Any, ClassVar

from pipeline.models.common.architecture import Architecture
from pipeline.training.lightning_module import VideoTextModule


class PretrainingModule(Architecture, VideoTextModule):
    """Subclass `Architecture` instead, unless the model must override a hook of the LightningModule."""

    builder_class: ClassVar[Callable[..., Any]]
