"""Backbones by name: timm's and torchvision's models, those that `transformers` loads, three of ours, and plug-ins."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from torch import nn

from datamodules.core.errors import UserError
from datamodules.core.framing import Framing
from datamodules.shards.format.manifest import (
    AUTHORS_WEIGHTS,
    FILE_WEIGHTS,
    NO_WEIGHTS,
    S3D_HOWTO100M,
    S3D_HOWTO100M_VLM,
    S3D_VLM_WIDTH,
    S3D_VLM_WINDOW,
    Extractor,
)
from pipeline.backbones import s3d_howto100m
from pipeline.backbones.backbone import Backbone, Layout
from pipeline.backbones.colours import Colours
from pipeline.backbones.hub import file_label as file_label
from pipeline.backbones.hub import weights_label
from pipeline.backbones.own import OwnBackbone, installed, installed_names
from pipeline.backbones.side_by_side import side_by_side
from pipeline.backbones.towers.visual import VisualTower, frames_taken_by
from pipeline.core.naming import is_hub_name, require_weights_file
from pipeline.core.weights import read_foreign_weights

TORCHVISION_VIDEO_MODELS = ("s3d", "r3d_18", "mc3_18", "r2plus1d_18")
TORCHVISION_IMAGE_MODELS = tuple(f"torchvision/resnet{depth}" for depth in (18, 34, 50, 101, 152))
RANDOM = "random"
PUBLISHED = "published"
_S3DS = (S3D_HOWTO100M, S3D_HOWTO100M_VLM)
_WINDOWS = {"tiny": 2, "colours": 2, S3D_HOWTO100M: 16, S3D_HOWTO100M_VLM: S3D_VLM_WINDOW}
_OURS = ("tiny", "colours", *_S3DS, *TORCHVISION_VIDEO_MODELS, *TORCHVISION_IMAGE_MODELS)

_S3D_FILE = f"{s3d_howto100m.FILE_NAME} from {s3d_howto100m.ORIGIN}"
_EXTRACT_ELSEWHERE = "make the features elsewhere, and store them with `vidlang prepare --features`"


@dataclass(frozen=True)
class _Built:
    network: nn.Module
    layout: Layout
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: int
    published_weights: str
    framing: Framing | None = None


def build_backbone(
    name: str, weights: str | None = None, *, rate: float = 1.0, size: int | None = None, window: int | None = None
) -> Backbone:
    """`weights` is None for the published ones, a file, or "random". A failed download is an error.

    Names joined by `+` are concatenated, and so are their weights, with "published" for None. `size` and `window`
    then replace the largest of the parts' own, and limit the others.
    """
    if not 0 < rate < math.inf or any(value is not None and value < 1 for value in (size, window)):
        raise UserError("a backbone's rate, size and window must be above zero")
    names, files = zip(*_checked(_paired(name, weights)), strict=True)
    windows = _limited([_own_window(part) for part in names], window)
    networks = [_build(*part) for part in zip(names, files, windows, strict=True)]
    if len({built.framing for built in networks}) > 1:  # The parts share one frame.
        networks = [replace(built, framing=None) for built in networks]
    sizes = _limited([built.size for built in networks], size)
    parts = [
        _wrap(built, part, _label(built, file), rate, part_size, part_window)
        for built, part, file, part_size, part_window in zip(networks, names, files, sizes, windows, strict=True)
    ]
    return parts[0] if len(parts) == 1 else side_by_side(parts)


def build_own_backbone(
    own: OwnBackbone, weights: str | None, *, rate: float, size: int | None, window: int | None
) -> Backbone:
    _check_weights(own.name, weights, is_own=True)
    built = _from_own(own, weights)
    return _wrap(built, own.name, _label(built, weights), rate, size or own.size, window or own.window)


def rebuild_backbone(extractor: Extractor, *, load_weights: bool, weights: str | None = None) -> Backbone:
    """The backbone that `extractor` records: with its weights, or empty for a checkpoint to fill.

    `weights` names the files of those that cannot be downloaded, as for `build_backbone`.
    """
    if extractor.parts:
        files = [file for _, file in _paired(extractor.name, weights)]
        pairs = zip(extractor.parts, files, strict=True)
        backbone = side_by_side([rebuild_backbone(p, load_weights=load_weights, weights=file) for p, file in pairs])
        whole = backbone.extractor
        if load_weights and extractor.weights != "+".join(part.weights for part in extractor.parts):
            raise _not_published(extractor)
        backbone.extractor = replace(extractor, weights=whole.weights, parts=whole.parts) if weights else extractor
        return backbone
    if load_weights and (weights or needs_file(extractor)):
        label, built = _label_of_own_file(extractor, weights), _build(extractor.backbone, weights, extractor.window)
    elif load_weights and extractor.weights in (RANDOM, AUTHORS_WEIGHTS) and not _is_offered(extractor):
        raise _not_published(extractor)
    else:
        label, built = extractor.weights, _build(extractor.backbone, None if load_weights else RANDOM, extractor.window)
        if load_weights and built.published_weights != label:
            raise _not_published(extractor)
    built = replace(built, framing=extractor.framing)
    backbone = _wrap(built, extractor.name, label, extractor.rate, extractor.size, extractor.window)
    if backbone.extractor.width != extractor.width:
        raise UserError(f"{extractor.name} gives features {backbone.extractor.width} wide; {_EXTRACT_ELSEWHERE}")
    return backbone


def needs_file(extractor: Extractor) -> bool:
    """Whether it can run only from a file that the user has."""
    if extractor.parts:
        return any(map(needs_file, extractor.parts))
    if extractor.weights.startswith(FILE_WEIGHTS):
        return not (is_tower(extractor.name) or _is_offered(extractor))
    return extractor.is_released_s3d


def _is_offered(extractor: Extractor) -> bool:
    """Whether a plug-in has those very weights, which it may call what it likes."""
    return (own := _plug_in(extractor.name)) is not None and own.weights == extractor.weights


def _label_of_own_file(extractor: Extractor, file: str | None) -> str:
    """Refuses any file but the one that made the extractor's features."""
    if not needs_file(extractor):
        if extractor.weights == AUTHORS_WEIGHTS:
            raise _not_published(extractor)
        raise UserError(f"the weights of {extractor} did not come from a file; leave out --video.weights")
    wanted = _S3D_FILE if extractor.is_released_s3d else "the file that `extract --weights` was given"
    if file is None:
        raise UserError(f"to make them from video, get {wanted}, and add `--video.weights FILE`")
    require_weights_file(file)
    if not extractor.matches(replace(extractor, weights=(label := file_label(file)))):
        raise UserError(f"{file} holds other weights ({label}) than {extractor}; name {wanted}")
    return label


