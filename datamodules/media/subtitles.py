"""The subtitles inside a video file."""

from __future__ import annotations

import re
from contextlib import closing
from typing import TYPE_CHECKING, BinaryIO

from datamodules.core.record import Span
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.source import Source, find_audio_stream, is_default, read_only
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

_TEXT_CODECS = ("subrip", "srt", "webvtt", "mov_text", "ass", "ssa", "text")
_FIELDS_BEFORE_TEXT = 8
_DRAWING = re.compile(r"\{[^}]*\\p[1-9].*", re.DOTALL)


def read_subtitles(file: BinaryIO) -> list[tuple[str, Span]]:
    """Each cue's text, with its markup, and its span on `open_video`'s clock. Subtitles that are pictures give none."""
    source, cues = Source(file), []
    with source.open_container() as container, source.reading():
        if (stream := _spoken_track(container)) is None:
            return []
        with closing(VideoTrack(file)) as track:
            origin = track.start_seconds
        read_only(container, stream)
        for packet in container.demux():
            beat()
            if packet.stream is not stream or packet.pts is None or not packet.time_base:
                continue
            start = float(packet.pts * packet.time_base) - origin
            end = start + float((packet.duration or 0) * packet.time_base)
            # FFmpeg gives every kind of text as a line of SubStation Alpha.
            lines = [getattr(cue, "ass", b"").decode(errors="replace") for cue in packet.decode()]
            texts = [_DRAWING.sub("", line.split(",", _FIELDS_BEFORE_TEXT)[-1]) for line in lines]
            if text := re.sub(r"\\[Nn]", "\n", "\n".join(texts)).replace(r"\h", " ").strip():
                cues.append((text, (round(max(0.0, start), 3), round(end, 3))))
    return cues


def _spoken_track(container: InputContainer) -> Stream | None:
    """That in the sound's language, else the default one, else the first. A forced track has only a few lines."""
    from av.stream import Disposition

    sound = find_audio_stream(container)
    spoken = sound.language if sound and sound.language != "und" else None
    tracks = [
        one for one in container.streams.subtitles if one.codec_context and one.codec_context.name in _TEXT_CODECS
    ]
    return max(
        (one for one in tracks if not one.disposition & Disposition.forced),
        key=lambda one: (spoken is not None and one.language == spoken, is_default(one)),
        default=None,
    )
