"""`prune`: a model without the attention heads that its loss depends on least (Michel, Levy and Neubig, 2019)."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.core.progress import with_progress
from datamodules.shards.shardset import ShardSet
from pipeline.core.devices import pick_device
from pipeline.core.naming import require_no_export
from pipeline.core.weights import MEMORY
from pipeline.hub.exporting import Location, find_model, write_export
from pipeline.layers.pre_norm import PreNormEncoder
from pipeline.layers.transformer import Attention
from pipeline.models.common.base import Network
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import reading_any
from pipeline.tasks.common.base import TaskBatch
from pipeline.tasks.probe import Probe

_BATCH_RECORDS = 16


def prune(
    model: Location,
    shards: Location,
    out: Location,
    head_share: float,
    *,
    records: int = 512,
    best: bool = False,
    device: str = "auto",
    workers: int = 1,
) -> SavedModel:
    """Write an export in which each attention layer keeps this share of its heads, judged on `records` of `shards`."""
    require_no_export(Path(out))
    saved, opened = find_model(model, best=best).model().merged(), ShardSet(shards)
    if not 0 < head_share < saved.spec.model.head_share:
        raise UserError(
            f"--head_share is {head_share:g}; give a share above 0 and below {saved.spec.model.head_share:g}"
        )
    reading = reading_any(saved, opened)
    network, probe = reading.build().requires_grad_(False).to(pick_device(device)), Probe(reading, opened)
    batches = with_progress(probe.batches(records, _BATCH_RECORDS, workers), "Weighing heads", None, transient=True)
    pruned = keeping_heads(saved, network, head_importance(network, probe, batches), head_share)
    if pruned.parameters == saved.parameters:
        raise UserError(f"a share of {head_share:g} rounds to the heads that each layer has now; give a lower one")
    write_export(pruned, Path(out))
    return pruned


def head_importance(network: Network, probe: Probe, batches: Iterable[TaskBatch]) -> dict[str, Tensor]:
    """For each attention layer, the size of the loss's gradient for a gate on each head, summed over the batches.

    A layer that the loss does not reach, such as a decoder's in retrieval, has the sizes of its output weights instead.
    """
    layers = {name: part for name, part in network.named_modules() if isinstance(part, Attention)}
    gates = {name: torch.ones(part.config.kept_heads, 1, device=network.device) for name, part in layers.items()}
    totals = {name: torch.zeros(len(gate)) for name, gate in gates.items()}

    def gated(gate: Tensor, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return ((inputs[0].unflatten(1, (len(gate), -1)) * gate).flatten(1),)

    for name, part in layers.items():
        part.output.register_forward_pre_hook(partial(gated, gates[name].requires_grad_()))
    for batch in batches:
        if (loss := probe.loss(network, batch)).requires_grad:
            for name, gradient in zip(
                gates, torch.autograd.grad(loss, [*gates.values()], allow_unused=True), strict=True
            ):
                totals[name] += 0 if gradient is None else gradient[:, 0].abs().cpu()
    return {
        name: total if total.any() else layers[name].output.weight.T.reshape(len(total), -1).norm(dim=1).cpu()
        for name, total in totals.items()
    }


def keeping_heads(model: SavedModel, network: Network, importance: dict[str, Tensor], share: float) -> SavedModel:
    weights, importance, tables = dict(model.weights), dict(importance), {}
    for name, part in network.named_modules():
        if isinstance(part, PreNormEncoder) and part.relative_bias is not None:  # One table serves all its layers.
            own = [layer for layer in importance if layer.startswith(f"{name}.")]
            importance |= dict.fromkeys(own, torch.stack([importance[layer] for layer in own]).sum(0))
            tables[own[0]] = f"{name}.relative_bias.table"

    def keep(name: str, axis: int, places: Tensor) -> None:
        for key in {name, MEMORY + name} & weights.keys():
            weights[key] = weights[key].index_select(axis, places)

    for name, scores in importance.items():
        attention = network.get_submodule(name)
        assert isinstance(attention, Attention)
        heads = scores.topk(replace(attention.config, head_share=share).kept_heads).indices.sort().values
        channels = torch.arange(len(scores) * attention.head_width).view(len(scores), -1)[heads].flatten()
        for kind in ("weight", "bias"):
            keep(f"{name}.query.{kind}", 0, channels)
            keep(f"{name}.key_value.{kind}", 0, torch.cat([channels, channels + len(scores) * attention.head_width]))
        keep(f"{name}.output.weight", 1, channels)
        if name in tables:
            keep(tables[name], 1, heads)
    return SavedModel(replace(model.spec, model=replace(model.spec.model, head_share=share)), weights, model.text)