def fetch_backbone(name: str, weights: str | None) -> list[str]:
    """Download the published weights that `build_backbone` would, and return their names."""
    labels = [_build(part, None, None).published_weights for part, file in _paired(name, weights) if file is None]
    return [label for label in labels if label not in (RANDOM, NO_WEIGHTS)]


def is_random_unasked(name: str, weights: str | None) -> bool:
    """Whether some part has no published weights and was given no others."""
    return ("tiny", None) in _paired(name, weights)


def has_parameters(extractor: Extractor) -> bool:
    return any(part.weights != NO_WEIGHTS for part in extractor.parts or [extractor])


def _paired(name: str, weights: str | None) -> list[tuple[str, str | None]]:
    """Each part's name and weights."""
    names = name.split("+")
    files: list[str | None] = [weights] * len(names)
    if len(names) > 1 and weights is not None and weights not in (RANDOM, PUBLISHED):
        files = [*weights.split("+")]
    if len(files) != len(names) or "" in files or "" in names:
        raise UserError(
            f"the backbone {name} with the weights {weights or PUBLISHED} does not pair up; join names with +, and for "
            f"each give a file, `{PUBLISHED}` or `{RANDOM}`, as in resnet152+s3d with {PUBLISHED}+s3d.pth"
        )
    return [(part, None if file == PUBLISHED else file) for part, file in zip(names, files, strict=True)]


def _checked(parts: list[tuple[str, str | None]]) -> list[tuple[str, str | None]]:
    """Every part is checked before any is downloaded."""
    for part, file in parts:
        _require_known(part)
        _check_weights(part, file, is_own=_plug_in(part) is not None)
    return parts


def _check_weights(name: str, file: str | None, is_own: bool) -> None:
    if file is not None and not is_own and is_tower(name):
        raise UserError(f"{name} comes with its weights; for others, name a folder that `save_pretrained` wrote")
    if file == RANDOM and is_own:
        raise UserError(f"{name} loads its own weights, so they cannot be `{RANDOM}`; give a file, or leave them out")
    if file is not None and file != RANDOM:
        if name == "colours":
            raise UserError(f"the colours backbone has no weights, so {file} cannot be loaded; leave it out")
        require_weights_file(file)


def _plug_in(name: str) -> OwnBackbone | None:
    return None if name in _OURS else installed(name)


def is_tower(name: str) -> bool:
    if "/" not in name or name.startswith(("timm/", "torchvision/")):
        return False
    return is_hub_name(name) or Path(name, "config.json").is_file()


def _require_known(name: str) -> None:
    if name in _OURS or _plug_in(name) or is_tower(name):
        return
    import timm

    if ":" in name or not timm.is_model(name.removeprefix("timm/")):
        raise UserError(
            f"{name} is not a backbone that vidlang can run; use a timm model such as resnet18, a Hugging Face model "
            "such as google/siglip-base-patch16-224, or "
            f"{', '.join([*_OURS, *installed_names()])}, or install the package that offers it"
        )


def _own_window(name: str) -> int:
    if own := _plug_in(name):
        return own.window
    if name not in _OURS and is_tower(name):
        return frames_taken_by(name) or 1
    return 16 if name in TORCHVISION_VIDEO_MODELS else _WINDOWS.get(name, 1)


