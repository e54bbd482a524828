"""The largest input that is decoded or stored. Each is checked from a header, before the work that it would take."""

from datamodules.core.errors import BadSample

MOST_PIXELS = 8192 * 8192
MOST_SECONDS = 24 * 3600
MOST_MEMBER_BYTES = 8 * 10**9


def require_resolution(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadSample(f"{width}x{height} pixels is over the limit of {MOST_PIXELS:,} a frame; scale it down")


def require_duration(seconds: float) -> None:
    if not seconds <= MOST_SECONDS:
        raise BadSample(f"{seconds / 3600:.1f} hours is over the limit of {MOST_SECONDS // 3600}; cut it into parts")


def require_size(size: int) -> None:
    if size > MOST_MEMBER_BYTES:
        raise BadSample(f"{size:,} bytes is over the limit of {MOST_MEMBER_BYTES:,} a member; cut it into parts")
