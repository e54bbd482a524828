"""Frames to features, for `extract` and for training straight from video."""

from pipeline.backbones.backbone import Backbone
from pipeline.backbones.catalogue import build_backbone, rebuild_backbone
from pipeline.backbones.own import OwnBackbone

__all__ = ["Backbone", "OwnBackbone", "build_backbone", "rebuild_backbone"]
