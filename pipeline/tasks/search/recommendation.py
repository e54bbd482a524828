"""Recommending by content. A label names a viewer of the video, and a viewer's videos should lie close together.

Fine-tuning tells a video's viewers from all others. Evaluation drops that head, so it serves new viewers too.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Inputs
from pipeline.tasks.common.base import Outcome
from pipeline.tasks.common.examples import Case, in_batches
from pipeline.tasks.common.ranking import Standing
from pipeline.tasks.common.sweep import Sweep
from pipeline.tasks.labels.classification import Classification

_VIEWERS_AT_ONCE = 64


class Recommendation(Classification):
    headline = ("R@1", "R@5", "R@10")
    keys = ()
    hears = False

    def prepare(self) -> None:
        """Any model will do."""

    def evaluate(self, network: Network, sweep: Sweep) -> Outcome:
        """Each viewer's last video is hidden. The mean of the others must find it among all that they have not seen."""

        def embed(cases: list[Case]) -> list[np.ndarray]:
            return list(self.on_clips(network, [case.seen[0] for case in cases], self._state, sweep.batch_size).numpy())

        results = sweep.map(embed)
        cases, states = [case for case, _ in results], torch.from_numpy(np.stack([state for _, state in results]))
        states, histories = F.normalize(states.double(), dim=-1), defaultdict(list)
        for number, case in enumerate(cases):
            for viewer in dict.fromkeys(name for names in case.example.target.values() for name in names):
                histories[viewer].append(number)
        asked = [(viewer, seen[:-1], seen[-1]) for viewer, seen in histories.items() if len(seen) > 1]
        if not asked:
            raise UserError(f"no two videos of {sweep.shards.location} share a label, so no viewer has a history")
        standings, predictions = [], []
        for some in in_batches(asked, _VIEWERS_AT_ONCE):
            scores = (torch.stack([states[history].mean(0) for _, history, _ in some]) @ states.T).float()
            right = torch.zeros_like(scores, dtype=torch.bool)
            for row, (viewer, history, hidden) in enumerate(some):
                scores[row, history], right[row, hidden] = -torch.inf, True
                predictions.append(
                    cases[hidden].row(cases[int(scores[row].argmax())].key, cases[hidden].key, query=viewer)
                )
            standings.append(Standing.of(scores, right))
        unseen = torch.tensor([len(cases) - len(history) for _, history, _ in asked])
        chance = Standing.by_chance(unseen, torch.ones_like(unseen)).recalls()
        return Outcome(Standing.joined(standings).recalls(), chance, "a random order", len(asked), predictions)

    def _state(self, network: Any, inputs: Inputs) -> Tensor:
        states, packing = self.downstream.clip_views(network, inputs)
        return states if packing is None else packing.mean(states)
