"""Initial weights from Hugging Face BERT-family models, and the names that BERT's code gives its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from datamodules.core.errors import UserError
from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead
from pipeline.layers.transformer import TransformerConfig

KeyMap = dict[str, tuple[str, ...]]
"""Each of our tensors, with the foreign tensors that are joined along the first axis to make it."""

FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert")

_TO_BERT_NAMES = (
    (r"^(distilbert|roberta|bert)\.", ""),
    (r"^transformer\.layer", "encoder.layer"),
    (r"attention\.q_lin", "attention.self.query"),
    (r"attention\.k_lin", "attention.self.key"),
    (r"attention\.v_lin", "attention.self.value"),
    (r"attention\.out_lin", "attention.output.dense"),
    (r"sa_layer_norm", "attention.output.LayerNorm"),
    (r"ffn\.lin1", "intermediate.dense"),
    (r"ffn\.lin2", "output.dense"),
    (r"output_layer_norm", "output.LayerNorm"),
    (r"^(lm_head\.dense|vocab_transform)", "cls.predictions.transform.dense"),
    (r"^(lm_head\.layer_norm|vocab_layer_norm)", "cls.predictions.transform.LayerNorm"),
    (r"^(lm_head|vocab_projector)\.bias", "cls.predictions.bias"),
)


def module_keys(ours: str, *theirs: str) -> KeyMap:
    """A Linear or a LayerNorm."""
    return {f"{ours}.{kind}": tuple(f"{name}.{kind}" for name in theirs) for kind in ("weight", "bias")}


def attention_keys(ours: str, projections: str, output: str) -> KeyMap:
    return (
        module_keys(f"{ours}.query", f"{projections}.query")
        | module_keys(f"{ours}.key_value", f"{projections}.key", f"{projections}.value")
        | module_keys(f"{ours}.output", f"{output}.dense")
        | module_keys(f"{ours}.norm", f"{output}.LayerNorm")
    )


def feedforward_keys(ours: str, layer: str) -> KeyMap:
    return (
        module_keys(f"{ours}.expand", f"{layer}.intermediate.dense")
        | module_keys(f"{ours}.contract", f"{layer}.output.dense")
        | module_keys(f"{ours}.norm", f"{layer}.output.LayerNorm")
    )


def encoder_keys(ours: str, theirs: str, layers: int) -> KeyMap:
    keys: KeyMap = {}
    for number in range(layers):
        mine, layer = f"{ours}.layers.{number}", f"{theirs}.layer.{number}"
        keys |= attention_keys(f"{mine}.attention", f"{layer}.attention.self", f"{layer}.attention.output")
        keys |= feedforward_keys(f"{mine}.feedforward", layer)
    return keys


def position_keys(ours: str, theirs: str, types: bool) -> KeyMap:
    keys = module_keys(f"{ours}.norm", f"{theirs}.LayerNorm")
    keys[f"{ours}.positions.weight"] = (f"{theirs}.position_embeddings.weight",)
    if types:
        keys[f"{ours}.types.weight"] = (f"{theirs}.token_type_embeddings.weight",)
    return keys


def text_encoder_keys(ours: str, theirs: str, layers: int) -> KeyMap:
    """Both prefixes end in a dot or are empty."""
    return (
        {f"{ours}words.weight": (f"{theirs}embeddings.word_embeddings.weight",)}
        | position_keys(f"{ours}placement", f"{theirs}embeddings", types=True)
        | encoder_keys(f"{ours}encoder", f"{theirs}encoder", layers)
    )


def head_keys(ours: str, predictions: str) -> KeyMap:
    """A TiedHead without its shared weight. `ours` ends in a dot or is empty."""
    return (
        module_keys(f"{ours}dense", f"{predictions}.transform.dense")
        | module_keys(f"{ours}norm", f"{predictions}.transform.LayerNorm")
        | {f"{ours}bias": (f"{predictions}.bias",)}
    )


def translate(tensors: dict[str, Tensor], keys: KeyMap) -> dict[str, Tensor]:
    """Our tensors, leaving out any whose parts are missing."""
    return {
        ours: torch.cat([tensors[name] for name in theirs]).float()
        for ours, theirs in keys.items()
        if all(name in tensors for name in theirs)
    }


@contextmanager
def from_hub(name: str) -> Iterator[Any]:
    """The `transformers` module, quiet, with a failure to load `name` turned into a plain message."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise UserError(
            f"could not load {name} from Hugging Face or from disk: {str(error).splitlines()[0]} "
            "Check the name; for a host with no internet, run `vidlang fetch RECIPE` on one that shares its cache"
        ) from error