def _limited(own: list[int], asked: int | None) -> list[int]:
    return own if asked is None else [asked if value == max(own) else min(value, asked) for value in own]


def _label(built: _Built, weights: str | None) -> str:
    if weights is None or isinstance(built.network, Colours):
        return built.published_weights
    return RANDOM if weights == RANDOM else file_label(weights)


def _not_published(extractor: Extractor) -> UserError:
    if extractor.weights == AUTHORS_WEIGHTS:
        return UserError(f"vidlang cannot run the authors' {extractor.name}; {_EXTRACT_ELSEWHERE}")
    return UserError(f"the weights of {extractor} cannot be downloaded; extract its features first")


def _wrap(built: _Built, name: str, weights: str, rate: float, size: int, window: int) -> Backbone:
    if size != built.size and hasattr(built.network, "set_input_size"):  # timm's transformers resize their positions.
        built.network.set_input_size(img_size=(size, size))  # type: ignore[operator]
    return Backbone(
        built.network, built.layout, built.mean, built.std,
        name=name, weights=weights, rate=rate, size=size, window=window, framing=built.framing,
    )  # fmt: skip


def _build(name: str, weights: str | None, window: int | None) -> _Built:
    _require_known(name)
    if name == "tiny":
        return _tiny(weights, window or _own_window(name))
    if name == "colours":
        return _Built(Colours(), "bytes", (), (), 32, NO_WEIGHTS)
    if name in _S3DS:
        return _s3d_howto100m(name, weights)
    if name in TORCHVISION_VIDEO_MODELS + TORCHVISION_IMAGE_MODELS:
        return _torchvision(name, weights)
    if is_tower(name):
        tower = VisualTower(name)
        layout: Layout = "video" if tower.takes_video else "image"
        return _Built(tower, layout, tower.mean, tower.std, tower.size, weights_label(name), tower.framing)
    return _from_own(own, weights) if (own := _plug_in(name)) else _timm(name, weights)


def _from_own(own: OwnBackbone, weights: str | None) -> _Built:
    network = own.build()
    load_weights_file(network, own.name, weights)
    return _Built(network, "bytes", (), (), own.size, own.weights)


def _tiny(weights: str | None, window: int) -> _Built:
    """Three convolutions that start random and learn with the model. Stacked frames let them see motion."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3 * window, 24, 48, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(1, outputs), nn.GELU()]
    network = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    load_weights_file(network, "tiny", weights)
    return _Built(network, "stacked", (0.5,) * 3, (0.25,) * 3, 32, RANDOM)


def _s3d_howto100m(name: str, weights: str | None) -> _Built:
    if weights is None:
        raise UserError(
            f"vidlang does not download {name}; get {_S3D_FILE}, and name it with --weights (extract) or "
            "--video.weights (train)"
        )
    embeds = name == S3D_HOWTO100M_VLM
    network = s3d_howto100m.S3D(S3D_VLM_WIDTH if embeds else None)
    load_weights_file(network, name, weights, head="text_module." if embeds else ("text_module.", "fc."))
    return _Built(network, "video", (0,) * 3, (1,) * 3, 224, AUTHORS_WEIGHTS)


def _torchvision(name: str, weights: str | None) -> _Built:
    from torchvision.models import get_model, get_model_weights

    model_name = name.removeprefix("torchvision/")
    published = get_model_weights(model_name)["DEFAULT"]
    try:
        network = get_model(model_name, weights=published if weights is None else None)
    except (OSError, RuntimeError) as error:
        raise download_failed(name, error) from error
    if name == "s3d":
        load_weights_file(network, name, weights, head="classifier.")
        network = nn.Sequential(network.features, nn.AdaptiveAvgPool3d(1), nn.Flatten())
    else:
        network.fc = nn.Identity()
        load_weights_file(network, name, weights, head="fc.")
    recipe = published.transforms()
    layout: Layout = "video" if name in TORCHVISION_VIDEO_MODELS else "image"
    label = f"torchvision/{published}"
    return _Built(network, layout, recipe.mean, recipe.std, recipe.crop_size[0], label)


def _timm(name: str, weights: str | None) -> _Built:
    import timm

    model_name = name.removeprefix("timm/")
    try:
        network = timm.create_model(model_name, pretrained=weights is None, num_classes=0)
    except Exception as error:  # The hub client raises its own and its HTTP library's errors.
        raise download_failed(name, error) from error
    config = network.pretrained_cfg
    load_weights_file(network, name, weights, head=config["classifier"])
    label = config.get("hf_hub_id") or f"timm/{model_name}"
    return _Built(network, "image", config["mean"], config["std"], config["input_size"][1], label)


def download_failed(name: str, error: Exception) -> UserError:
    return UserError(
        f"could not download the weights of {name} ({str(error).splitlines()[0]}). "
        "Download them elsewhere and name the file with --weights (extract) or --video.weights (train)"
    )


def load_weights_file(network: nn.Module, name: str, weights: str | None, head: str | tuple[str, ...] = ()) -> None:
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
