"""A network's tensors by name, and weight files that others wrote."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from datamodules.errors import UserError

MEMORY = "memory."
"""The prefix of the tensors of `Network.memory`."""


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
    """The tensors of a safetensors or PyTorch file. No code in the file is run."""
    if not path.is_file():
        raise UserError(f"there is no weights file {path}; check the path")
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, which are never loaded as they can run code. "
            "Download it again, or save its tensors alone as safetensors"
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not tensors by name; save a state dict")
    return {name: tensor for name, tensor in content.items() if isinstance(tensor, Tensor)}
