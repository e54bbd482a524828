"""Backbones by name: timm's image models, torchvision's ResNets and video models, and a tiny one of our own."""

import hashlib
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from torch import nn

from datamodules.errors import UserError
from datamodules.shards.manifest import Extractor
from pipeline.backbones.backbone import Backbone, Layout
from pipeline.weights import read_foreign_weights

TORCHVISION_VIDEO_MODELS = ("s3d", "r3d_18", "mc3_18", "r2plus1d_18")
TORCHVISION_IMAGE_MODELS = tuple(f"torchvision/resnet{depth}" for depth in (18, 34, 50, 101, 152))
RANDOM = "random"


@dataclass(frozen=True)
class _Built:
    network: nn.Module
    layout: Layout
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int
    window: int
    published_weights: str


def build_backbone(
    name: str, weights: str | None = None, *, rate: float = 1.0, size: int | None = None, window: int | None = None
) -> Backbone:
    """`weights` is None for the published ones, a file, or "random". A failed download is an error."""
    if rate <= 0 or min(size or 1, window or 1) < 1:
        raise UserError("a backbone's rate, size and window must be above zero")
    built = _build(name, weights, window)
    label = weights or built.published_weights
    if weights not in (None, RANDOM):
        with Path(label).open("rb") as file:
            label = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return _wrap(built, name, label, rate, size or built.size, window or built.window)


def rebuild_backbone(extractor: Extractor, *, load_weights: bool) -> Backbone:
    """The backbone that `extractor` records: with its published weights, or empty for a checkpoint to fill."""
    built = _build(extractor.name, None if load_weights else RANDOM, extractor.window)
    if load_weights and (built.published_weights != extractor.weights or extractor.weights == RANDOM):
        raise UserError(f"the weights of {extractor} cannot be downloaded; extract its features first")
    return _wrap(built, extractor.name, extractor.weights, extractor.rate, extractor.size, extractor.window)


def _wrap(built: _Built, name: str, weights: str, rate: float, size: int, window: int) -> Backbone:
    return Backbone(
        built.network, built.layout, built.mean, built.std,
        name=name, weights=weights, rate=rate, size=size, window=window,
    )  # fmt: skip


def _build(name: str, weights: str | None, window: int | None) -> _Built:
    if name == "tiny":
        return _tiny(weights, window or 2)
    if name in TORCHVISION_VIDEO_MODELS + TORCHVISION_IMAGE_MODELS:
        return _torchvision(name, weights)
    return _timm(name, weights)


def _tiny(weights: str | None, window: int) -> _Built:
    """Three convolutions that start random and learn with the model. Stacked frames let them see motion."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3 * window, 24, 48, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.GELU()]
    network = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    _load_file(network, "tiny", weights)
    return _Built(network, "stacked", (0.5,) * 3, (0.25,) * 3, 32, window, RANDOM)


def _torchvision(name: str, weights: str | None) -> _Built:
    from torchvision.models import get_model, get_model_weights

    model_name = name.removeprefix("torchvision/")
    published = get_model_weights(model_name)["DEFAULT"]
    try:
        network = get_model(model_name, weights=published if weights is None else None)
    except (OSError, RuntimeError) as error:
        raise _download_failed(name, error) from error
    if name == "s3d":
        _load_file(network, name, weights, head="classifier.")
        network = nn.Sequential(network.features, nn.AdaptiveAvgPool3d(1), nn.Flatten())
    else:
        network.fc = nn.Identity()
        _load_file(network, name, weights, head="fc.")
    recipe = published.transforms()
    is_video = name in TORCHVISION_VIDEO_MODELS
    layout: Layout = "video" if is_video else "image"
    label = f"torchvision/{published}"
    return _Built(network, layout, recipe.mean, recipe.std, recipe.crop_size[0], 16 if is_video else 1, label)


def _timm(name: str, weights: str | None) -> _Built:
    import timm

    model_name = name.removeprefix("timm/")
    if ":" in model_name or not timm.is_model(model_name):
        others = ", ".join(("tiny", *TORCHVISION_VIDEO_MODELS, *TORCHVISION_IMAGE_MODELS))
        raise UserError(
            f"{name} is not a backbone that vidlang can run; use a timm model such as resnet18, or {others}"
        )
    try:
        network = timm.create_model(model_name, pretrained=weights is None, num_classes=0)
    except Exception as error:  # The hub client raises its own and its HTTP library's errors.
        raise _download_failed(name, error) from error
    config = network.pretrained_cfg
    _load_file(network, name, weights, head=config["classifier"])
    label = config.get("hf_hub_id") or f"timm/{model_name}"
    return _Built(network, "image", config["mean"], config["std"], config["input_size"][1], 1, label)


def _download_failed(name: str, error: Exception) -> UserError:
    return UserError(
        f"could not download the weights of {name} ({str(error).splitlines()[0]}). "
        "Download them elsewhere and name the file with --weights (extract) or --video.weights (train)"
    )


def _load_file(network: nn.Module, name: str, weights: str | None, head: str | tuple[str, ...] = ()) -> None:
    """Load everything but the classifier, whose size depends on what the weights were trained for."""
    if weights is None or weights == RANDOM:
        return
    tensors = {key: value for key, value in read_foreign_weights(Path(weights)).items() if not key.startswith(head)}
    classifier = {key: value for key, value in network.state_dict().items() if key.startswith(head)}
    try:
        network.load_state_dict(tensors | classifier)
    except RuntimeError as error:
        raise UserError(
            f"{weights} does not hold the weights of {name}: {' '.join(str(error).split())[:300]}"
        ) from error
