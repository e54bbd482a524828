"""Other files of the kinds that test_field_files.py has one of."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition

from datamodules.core.errors import BadSample
from datamodules.media import Encoding, open_video, probe, read_audio, transcode
from tests.datamodules.media.clips import FPS, encode, numbered_frames, numbers_in, onset_seconds, packet_spans
from tests.datamodules.media.test_frames import B_FRAMES, each_decoder


@pytest.fixture
def with_copy(tmp_path):
    def both(content):
        (tmp_path / "source").write_bytes(content)
        transcode(tmp_path / "source", tmp_path / "copy", Encoding())
        return io.BytesIO(content), io.BytesIO((tmp_path / "copy").read_bytes())

    return both


def remux(container, *tracks, default=None):
    """One file from the last stream of each of several."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        streams = [av.open(io.BytesIO(content)).streams[-1] for content in tracks]
        copies = [output.add_stream_from_template(stream) for stream in streams]
        for number, copy in enumerate(copies):
            copy.disposition = Disposition.default.value if number == default else 0
        for stream, copy in zip(streams, copies, strict=True):
            for packet in stream.container.demux(stream):
                if packet.size:
                    packet.stream = copy
                    output.mux(packet)
    return file.getvalue()


def segment(first, count=25, frames=None, **kind):
    frames = numbered_frames(first + count)[first:] if frames is None else frames
    return encode(frames, "mpegts", pts=range(FPS + first, FPS + first + len(frames)), **kind)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("count", [1, 10])
def test_the_last_frame_stays_while_the_sound_goes_on(with_copy, container, count):
    sound = encode(numbered_frames(50), sound="aac")
    for file in with_copy(remux(container, encode(numbered_frames(count), options={"bf": "0"}), sound)):
        with open_video(file) as video:
            assert video.info.duration == pytest.approx(2, abs=0.11)
            assert numbers_in(video.frames_at([1.9], 32)) == [count - 1]
        assert onset_seconds(read_audio(file, 0, 2, 8000), 8000) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("last", [[25, 100], [50, 75, 100], [98, 99, 100]])
def test_pauses_among_the_last_reordered_frames_count(with_copy, last):
    pts = [*range(22), *last]
    for file in with_copy(encode(numbered_frames(len(pts)), pts=pts, options=B_FRAMES)):
        assert probe(file).duration == pytest.approx(101 / FPS, abs=0.05)


def test_a_frame_may_stay_for_longer_than_mp4_can_say(tmp_path):
    (tmp_path / "source").write_bytes(encode(numbered_frames(2), "matroska", pts=[0, 6 * 3600 * FPS]))
    assert transcode(tmp_path / "source", tmp_path / "copy", Encoding(fps=0.1)).duration == pytest.approx(6 * 3600)


@each_decoder
@pytest.mark.parametrize(("container", "default"), [("mp4", 0), ("matroska", 0), ("matroska", None)])
def test_a_cover_track_is_not_the_video(container, default, decoder):
    cover, film = encode(numbered_frames(1, 96, 96)), encode(numbered_frames(25))
    with open_video(io.BytesIO(remux(container, cover, film, default=default)), decoder) as video:
        assert numbers_in(video.frames_at([0.4], 32)) == [10]


def test_of_equal_tracks_the_default_is_read():
    pictures = [encode(numbered_frames(50, side, side)) for side in (32, 64)]
    sounds = [encode(numbered_frames(count), sound="aac") for count in (10, 50)]
    assert probe(io.BytesIO(remux("matroska", *pictures, default=1))).width == 64
    assert np.abs(read_audio(io.BytesIO(remux("matroska", *sounds, default=1)), 1, 2, 8000)).max() > 0.4


@pytest.mark.parametrize("matrix", range(18))
def test_frames_are_read_whatever_their_colour_matrix(with_copy, matrix):
    def tag(stream):
        stream.codec_context.colorspace = matrix

    for file in with_copy(encode(numbered_frames(6), prepare=tag)):
        with open_video(file) as video:
            assert numbers_in(video.frames_at([0.1], 32)) == [2]


def test_ycgco_gives_its_true_colours(with_copy):
    red, green, blue = 200, 90, 40
    planes = [(red + 2 * green + blue) / 4, 128 + (2 * green - red - blue) / 4, 128 + (red - blue) / 2]
    with av.open(content := io.BytesIO(), "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate=FPS, width=32, height=32, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(np.tile(np.uint8(planes)[:, None, None], (32, 32)), format="yuv444p")
        frame.colorspace, frame.color_range = stream.codec_context.colorspace, stream.codec_context.color_range = 8, 2
        output.mux(stream.encode(frame) + stream.encode(None))
    for file in with_copy(content.getvalue()):
        with open_video(file) as video:
            np.testing.assert_allclose(video.frames_at([0], 8)[0, 4, 4], [red, green, blue], atol=5)


@pytest.mark.parametrize("kind", [{"options": B_FRAMES}, {"codec": "mpeg2video"}])
def test_segments_joined_on_one_clock_are_one_video(with_copy, kind):
    for file in with_copy(b"".join(segment(first, **kind) for first in (0, 25, 50))):
        assert probe(file, decode_all=True).duration == pytest.approx(3)
        with open_video(file) as video:
            assert numbers_in(video.frames_at([0.8, 1, 2, 2.8], 32)) == [20, 25, 50, 70]


def test_a_lost_segment_is_still_damage():
    with pytest.raises(BadSample, match="corrupt"):
        probe(io.BytesIO(segment(0, 24) + segment(50)), decode_all=True)


@pytest.mark.parametrize("number", [5, 12, 13])
def test_a_lost_transport_packet_is_still_damage(number):
    whole = segment(0, frames=np.random.default_rng(0).integers(0, 256, (30, 64, 64, 3), dtype=np.uint8))
    cut = packet_spans(whole)[number][0] + 188
    with pytest.raises(BadSample, match="corrupt"):
        probe(io.BytesIO(whole[:cut] + whole[cut + 188 :]), decode_all=True)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [([(0, 50), (0, 10)], "restarts after 2.0 s"), ([(100, 25), (0, 25)], "restarts"), ([(0, 25), (500, 5)], "leaps")],
)
def test_recordings_on_clocks_of_their_own_are_refused(with_copy, parts, reason):
    with pytest.raises(BadSample, match=f"its clock {reason}"):
        with_copy(b"".join(segment(*part) for part in parts))


@pytest.mark.parametrize(
    ("size", "pixel_shape", "shown"),
    [((64, 32), 1, (64, 32)), ((32, 64), 1, (32, 64)), ((32, 32), 1, (64, 64)), ((64, 32), 2, (64, 64))],
)
def test_a_picture_that_changes_size_keeps_its_shape(with_copy, size, pixel_shape, shown):
    def shape(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(pixel_shape)

    first, later = (np.full((25, *sides, 3), 255, dtype=np.uint8) for sides in [(64, 64), size])
    content = segment(0, frames=first) + segment(25, frames=later, prepare=shape)
    for file in with_copy(content):
        with open_video(file) as video:
            white = video.frames_at([1.5], 64)[0].min(-1) > 127
        assert (white[:, 32].sum(), white[32].sum()) == shown
