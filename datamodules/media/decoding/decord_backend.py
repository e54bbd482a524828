"""The decord backend. PyAV vets the file and supplies the timeline, as decord's frame counts can be wrong."""

import io
from collections.abc import Iterable
from contextlib import closing
from typing import BinaryIO

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.media.decoding.colour import is_scalable
from datamodules.media.decoding.orientation import UPRIGHT
from datamodules.media.decoding.selection import has_timed_packets
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.source import Source, video_streams
from datamodules.media.video import Video
from datamodules.workers.heartbeat import waiting_for_storage

# The share of frames that decord may replace with a neighbour. It documents no meaning for 0.
_NO_REPEATED_FRAMES = 0.0001


class DecordVideo(Video):
    def __init__(self, file: BinaryIO) -> None:
        source = Source(file)
        self._content = source.whole()
        with closing(VideoTrack(io.BytesIO(self._content))) as track, track.source.reading():
            if not has_timed_packets(track):
                raise BadSample(f"decord cannot time {track.decoder.name} in {track.format}; use the pyav decoder")
            # decord crashes on an offset outside the file, in any stream.
            entries = (entry for stream in track.stream.container.streams for entry in stream.index_entries)
            if not all(0 <= entry.pos <= source.size - entry.size for entry in entries):
                raise BadSample("corrupt: the index points outside the file")
            self._ticks = _frame_ticks(track)
            self.is_turned = track.orientation != UPRIGHT or "rotate" in map(str.lower, track.stream.metadata)
            """decord gets these wrong: it mirrors nothing, turns by exact quarters only, and obeys an obsolete tag."""
            self.is_unusual = len(video_streams(track.stream.container)) > 1 or not is_scalable(track.first_frame)
            """It also chooses a track by itself, and ignores the colour matrix."""
        self._track = track
        self.info = track.info

    def _pictures(self, times: list[float], width: int, height: int) -> Iterable[np.ndarray]:
        try:
            with waiting_for_storage():
                import decord
        except ImportError as error:
            raise UserError("decord is not installed; install it or use the pyav decoder") from error

        ticks = [self._track.tick_at(time) for time in times]
        numbers, places = np.unique(np.searchsorted(self._ticks, ticks, side="right") - 1, return_inverse=True)
        try:
            # A reader serves one call, as its thread would not survive a fork.
            reader = decord.VideoReader(
                io.BytesIO(self._content), width=width, height=height, num_threads=1, fault_tol=_NO_REPEATED_FRAMES
            )
            if len(reader) != len(self._ticks):
                raise BadSample("decord miscounts its frames; use the pyav decoder")
            pictures = reader.get_batch(numbers.tolist()).asnumpy()
        except (decord.DECORDError, decord.DECORDLimitReachedError, RuntimeError) as error:
            raise BadSample("decord cannot decode it; use the pyav decoder") from error
        return (pictures[place] for place in places)

    def close(self) -> None:
        self._content = b""


def _frame_ticks(track: VideoTrack) -> np.ndarray:
    """When each frame is shown, in ascending order. Refuses the layouts in which decord seeks to wrong frames."""
    ticks, key_tick = [], track.origin
    for packet in track.packets_from(track.origin):
        if packet.pts is None:
            raise BadSample("corrupt: a frame has no timestamp")
        if packet.is_discard:
            raise BadSample("decord cannot seek in a video cut by an edit list; use the pyav decoder")
        if packet.is_keyframe:
            key_tick = packet.pts
        if packet.pts < key_tick:
            raise BadSample("decord cannot seek in open groups of pictures; use the pyav decoder")
        ticks.append(packet.pts)
    return np.sort(ticks)