@dataclass(frozen=True)
class TextWeights:
    """A BERT-family model's tensors, under BERT's names and with positions counted from 0."""

    name: str
    sizes: dict[str, float]
    layers: int
    tensors: dict[str, Tensor]

    @classmethod
    def load(cls, name: str) -> TextWeights:
        with from_hub(name) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            activation = getattr(config, "hidden_act", getattr(config, "activation", None))
            if config.model_type not in FAMILIES or activation != "gelu":
                raise UserError(
                    f"model.text_weights {name} is a {config.model_type} model with {activation} activations; "
                    f"choose one of these families with gelu: {', '.join(FAMILIES)}, or name it in model.text_tower"
                )
            model, loading = transformers.AutoModelForPreTraining.from_pretrained(
                name, output_loading_info=True, trust_remote_code=False
            )
        # `transformers` fills what a file lacks with random values; those must not pass for pre-trained ones.
        tensors = {
            _bert_name(k): tensor for k, tensor in model.state_dict().items() if k not in loading["missing_keys"]
        }
        if "roberta" in config.model_type:
            positions = "embeddings.position_embeddings.weight"
            tensors[positions] = tensors[positions][config.pad_token_id + 1 :]
        types = "embeddings.token_type_embeddings.weight"
        tensors[types] = tensors.get(types, torch.zeros(1, config.hidden_size))[:2].expand(2, -1)
        sizes = {
            "width": config.hidden_size,
            "heads": config.num_attention_heads,
            "feedforward_width": getattr(config, "intermediate_size", None) or config.hidden_dim,
            "norm_eps": getattr(config, "layer_norm_eps", 1e-12),
        }
        return cls(name, sizes, config.num_hidden_layers, tensors)

    @property
    def vocabulary_size(self) -> int:
        return len(self.tensors["embeddings.word_embeddings.weight"])

    def with_layers(self, numbers: Sequence[int]) -> TextWeights:
        """This model with only the given layers."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if not name.startswith("encoder.layer.")}
        for new, old in enumerate(numbers):
            prefix = f"encoder.layer.{old}."
            layer = {name.removeprefix(prefix): t for name, t in self.tensors.items() if name.startswith(prefix)}
            tensors |= {f"encoder.layer.{new}.{name}": tensor for name, tensor in layer.items()}
        return replace(self, layers=len(numbers), tensors=tensors)

    def initialise(self, text_encoder: TextEncoder, word_head: TiedHead | None = None) -> None:
        """Fill the encoder from this model's first layers, and the head too if this model has one."""
        layers, positions = len(text_encoder.encoder.layers), text_encoder.placement.positions.num_embeddings
        self._require_fit(text_encoder.encoder.config, layers, positions)
        keys = text_encoder_keys("", "", layers)
        weights = translate(self.tensors, keys)
        if missing := [theirs[0] for ours, theirs in keys.items() if ours not in weights]:
            raise UserError(f"{self.name} lacks {len(missing)} encoder tensors, such as {missing[0]}; choose another")
        weights["placement.positions.weight"] = weights["placement.positions.weight"][:positions]
        text_encoder.load_state_dict(weights)
        if word_head is not None:
            word_head.load_state_dict(translate(self.tensors, head_keys("", "cls.predictions")), strict=False)

    def _require_fit(self, config: TransformerConfig, layers: int, positions: int) -> None:
        if config.head_share < 1:
            raise UserError("text weights need all their heads; leave out model.head_share, and use `vidlang prune`")
        # Not the norms' epsilon: HERO and DeCEMBERT start from weights that were trained with another.
        needed = {key: size for key, size in self.sizes.items() if getattr(config, key) != size and key != "norm_eps"}
        if layers > self.layers:
            needed["text_layers"] = self.layers
        if positions > (available := len(self.tensors["embeddings.position_embeddings.weight"])):
            needed["text_positions"] = available
        if needed:
            overrides = " ".join(f"--model.{key} {size}" for key, size in needed.items())
            raise UserError(f"the model's sizes do not fit the text weights {self.name}; add {overrides}")


def _bert_name(key: str) -> str:
    for pattern, replacement in _TO_BERT_NAMES:
        key = re.sub(pattern, replacement, key)
    return key
