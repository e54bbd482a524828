"""A trained model whose rankings a student learns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from pipeline.hub.exporting import find_model
from pipeline.layers.runtime.execution import Execution
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Inputs, Seen, Texts
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.saved_model import ModelSpec, SavedModel
from pipeline.tasks.common.matching import EMBEDDINGS, Matcher

TeacherInputs = tuple[Texts, tuple[str, ...], Inputs]


@dataclass(frozen=True)
class Teacher:
    """It has its own tokeniser, and reads the clips that were read for its student. No strategy wraps or saves it."""

    model: SavedModel
    matcher: Matcher

    @classmethod
    def of(cls, location: str | None, student: ModelSpec) -> "Teacher":
        if location is None:
            raise UserError("the objective distil needs a model to learn from; add --task.teacher EXPORT")
        model = find_model(location).model()
        spec, architecture = model.spec, find_architecture(model.spec.architecture)
        matcher = Matcher(spec, architecture.downstream()(spec.model, spec.data, model.tokenizer))
        try:
            matcher.method(EMBEDDINGS)
        except UserError as error:
            raise UserError(f"{location} cannot teach: {error}") from None
        both_take_frames = spec.has_backbone and student.has_backbone and spec.extractor.name == student.extractor.name
        if not (both_take_frames or (spec.extractor.matches(student.extractor) and not student.has_backbone)):
            raise UserError(
                f"the teacher reads {spec.extractor} and the student {student.extractor}, "
                f"{'from video' if student.has_backbone else 'stored'}; give both the same stored features"
            )
        if "clip_reader" in vars(architecture) and spec.architecture != student.architecture:
            raise UserError(
                f"a {spec.architecture} reads clips in its own way, so only a {spec.architecture} can be its student"
            )
        architecture.check_lengths(spec.model, spec.data, student.video)
        return cls(model, matcher)

    def collate(self, spelled: Sequence[str], seen: Sequence[Seen]) -> TeacherInputs:
        downstream = self.matcher.downstream
        return Texts.of([downstream.sentence(text) for text in spelled]), tuple(spelled), downstream.clips(seen)

    @torch.no_grad()
    def embed(self, texts: Texts, spelled: tuple[str, ...], clips: Inputs) -> tuple[Tensor, Tensor]:
        """Their product is the teacher's logit."""
        network, matcher = self._network.to(clips.video.device), self.matcher
        with Execution().active():
            return matcher.embed_texts(network, texts, spelled) / matcher.temperature, matcher.embed_clips(
                network, clips
            )

    @lazy
    def _network(self) -> Network:
        return self.model.build()
