"""The boundary between a caller's file and FFmpeg: what may be opened, and whose fault a failure is."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_size
from datamodules.workers.heartbeat import waiting_for_storage

if TYPE_CHECKING:
    from av import AudioStream, VideoStream
    from av.container import Container, InputContainer
    from av.stream import Stream

MICROSECONDS = 1_000_000  # in a second: the unit of a container's times
# Self-contained formats only: playlists and scripts (hls, dash, concat) make FFmpeg open whatever they name.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif,flv,mpegts,mpeg,asf,ogg,wav,flac,mp3,aac",
    "protocol_whitelist": "none",
}
_PICTURE_CODECS = ("mjpeg", "png", "bmp", "webp")
_MATROSKA_DURATION = re.compile(r"(\d{1,9}):(\d\d):(\d\d(?:\.\d+)?)")
_PICTURE_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|P[1-6]\s", re.DOTALL)


class Source:
    """A view of a file with its own position, so that several readers can share the file.

    FFmpeg takes a failed read for the end of the data. The file's exception is therefore held here and raised again
    once FFmpeg returns. Seeks never reach the file, which could reject the wild offsets of a corrupt header.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._position = 0
        self._failure: BaseException | None = None
        file.seek(0, io.SEEK_END)
        self.size = file.tell()

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes. Unlike `read`, this raises what the file raises."""
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        with waiting_for_storage():
            self._file.seek(offset)
            data = bytes(self._file.read(count))
            while len(data) < count and (more := self._file.read(count - len(data))):
                data += more
        return data

    def is_picture(self) -> bool:
        return _PICTURE_SIGNATURE.match(self.bytes_at(0, 12)) is not None

    def whole(self) -> bytes:
        require_size(self.size)
        return self.bytes_at(0, self.size)

    def read(self, count: int) -> bytes:
        if self._failure is not None:
            return b""
        try:
            data = self.bytes_at(self._position, count)
        except BaseException as failure:
            self._failure = failure
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if not 0 <= position < 2**63:
            return -1
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def raise_failure(self) -> None:
        """Raise the exception that the file raised under FFmpeg, if there was one."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn FFmpeg's errors into `BadSample`, unless the file itself failed."""
        import av

        try:
            yield
        except av.FFmpegError as error:
            raise BadSample(f"cannot be decoded: {error.strerror}") from error
        finally:
            self.raise_failure()

    def open_container(self, headers_suffice: bool = False) -> InputContainer:
        """FFmpeg decodes a few frames of each stream to describe it, which `headers_suffice` spares an MP4."""
        with waiting_for_storage():  # A loader process's first import can be slow, which is no fault of this video.
            import av

        if not self.size:
            raise BadSample("the file is empty")
        self._position = 0
        options = _OPEN_OPTIONS
        if headers_suffice and self.bytes_at(4, 4) == b"ftyp":
            options = options | {"codec_whitelist": "none"}
        with self.reading():
            try:
                return av.open(self, "r", container_options=options, metadata_errors="ignore")
            except av.error.ArgumentError as error:  # how FFmpeg reports a format outside the whitelist
                self.raise_failure()
                if self.is_picture():
                    raise BadSample("a still picture, not a video") from error
                raise BadSample("not a self-contained video file in a supported format") from error


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for the format: "mov" covers MP4, and "matroska" WebM."""
    return container.format.name.partition(",")[0]


def video_streams(container: Container) -> list[VideoStream]:
    """Those that are not marked as cover art."""
    from av.stream import Disposition

    return [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]


def find_video_stream(container: InputContainer) -> VideoStream | None:
    """The one that a player shows. A cover can also be an ordinary track, which only its brevity gives away."""
    streams = video_streams(container)
    if len(streams) < 2:
        return next(iter(streams), None)
    longest = max(_stated_seconds(each) or 0 for each in streams)

    def merit(stream: VideoStream) -> tuple[bool, ...]:
        is_long = (_stated_seconds(stream) or longest) >= longest / 2
        is_of_stills = stream.codec_context is None or stream.codec_context.name in _PICTURE_CODECS
        return stream.frames != 1, is_long, is_default(stream), not is_of_stills

    return max(streams, key=merit)


def find_audio_stream(container: InputContainer) -> AudioStream | None:
    return max(container.streams.audio, key=is_default, default=None)


def is_default(stream: Stream) -> bool:
    from av.stream import Disposition

    return bool(stream.disposition & Disposition.default)


def _stated_seconds(stream: Stream) -> float | None:
    if tag := _MATROSKA_DURATION.fullmatch(stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None


def read_only(container: InputContainer, stream: Stream) -> None:
    """Let an MP4's index step over the other streams' bytes."""
    from av.stream import Discard

    if format_of(container) == "mov":
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
