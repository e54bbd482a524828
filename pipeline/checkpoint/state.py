"""A checkpoint's `state.json`, which says all there is to know without its tensors. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from datamodules.core.errors import UserError
from datamodules.io import storage
from pipeline.runs.sealing import DamagedFile, seal, unseal
from pipeline.runs.state import LoopState

FORMAT, FORMAT_VERSION = "vidlang-checkpoint", 4
STATE_NAME, TOKENIZER_NAME, METADATA_NAME = "state.json", "tokenizer.json", ".metadata"


class DamagedCheckpoint(UserError):
    pass


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def tensor_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def state_text(fields: dict[str, Any]) -> str:
    return seal(FORMAT, FORMAT_VERSION, fields)


@dataclass(frozen=True)
class CheckpointState:
    location: str
    fields: dict[str, Any]

    @classmethod
    def open(cls, location: str) -> Self:
        path = storage.join(location, STATE_NAME)
        try:
            opened = cls(location, unseal(storage.read_file(path), path, FORMAT, FORMAT_VERSION, sealed_since=2))
            _ = opened.loop, opened.run_id, opened.score, opened.is_milestone, opened.fields["checksums"]
        except DamagedFile as fault:
            raise DamagedCheckpoint(f"{location} is damaged: {STATE_NAME} {fault}") from None
        except (KeyError, TypeError) as error:  # Version 1 has no checksum that would have shown it.
            raise DamagedCheckpoint(f"{location} is damaged: {STATE_NAME} has changed ({error})") from None
        return opened

    @property
    def loop(self) -> LoopState:
        saved = self.fields["loop"]
        loop = LoopState(**{"healthy_step": saved["step"] - saved["bad_steps"]} | saved)
        loop.stage_steps, loop.rollbacks = dict(loop.stage_steps), list(loop.rollbacks)
        loop.loss_levels = dict(loop.loss_levels)
        return loop

    @property
    def step(self) -> int:
        return self.fields["loop"]["step"]

    @property
    def run_id(self) -> str:
        return self.fields["run"]["id"]

    @property
    def score(self) -> float | None:
        """Higher is better: its task's merit or else the sum of its validation recalls, if it was validated."""
        if (merit := self.fields.get("merit")) is not None:
            return merit
        recalls = [value for name, value in self.fields["validation"].items() if name.startswith("R@")]
        return sum(recalls) if recalls else None

    @property
    def is_milestone(self) -> bool:
        """By the `keep_every` that it was saved under, so that a later job without that flag does not delete it."""
        every = self.fields["run"]["recipe"]["checkpoint"]["keep_every"]
        return bool(every) and self.step % every == 0

    @property
    def is_healthy(self) -> bool:
        """Whether its own step was finite and no spike."""
        return self.loop.healthy_step == self.step

    @property
    def ends_run(self) -> bool:
        return self.is_healthy and self.step == self.loop.total_steps

    def is_good(self, state: LoopState) -> bool:
        """Whether a run that has reached `state` may rely on it.

        The update that ruins a model is itself finite, so it takes a healthy step after a checkpoint to tell.
        """
        return self.step < state.healthy_step or self.ends_run or self.step == state.changed_at

    def is_within_stage(self, state: LoopState) -> bool:
        """Whether a run that goes on from `state` is still in the stage that saved this, and so keeps its moments."""
        name, steps = state.stage_of(state.step)
        return self.fields["stage"] == name and state.step > steps.start
