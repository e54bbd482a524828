"""Opening a video with a named backend."""

from contextlib import closing
from typing import BinaryIO

from datamodules.core.errors import BadSample, UserError
from datamodules.media.decoding.decord_backend import DecordVideo
from datamodules.media.decoding.integrity import require_one_clock
from datamodules.media.decoding.pyav_backend import PyAVVideo, RgbScaler
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.picture import Picture, is_picture
from datamodules.media.source import Source
from datamodules.media.video import Video, VideoInfo

DECODERS = ("pyav", "decord")
DEFAULT_DECODER = "pyav"
_TRIAL_SIDE = 32


def open_video(file: BinaryIO, decoder: str = DEFAULT_DECODER) -> Video:
    """Open a seekable file whose first byte is the video's. Use the result as a context manager.

    A still picture opens as a video of one frame, whatever the decoder.
    Unreadable content raises `BadSample`. An exception from the file's own `read` or `seek` comes out unchanged.
    """
    if decoder not in DECODERS:
        raise UserError(f"unknown decoder {decoder!r}; use one of {', '.join(DECODERS)}")
    try:
        if decoder == "decord" and not ((video := DecordVideo(file)).is_turned or video.is_unusual):
            return video
        return PyAVVideo(file)
    except BadSample:
        if not is_picture(file):  # Asked only now, as asking first would cost every remote video a request.
            raise
    return Picture(file)


def probe(file: BinaryIO, decode_all: bool = False, picture: bool = False) -> VideoInfo:
    """Prove a video readable by decoding its first frame, or every frame; else raise `BadSample`.

    `picture` says that the file should be a still picture instead. Neither passes for the other, as sites serve
    cover art in place of a video that is gone.
    """
    if picture:
        with Picture(file) as still:
            return still.info
    require_one_clock(Source(file))
    with closing(VideoTrack(file)) as track, track.source.reading():
        scale, known = RgbScaler(), None
        for frame in track.all_frames() if decode_all else [track.first_frame]:
            # Training needs RGB, which not all that decodes can be turned into.
            if (kind := (frame.format.name, frame.colorspace, frame.width, frame.height)) != known:
                scale(frame, _TRIAL_SIDE, _TRIAL_SIDE)
                known = kind
        return track.info
