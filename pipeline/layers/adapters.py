"""LoRA adapters, which `peft` puts around linear layers."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from pipeline.config.lora import LoRAConfig
from pipeline.core.weights import is_within
from pipeline.layers.runtime.stacks import Layer

_PUBLIC_NETWORKS = ("backbone", "towers.text")
"""Their layers are other libraries'."""
_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


def adaptable_layers(network: nn.Module) -> list[str]:
    """The linear layers inside transformer layers, a backbone and a text tower."""
    owners = [*_PUBLIC_NETWORKS, *(name for name, part in network.named_modules() if isinstance(part, Layer))]
    # Not subclasses, such as the output of torch's own attention, whose owner reads its weight and never calls it.
    linear = (name for name, part in network.named_modules() if type(part) is nn.Linear)
    return [name for name in linear if any(is_within(name, owner) for owner in owners)]


def add_adapters(network: nn.Module, config: LoRAConfig) -> None:
    if layers := [name for name in adaptable_layers(network) if any(is_within(name, part) for part in config.parts)]:
        import peft

        trained = [weight for weight in network.parameters() if weight.requires_grad]
        targets, alpha = "|".join(map(re.escape, layers)), config.scale * config.rank
        peft.inject_adapter_in_model(peft.LoraConfig(r=config.rank, lora_alpha=alpha, target_modules=targets), network)  # type: ignore[arg-type]
        for weight in trained:  # `peft` freezes all else, and here each stage decides that.
            weight.requires_grad_(True)


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def unadapted_name(name: str) -> str:
    return name.replace(_BASE, ".")


def merged_weights(weights: Mapping[str, Tensor], config: LoRAConfig) -> dict[str, Tensor]:
    """Those of a network without adapters that computes the same."""
    merged = {unadapted_name(name): tensor for name, tensor in weights.items() if not is_adapter(name)}
    for layer in (name.removesuffix(_UP) for name in weights if name.endswith(_UP)):
        merged[f"{layer}.weight"] = (
            merged[f"{layer}.weight"] + config.scale * weights[layer + _UP] @ weights[layer + _DOWN]
        )
    return merged
