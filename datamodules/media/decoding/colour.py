"""Frames whose colour matrix FFmpeg's scaler refuses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame

# The numbers of ITU-T H.273, which FFmpeg uses too.
_RGB, _UNSPECIFIED, _YCGCO, _BT2020 = 0, 2, 8, 9
_SCALABLE = frozenset({_RGB, 1, _UNSPECIFIED, 4, 5, 6, 7, _BT2020})
_FOR_WIDE_GAMUT = range(10, 16)


def is_scalable(frame: VideoFrame) -> bool:
    return frame.colorspace in _SCALABLE


def scalable(frame: VideoFrame) -> VideoFrame:
    """YCgCo is converted. Any other such frame is tagged with the nearest matrix that the scaler has."""
    if is_scalable(frame):
        return frame
    if frame.colorspace == _YCGCO and not frame.format.is_rgb:
        return _from_ycgco(frame)
    frame.colorspace = _BT2020 if frame.colorspace in _FOR_WIDE_GAMUT else _UNSPECIFIED
    return frame


def _from_ycgco(frame: VideoFrame) -> VideoFrame:
    import av
    from av.video.reformatter import ColorRange, Colorspace

    same = Colorspace.ITU601  # With one matrix on both sides, only the planes' sizes and range change.
    planes = frame.reformat(
        format="yuv444p", src_colorspace=same, dst_colorspace=same, dst_color_range=ColorRange.JPEG, threads=1
    )
    luma, green, orange = planes.to_ndarray().astype(np.int16) - np.array([0, 128, 128], np.int16)[:, None, None]
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=-1)
    return av.VideoFrame.from_ndarray(rgb.clip(0, 255).astype(np.uint8), format="rgb24")
