"""A model apart from any run: what it is, its weights and its tokeniser. Checkpoints and exports both store this."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones import rebuild_backbone
from pipeline.backbones.towers.frozen import TowerSpec
from pipeline.config.lora import LoRAConfig
from pipeline.config.parsing import parse_section
from pipeline.config.sections import VideoConfig
from pipeline.config.task import FineTuning, task_class
from pipeline.core.devices import seeded
from pipeline.core.weights import MEMORY, load_matching, named_tensors
from pipeline.layers.adapters import add_adapters, merged_weights
from pipeline.layers.sharing import share_layers
from pipeline.models.common.added.towers import Towers
from pipeline.models.common.base import Network
from pipeline.models.common.registry import find_architecture
from pipeline.tokenizer import TextTokenizer


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    model: Any
    data: Any
    video: VideoConfig
    vocabulary_size: int
    extractor: Extractor
    """What the weights expect their features to come from."""
    has_backbone: bool
    """Whether the weights include that extractor's."""
    added: list[str] = field(default_factory=list)
    """The added objectives whose heads the weights include, and those that taught them to match."""
    task: FineTuning | None = None
    categories: dict[str, list[str]] = field(default_factory=dict)
    """What the outputs of the `category` head stand for, by kind."""
    tower: TowerSpec | None = None
    lora: LoRAConfig | None = None
    """The adapters that the weights include."""

    def build(self, text: TextTokenizer | None = None) -> Network:
        """The network, with random weights."""
        architecture, config = find_architecture(self.architecture), self.model
        network = architecture.network_class(config, self.vocabulary_size, self.extractor.width)
        network.downstream = downstream = architecture.downstream()(config, self.data, text)
        if config.share_layers or config.share_modalities:
            for part in _with_memory(network):
                share_layers(part, config.share_layers, config.share_modalities)
        network.add_heads(self.added, [len(names) for names in self.categories.values()])
        network.tokenizer = text
        if self.tower:
            width = partial(downstream.width, network)
            widths = (width("text"), width("frames")) if downstream.corrects_towers else None
            network.towers = Towers(self.tower, config, self.extractor.width, widths)
        if self.task:
            task = task_class(self.task.config.name)(self, text, self.task)
            network.head = nn.ModuleDict(task.new_head(network.eval()))
            network.train().task = task
        if self.has_backbone:
            network.backbone = rebuild_backbone(self.extractor, load_weights=False)
        if self.lora:
            for part in _with_memory(network):
                add_adapters(part, self.lora)
            if network.memory is not None:
                network.keep_in_memory(network.memory)
        return network

    def to_dict(self) -> dict[str, Any]:
        return {
            key: value for key, value in asdict(self).items() if key not in ("categories", "tower", "lora") or value
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> ModelSpec:
        architecture = find_architecture(fields["architecture"])
        return cls(
            fields["architecture"],
            parse_section(architecture.config_class, fields["model"], "model"),
            parse_section(architecture.data_class, fields["data"], "data"),
            parse_section(VideoConfig, fields["video"], "video"),
            fields["vocabulary_size"],
            Extractor(**fields["extractor"]),
            fields["has_backbone"],
            fields.get("added", []),
            FineTuning.from_dict(fields["task"]) if fields.get("task") else None,
            fields.get("categories", {}),
            TowerSpec(**fields["tower"]) if fields.get("tower") else None,
            parse_section(LoRAConfig, fields["lora"], "lora") if fields.get("lora") else None,
        )


def _with_memory(network: Network) -> list[nn.Module]:
    """A momentum copy must keep the shape of what it follows."""
    return [network] if network.memory is None else [network, network.memory]


@dataclass(frozen=True)
class SavedModel:
    spec: ModelSpec
    weights: dict[str, Tensor]
    """fp32 on the CPU, by name."""
    text: TextTokenizer | None
    """None only for imported weights whose vocabulary is unknown."""

    @classmethod
    def of(cls, network: Network, spec: ModelSpec, text: TextTokenizer | None) -> SavedModel:
        return cls(spec, {name: tensor.detach() for name, tensor in named_tensors(network).items()}, text)

    @property
    def tokenizer(self) -> TextTokenizer:
        if self.text is None:
            raise UserError("these weights were imported without a tokeniser; import them again with --tokenizer NAME")
        return self.text

    @property
    def parameters(self) -> int:
        """Those that using the model may need: with a frozen text tower's, and without queues and momentum copies."""
        tower, own = self.spec.tower, (t for name, t in self.weights.items() if not name.startswith(MEMORY))
        return sum(tensor.numel() for tensor in own) + (tower.parameters if tower and not tower.is_held else 0)

    def merged(self) -> SavedModel:
        """With its LoRA adapters added to the weights that they adapt."""
        if self.spec.lora is None:
            return self
        return SavedModel(replace(self.spec, lora=None), merged_weights(self.weights, self.spec.lora), self.text)

    @lazy
    def digest(self) -> str:
        """The same for the same weights, wherever they are kept."""
        from xxhash import xxh3_64

        digest = xxh3_64()
        for _, tensor in sorted(self.weights.items()):
            digest.update(tensor.contiguous().numpy().tobytes())
        return f"xxh3:{digest.hexdigest()}"

    def build(self) -> Network:
        """A new network with these weights, in evaluation mode."""
        with seeded(0):
            network = self.spec.build(self.text)
        if unfilled := load_matching(network, self.weights):
            raise UserError(f"the saved weights lack {unfilled[0]} or hold it in another shape; export them again")
        return network.eval()
