"""Frames to regions, each with a feature, a box and a distribution over the detector's classes."""

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones.catalogue import RANDOM, download_failed, file_label, load_weights_file
from pipeline.backbones.hub import load_whole, loading, weights_label
from pipeline.core.weights import read_foreign_weights
from pipeline.streams.colour_regions import COLOUR_REGIONS, find_colour_regions
from pipeline.streams.detected import Regions, with_areas
from pipeline.streams.wording import BACKGROUND

FASTER_RCNN_MODELS = (
    "fasterrcnn_resnet50_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
)
DETECTORS = ("detr", *FASTER_RCNN_MODELS, COLOUR_REGIONS.name)
DETR_WEIGHTS = "facebook/detr-resnet-50"
DEFAULT_REGIONS = 10

_SMALLEST_SIZE = 32
"""These networks' coarsest stride."""


class Detector(nn.Module, ABC):
    """uint8 `(rows, window, size, size, 3)` to `(rows, slots, width + 5 + classes)`, the most prominent first."""

    extractor: Extractor

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = slots

    @abstractmethod
    def detect(self, frames: Tensor) -> list[Regions]:
        """At least one region for each row."""

    def forward(self, frames: Tensor) -> Tensor:
        return torch.from_numpy(np.stack([regions.packed(self.slots) for regions in self.detect(frames)]))


def build_detector(
    name: str, weights: str | None = None, *, rate: float = 1.0, size: int | None = None, regions: int | None = None
) -> Detector:
    slots = regions or DEFAULT_REGIONS
    if name == COLOUR_REGIONS.name:
        return _ColourDetector(rate, size, slots)
    if size is not None and size < _SMALLEST_SIZE:
        raise UserError(f"{name} cannot take frames of {size} pixels; give --size at least {_SMALLEST_SIZE}")
    if name == "detr":
        return _Detr(weights or DETR_WEIGHTS, rate, size, slots).eval()
    return _FasterRcnn(name, weights, rate, size, slots).eval()


class _ColourDetector(Detector):
    def __init__(self, rate: float, size: int | None, slots: int) -> None:
        super().__init__(slots)
        self.extractor = replace(COLOUR_REGIONS, rate=rate, size=size or COLOUR_REGIONS.size)

    def detect(self, frames: Tensor) -> list[Regions]:
        return [find_colour_regions(row) for row in frames.cpu().numpy()]


class _Detr(Detector):
    """A region is one of the decoder's queries, and its feature is that query's last state."""

    def __init__(self, weights: str, rate: float, size: int | None, slots: int) -> None:
        super().__init__(slots)
        if weights == RANDOM:
            raise UserError("detr takes its sizes from its weights, so they cannot be random; leave out --weights")
        with loading(weights, "a DETR model") as transformers:
            config = transformers.AutoConfig.from_pretrained(weights, trust_remote_code=False)
            if config.model_type != "detr":
                raise UserError(f"{weights} is a {config.model_type} model; name a DETR one, such as {DETR_WEIGHTS}")
            if slots > config.num_queries:
                raise UserError(f"{weights} finds {config.num_queries} regions in a frame; lower --regions to that")
            self.network = load_whole(transformers.AutoModelForObjectDetection, weights)
        names = (*(config.id2label[label] for label in range(config.num_labels)), BACKGROUND)
        self.extractor = Extractor(
            "detr", weights_label(weights), config.d_model, rate, size or 800, 1, "regions", len(names), names
        )

    def detect(self, frames: Tensor) -> list[Regions]:
        from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        from torchvision.ops import box_convert
        from torchvision.transforms.functional import normalize

        found = self.network(pixel_values=normalize(_pictures(frames), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        distributions = found.logits.float().softmax(-1)
        boxes = box_convert(found.pred_boxes.float(), "cxcywh", "xyxy")
        chosen = distributions[..., :-1].amax(-1).topk(self.slots).indices
        return [_regions(*row) for row in zip(chosen, found.last_hidden_state, boxes, distributions, strict=True)]


class _FasterRcnn(Detector):
    """A region is a proposal, refined for its likeliest object class. Its feature is the box head's output.

    torchvision's own forward pass returns neither features nor distributions, so this one calls its parts.
    """

    def __init__(self, name: str, weights: str | None, rate: float, size: int | None, slots: int) -> None:
        from torchvision.models import get_model, get_model_weights

        super().__init__(slots)
        published = get_model_weights(name)["DEFAULT"]
        names = (BACKGROUND, *published.meta["categories"][1:])
        size = size or (320 if "320" in name else 800)
        options: dict[str, Any] = {"min_size": size, "max_size": size, "weights_backbone": None}
        if weights is None:
            label = f"torchvision/{published}"
            try:
                self.network = get_model(name, weights=published, **options)
            except (OSError, RuntimeError) as error:
                raise download_failed(name, error) from error
        else:
            if weights != RANDOM and (classes := _count_classes(name, weights)) != len(names):
                names = (BACKGROUND, *(f"object {number}" for number in range(1, classes)))
            label = RANDOM if weights == RANDOM else file_label(weights)
            self.network = get_model(name, weights=None, num_classes=len(names), **options)
            load_weights_file(self.network, name, weights)
        width = self.network.roi_heads.box_predictor.cls_score.in_features
        self.extractor = Extractor(name, label, width, rate, size, 1, "regions", len(names), names)

    def detect(self, frames: Tensor) -> list[Regions]:
        from torchvision.ops import batched_nms

        network: Any = self.network
        heads, size = network.roi_heads, self.extractor.size
        images, _ = network.transform(list(_pictures(frames)))
        maps = network.backbone(images.tensors)
        whole_frame = images.tensors.new_tensor([[0, 0, size, size]])
        proposals = [boxes.float() if len(boxes) else whole_frame for boxes in network.rpn(images, maps)[0]]
        features = heads.box_head(heads.box_roi_pool(maps, proposals, images.image_sizes))
        logits, shifts = heads.box_predictor(features)
        distributions = logits.float().softmax(-1)
        scores, labels = distributions[:, 1:].max(-1)
        by_class = heads.box_coder.decode(shifts.float(), proposals)  # (proposals, classes, 4)
        corners = (by_class[torch.arange(len(labels), device=labels.device), labels + 1] / size).clamp(0, 1)

        found = []
        for row in torch.arange(len(labels), device=labels.device).split([len(boxes) for boxes in proposals]):
            kept = batched_nms(corners[row], scores[row], labels[row], heads.nms_thresh)
            found.append(_regions(row[kept[: self.slots]], features, corners, distributions))
        return found


def _count_classes(name: str, weights: str) -> int:
    classifier = read_foreign_weights(Path(weights)).get("roi_heads.box_predictor.cls_score.weight")
    if classifier is None or classifier.ndim != 2 or len(classifier) < 2:
        raise UserError(f"{weights} does not hold the weights of {name}; save the state dict of torchvision's model")
    return len(classifier)


def _pictures(frames: Tensor) -> Tensor:
    return frames[:, 0].permute(0, 3, 1, 2) / 255


def _regions(chosen: Tensor, features: Tensor, corners: Tensor, distributions: Tensor) -> Regions:
    kept = [part[chosen].float().cpu().numpy() for part in (features, corners, distributions)]
    return Regions(kept[0], with_areas(kept[1]), kept[2])
