import io
import resource
from fractions import Fraction

import av
import numpy as np
import pytest

from datamodules.core.errors import BadSample, UserError
from datamodules.media import Encoding, VideoInfo, open_video, probe, read_audio, transcode, write_video
from tests.datamodules.media.clips import FPS, TONE_SECONDS, encode, numbered_frames, numbers_in, onset_seconds


@pytest.fixture
def convert(tmp_path):
    def run(content, **settings):
        (tmp_path / "source").write_bytes(content)
        info = transcode(tmp_path / "source", tmp_path / "a:b.mp4", Encoding(**settings))
        return info, (tmp_path / "a:b.mp4").read_bytes()

    return run


def frames_of(content, times, size=32):
    with open_video(io.BytesIO(content)) as video:
        return video.frames_at(times, size)


@pytest.mark.parametrize("kind", [{}, {"container": "avi"}, {"pts": range(20, 120)}])
def test_transcoding_keeps_picture_and_sound_at_their_times(convert, kind):
    info, result = convert(encode(numbered_frames(100), sound="pcm_s16le", **kind), short_side=48)
    late = kind.get("pts", [0])[0] / FPS  # The first frame stays up while only the sound has started.
    assert info == VideoInfo(4.0 + late, pytest.approx(40 / (4 + late)), 48, 48, has_audio=True)
    assert numbers_in(frames_of(result, late + np.arange(40) / 10)) == [number * FPS // 10 for number in range(40)]
    onset = onset_seconds(read_audio(io.BytesIO(result), 0, 2, 16000), 16000)
    assert onset == pytest.approx(late + TONE_SECONDS, abs=0.003)


def test_result_is_laid_out_for_fast_reads_and_is_reproducible(convert):
    source = encode(numbered_frames(100), sound="aac")
    _, result = convert(source)
    assert result == convert(source)[1]
    assert result.index(b"moov") < result.index(b"mdat")
    with av.open(io.BytesIO(result)) as container:
        assert container.streams.audio[0].layout.name == "mono"
        assert not container.streams.video[0].codec_context.has_b_frames
        assert [number for number, frame in enumerate(container.decode(video=0)) if frame.key_frame] == [
            *range(0, 40, 5)
        ]
    assert not convert(source, audio=False)[0].has_audio


def test_small_slow_clip_keeps_its_frames_and_size(convert, tmp_path):
    write_video(tmp_path / "slow.mp4", numbered_frames(4, 72, 96), fps=1)
    info, result = convert((tmp_path / "slow.mp4").read_bytes())
    assert info == VideoInfo(4.0, 1.0, 96, 72, has_audio=False)
    with av.open(io.BytesIO(result)) as container:
        assert [frame.time for frame in container.decode(video=0)] == [0, 1, 2, 3]


def test_uneven_frame_times_survive(convert):
    source = encode(numbered_frames(5), pts=[0, 1, 2, 40, 75], options={"bf": "0"})
    times = np.arange(76) / FPS
    assert numbers_in(frames_of(convert(source)[1], times)) == numbers_in(frames_of(source, times))


def test_rotation_and_pixel_shape_are_applied(convert):
    def tilt(stream):
        stream.set_display_rotation(-90)
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    source = encode(numbered_frames(50), prepare=tilt)
    info, result = convert(source)
    assert (info.width, info.height) == (64, 128)
    assert np.abs(frames_of(result, [1]).astype(int) - frames_of(source, [1])).mean() < 12


@pytest.mark.parametrize(
    "kind",
    [
        {"pixels": "yuv444p"},
        {"container": "avi", "codec": "mjpeg", "pixels": "yuvj444p"},
        {"container": "mov", "codec": "png", "pixels": "rgb24"},
    ],
)
def test_odd_sizes_and_other_pixel_formats_keep_their_colour(convert, kind):
    frames = np.tile(np.array([220, 60, 30], dtype=np.uint8), (5, 33, 51, 1))
    info, result = convert(encode(frames, **kind))
    assert (info.width, info.height) == (50, 32)
    np.testing.assert_allclose(frames_of(result, [0])[0], frames[0, :32, :32], atol=6)


def test_missing_source_is_a_bad_sample(tmp_path):
    with pytest.raises(BadSample, match="No such file"):
        transcode(tmp_path / "missing.mp4", tmp_path / "target.mp4", Encoding())


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_full_disk_is_an_os_error_and_leaves_no_file(convert, tmp_path, kept):
    _, result = convert(encode(numbered_frames(100)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(kept * len(result)), limits[1]))
    try:
        with pytest.raises(OSError):
            transcode(tmp_path / "source", tmp_path / "target.mp4", Encoding())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "target.mp4").exists()


@pytest.mark.parametrize("settings", [{"short_side": 0}, {"fps": 0}, {"crf": 60}])
def test_impossible_encoding_is_refused(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        Encoding(**settings)


@pytest.mark.parametrize(("side", "fps", "sample_rate"), [(64, 8, 16000), (65, 30000 / 1001, 10000)])
def test_written_video_reads_back(tmp_path, side, fps, sample_rate):
    frames = numbered_frames(30, side, side)
    tone = (0.5 * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)).astype(np.float32)
    write_video(tmp_path / "clip.mp4", frames, fps, tone, sample_rate)
    content = (tmp_path / "clip.mp4").read_bytes()
    assert probe(io.BytesIO(content)) == VideoInfo(pytest.approx(30 / fps), pytest.approx(fps), side, side, True)
    assert np.abs(frames_of(content, np.arange(30) / fps, side).astype(int) - frames).mean() < 4
    assert np.corrcoef(read_audio(io.BytesIO(content), 0, 1, sample_rate), tone)[0, 1] > 0.98
