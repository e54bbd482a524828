"""How a stage will run: its path and the size of its micro-batches, settled by trial and alike on every rank."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from datamodules.core.errors import UserError, VidlangError
from datamodules.core.files import publish
from pipeline.distributed.cluster import Cluster
from pipeline.runs.run_folder import CHOICES_NAME
from pipeline.runs.sealing import DamagedFile, seal, unseal
from pipeline.runs.state import TrainingError
from pipeline.training.performance.fast_path import FastPath, Offer
from pipeline.training.performance.self_check import TOLERANCE
from pipeline.training.performance.trials import Trials, release_memory

log = logging.getLogger("vidlang")

_FORMAT, _VERSION = "vidlang-choices", 2
_GROUPS_KEY = "groups_per_pass"
"""How the file, and the digests in it, spell `groups_per_micro_batch`."""
SHORTEST_COMPILED_STAGE_SECONDS = 900
"""On a CPU. Compiling takes about a minute, which a gain of some percent earns back in about this time."""
FEWEST_COMPILED_MICRO_BATCHES = 500
"""Below this, a stage is not even timed."""
_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Choice:
    path: FastPath
    groups_per_micro_batch: int
    reasons: dict[str, str]
    """By the key that would change it."""

    def describe(self) -> list[str]:
        return [f"  {key}: {reason}" for key, reason in self.reasons.items()]


@dataclass
class Chooser:
    """Every rank must call `choose`."""

    trials: Trials
    offer: Offer
    cluster: Cluster
    folder: Path | None = None
    """Where rank 0 keeps what was measured. A choice changes dropout's draws, so a continued run makes the same."""
    still_alive: Callable[[], None] = lambda: None

    def choose(self, steps: int, starts_stage: bool = True) -> Choice:
        with closing(self.trials):
            choice = self._first_that_works()
            trainer = self.trials.recipe.trainer
            if self.trials.device.type == "cpu" and trainer.compile is None and not trainer.deterministic:
                return self._compiled_if_faster(choice, steps, starts_stage)
            return choice

    def _first_that_works(self) -> Choice:
        for path in self.offer.paths:
            known = self._known_groups(path)
            sizes, failure = self._on_all_ranks(partial(self._try, path, known[0] if known else None), path)
            if failure is None:
                groups, why = known or self._settle_groups(path, min(sizes))
                key = f"stages.{self.trials.stage}.groups_per_micro_batch"
                return Choice(path, groups, self.offer.reasons_for(path) | {key: f"{groups}, {why}"})
            self._warn(f"NOT USING {path}: {failure}")
        raise TrainingError(
            f"no way to run stage {self.trials.stage} passed its check on every rank. The last was {path}: {failure}. "
            "Leave out model.attention_kernel, trainer.compile and trainer.cuda_graphs, or run `vidlang doctor`"
        )

    def _known_groups(self, path: FastPath) -> tuple[int, str] | None:
        if asked := self.trials.recipe.stages[self.trials.stage].groups_per_micro_batch:
            return asked, "as the recipe asks"
        if self.trials.device.type == "cpu":
            return 1, "as running out of memory would kill a trial on a CPU"
        if kept := self._recall(path):
            return kept[_GROUPS_KEY], f"as chosen earlier in this run and kept in {CHOICES_NAME}"
        return None

    def _settle_groups(self, path: FastPath, largest: int) -> tuple[int, str]:
        self._keep(path, {_GROUPS_KEY: max(1, largest)})
        if not largest:
            self._warn("even one group may not fit in memory; if so, add --trainer.activation_checkpointing true")
            return 1, "the least there can be"
        return largest, "a rank's whole share" if largest == self._share else "the most that memory holds with a margin"

    @property
    def _share(self) -> int:
        return -(-self.trials.recipe.plan(self.trials.stage).groups // self.trials.world_size)

    def _try(self, path: FastPath, groups: int | None) -> int:
        if groups is None:
            groups = self.trials.largest_micro_batch(path, self._share)
        elif path.compile and self.trials.device.type == "cuda":
            self.trials.fits(path, min(groups, self._share))  # Kernels are tuned for the sizes that they first meet.
        self.still_alive()
        self._require_agreement(path)
        return groups

    def _require_agreement(self, path: FastPath) -> None:
        if path != FastPath():
            error, where = self.trials.disagreement(path)
            if error > TOLERANCE[self.trials.precision]:
                raise ArithmeticError(f"{where} differs from the plain path's by {error:.1%} beyond rounding")

    def _compiled_if_faster(self, choice: Choice, steps: int, starts_stage: bool) -> Choice:
        trials, path = self.trials, choice.path
        micro_batches = steps * -(-self._share // choice.groups_per_micro_batch)
        # A stage that began without a trial goes on without one, so that it goes on exactly.
        tried = self.cluster.on_first_rank(lambda: any(one["stage"] == trials.stage for one in self._read().values()))
        kept = self._recall(path)
        if not kept and (starts_stage or tried) and micro_batches >= FEWEST_COMPILED_MICRO_BATCHES:
            self._keep(
                path, kept := self._time_compiling(path, min(choice.groups_per_micro_batch, self._share), micro_batches)
            )
        if not kept:
            return choice
        reasons = choice.reasons | {"trainer.compile": kept["reason"]}
        return Choice(replace(path, compile=kept["compile"]), choice.groups_per_micro_batch, reasons)

    def _time_compiling(self, plain: FastPath, groups: int, micro_batches: int) -> dict[str, Any]:
        trials, compiled = self.trials, replace(plain, compile=True)
        before = max(self.cluster.gather(self.cluster.on_every_rank(lambda: trials.micro_batch_seconds(plain, groups))))
        if before * micro_batches < SHORTEST_COMPILED_STAGE_SECONDS:
            return {"compile": False, "reason": self.offer.reasons["trainer.compile"]}

        def timed() -> tuple[float, float]:
            after = trials.micro_batch_seconds(compiled, groups)
            self.still_alive()
            self._require_agreement(compiled)
            return after, trials.micro_batch_seconds(plain, groups)  # Again, in case the host has grown busier.

        times, failure = self._on_all_ranks(timed, compiled)
        if failure is not None:
            self._warn(f"NOT USING {compiled}: {failure}")
            return {"compile": False, "reason": "false, as compiled layers failed their check"}
        after, again = map(max, zip(*times, strict=True))
        gains = after < (1 - _LEAST_GAIN) * (before := min(before, again))
        reason = f"{str(gains).lower()}, as a micro-batch took {after:.3g} s compiled and {before:.3g} s uncompiled"
        return {"compile": gains, "reason": reason}

    def _on_all_ranks(self, function: Callable[[], Any], path: FastPath) -> tuple[list[Any], str | None]:
        """Every rank's result, and why it failed if it did anywhere. The data and the plain path must not fail."""

        def outcome() -> tuple[Any, str | None]:
            try:
                return function(), None
            except Exception as error:  # A compiler, a driver and a kernel can each raise anything.
                if isinstance(error, VidlangError) or path == FastPath():
                    raise
                log.debug("a trial failed", exc_info=True)
                return None, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"

        self.still_alive()
        results, failures = zip(*self.cluster.gather(self.cluster.on_every_rank(outcome)), strict=True)
        if not (failed := [rank for rank, failure in enumerate(failures) if failure]):
            return list(results), None
        release_memory()
        return [], f"on rank {', '.join(map(str, failed))}, {failures[failed[0]]}"

    def _warn(self, message: str) -> None:
        if self.cluster.rank == 0:
            log.warning(message)

    def _conditions(self, path: FastPath) -> str:
        """A digest of all that a measurement depends on."""
        trials, device = self.trials, self.trials.device
        recipe, trainer = trials.recipe.to_dict(), trials.recipe.trainer
        stage = recipe["stages"][trials.stage] | {"steps": None}
        stage[_GROUPS_KEY] = stage.pop("groups_per_micro_batch")
        hardware = str(torch.cuda.get_device_properties(device).total_memory) if device.type == "cuda" else "cpu"
        how = trainer.strategy, trainer.activation_checkpointing, trials.precision, trials.world_size, asdict(path)
        facts = [
            trials.stage,
            stage,
            *(recipe[section] for section in ("model", "data", "video", "task")),
            hardware,
            how,
        ]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    def _recall(self, path: FastPath) -> dict[str, Any]:
        return self.cluster.on_first_rank(lambda: self._read().get(self._conditions(path), {}))

    def _keep(self, path: FastPath, choice: dict[str, Any]) -> None:
        if self.folder is not None and self.cluster.rank == 0:
            choices = self._read() | {self._conditions(path): {"stage": self.trials.stage, **choice}}
            publish(self.folder / CHOICES_NAME, seal(_FORMAT, _VERSION, {"choices": choices}))

    def _read(self) -> dict[str, Any]:
        if self.folder is None or not (file := self.folder / CHOICES_NAME).exists():
            return {}
        try:
            return unseal(file.read_bytes(), str(file), _FORMAT, _VERSION, sealed_since=2)["choices"]
        except DamagedFile as fault:
            raise UserError(f"{file} {fault}; restore it, or delete it to have its trials made again") from None
