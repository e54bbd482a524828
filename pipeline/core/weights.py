"""A network's tensors by name, and weight files that others wrote."""

import pickle
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from datamodules.core.errors import UserError
from pipeline.core.naming import require_weights_file

MOMENTS = ("exp_avg", "exp_avg_sq")
"""What the optimiser keeps, and a checkpoint stores, for each weight that trains."""
MEMORY = "memory."
"""The prefix of the tensors of `Network.memory`."""
_DEFAULT_DICT = "collections.defaultdict"
_UNREADABLE = (
    *(pickle.UnpicklingError, SafetensorError, struct.error, zipfile.BadZipFile, EOFError, OSError),
    *(RuntimeError, LookupError, ValueError, TypeError, AttributeError),
)


def is_within(name: str, part: str) -> bool:
    """Whether a dotted name is that of this part of a network, or of something inside it."""
    return f"{name}.".startswith(f"{part}.")


def named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers. A tied tensor appears once, under its first name."""
    distinct = dict(network.named_parameters()) | dict(network.named_buffers())
    saved = network.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in distinct.items() if name in saved}
    if (memory := getattr(network, "memory", None)) is not None:
        tensors |= {f"{MEMORY}{name}": tensor for name, tensor in named_tensors(memory).items()}
    return tensors


@torch.no_grad()
def load_matching(network: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Copy each tensor whose name and shape fit, and return the names of the network's tensors that got none."""
    unfilled = []
    for name, tensor in named_tensors(network).items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.copy_(weights[name])
        else:
            unfilled.append(name)
    return unfilled


def read_foreign_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors or PyTorch file: its own, or those under `model`. No code in the file is run."""
    require_weights_file(path)
    try:
        content: Any = load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except _UNREADABLE as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, which are never loaded as they can run code. "
            "Download it again, or save its tensors alone as safetensors"
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not tensors by name; save a state dict")
    if _is_training_checkpoint(content):
        content = content["model"]
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}


def read_lightning_checkpoint(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except _UNREADABLE as error:
        raise UserError(f"{path} is damaged, or holds objects that are never loaded as they can run code") from error


class _StandIn(list[Any]):
    """Takes the place of any class or function that a pickle names, and drops its arguments and state."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    __hash__ = object.__hash__  # type: ignore[assignment]  # It may be a dictionary's key.


def _stand_in_mapping(*arguments: Any) -> dict[Any, Any]:
    """PyTorch's unpickler sets items only on a real dictionary."""
    return {}


def _unpickle(path: Path) -> Any:
    """A trainer such as fairseq saves its configuration objects beside the weights. Those are never imported."""
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        stand_ins = [(_stand_in_mapping if name == _DEFAULT_DICT else _StandIn, name) for name in _names_in(path)]
        with torch.serialization.safe_globals(list(stand_ins)):
            content = torch.load(path, "cpu", weights_only=True)
        if not _is_training_checkpoint(content):
            raise
        return content


def _names_in(path: Path) -> list[str]:
    """The classes and functions that a PyTorch file names, found without running it."""
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:  # Before PyTorch 1.6: three pickles of header, then the content.
        named = [name for _ in range(4) for code, name, _ in pickletools.genops(file) if code.name == "GLOBAL"]
    names = {str(name).replace(" ", ".") for name in named}
    # The file spells built-in names as Python 2 did, and PyTorch looks them up as they are now.
    names |= {name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.") for name in names}
    return [*names, "builtins.int", "builtins.str"]


def _is_training_checkpoint(content: Any) -> bool:
    weights = content.get("model") if isinstance(content, dict) else None
    return isinstance(weights, dict) and any(isinstance(tensor, Tensor) for tensor in weights.values())
