"""The state of callbacks that are not ours, in and out of our checkpoints, through the hooks that Lightning's use."""

import io
import pickle
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.checkpoint.format import AVERAGED, CALLBACKS
from pipeline.training.lightning_module import VideoTextModule
from pipeline.training.step import StepHooks

_STATE = "state"
_LIVE_WEIGHTS = "current_model_state"
"""Where a callback that puts other weights under `state_dict` keeps those that go on training."""


def snapshot(trainer: Trainer, module: VideoTextModule) -> dict[str, Tensor]:
    """This rank's part of the checkpoint's tensors for them. Most runs have none."""
    state, averaged = _collect(trainer, module)
    tensors = {
        f"{AVERAGED}/{name}": averaged[key].to("cpu", copy=True)
        for number, (key, name) in enumerate(_stored_names(module).items() if averaged else ())
        if key == f"network.{name}" and module.parallelism.writes(number)
    }
    if state and module.cluster.rank == 0:
        tensors[f"{CALLBACKS}/{_STATE}"] = torch.frombuffer(bytearray(_encoded(state)), dtype=torch.uint8)
    return tensors


def require_storable(trainer: Trainer, module: VideoTextModule) -> None:
    for callback in _others(trainer):
        _encoded(callback.state_dict(), type(callback).__name__)
    _encoded(_collect(trainer, module)[0])


def restore(trainer: Trainer, module: VideoTextModule, checkpoint: Checkpoint, within_stage: bool) -> None:
    if not (others := _others(trainer)) or (stored := checkpoint.tensors(CALLBACKS).get(_STATE)) is None:
        return
    try:
        state = torch.load(io.BytesIO(stored.numpy().tobytes()), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"refusing the callbacks' state in {checkpoint.location}, which is not plain data") from error
    state |= {"global_step": checkpoint.step, "state_dict": module.state_dict()}
    if averaged := checkpoint.tensors(AVERAGED):
        live, names = state["state_dict"], _stored_names(module)
        weights = {key: averaged.get(names[key], tensor) for key, tensor in live.items()}
        weights |= {key: tensor for key, tensor in live.items() if tensor.shape != weights[key].shape}
        state |= {_LIVE_WEIGHTS: live, "state_dict": weights}
    for callback in others:
        if within_stage or not isinstance(callback, EarlyStopping):  # Another stage has other losses.
            callback.on_load_checkpoint(trainer, module, state)
            if own := state["callbacks"].get(callback.state_key):
                callback.load_state_dict(own)


def _others(trainer: Any) -> list[Callback]:
    return [callback for callback in trainer.callbacks if not isinstance(callback, StepHooks)]


def _collect(trainer: Trainer, module: VideoTextModule) -> tuple[dict[str, Any], dict[str, Tensor]]:
    others = _others(trainer)
    states = {callback.state_key: state for callback in others if (state := callback.state_dict())}
    if not (adding := [one for one in others if type(one).on_save_checkpoint is not Callback.on_save_checkpoint]):
        return {"callbacks": states} if states else {}, {}
    live = module.state_dict()
    checkpoint = {"state_dict": live, "global_step": module.state.step, "callbacks": states}
    for callback in adding:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    weights: Any = checkpoint.pop("state_dict")
    checkpoint.pop(_LIVE_WEIGHTS, None)
    return checkpoint, {} if weights is live else weights


def _stored_names(module: VideoTextModule) -> dict[str, str]:
    """For each key of the module's state dict, the name in our checkpoints, which hold a tied tensor once."""
    tensors = module.state_dict(keep_vars=True)
    first: dict[int, str] = {}
    return {key: first.setdefault(id(tensor), key.removeprefix("network.")) for key, tensor in tensors.items()}


def _encoded(state: dict[str, Any], owner: str = "a callback") -> bytes:
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"the state of {owner} holds objects that a checkpoint could not load without running code; "
            "keep it to tensors, numbers, strings, lists and dictionaries"
        ) from error
    return buffer.getvalue()
