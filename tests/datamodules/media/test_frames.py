import functools
import importlib.util
import io
import multiprocessing
import subprocess
import sys
import tarfile
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.core.errors import BadSample, UserError
from datamodules.formats.common.videos import VIDEO_SUFFIXES
from datamodules.media import VideoInfo, open_video, probe
from datamodules.media.decoding.pyav_backend import RgbScaler
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.video import scaled_size
from tests.datamodules.media.clips import FPS, WatchedFile, encode, numbered_frames, numbers_in

COUNT = 60
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 7], COUNT - 1)]).tolist()
B_FRAMES = {"bf": "3", "b_strategy": "0", "sc_threshold": "0"}
KINDS = {
    "mp4": {"options": B_FRAMES},
    "mp4 with open groups": {"options": {**B_FRAMES, "x264-params": "open-gop=1"}},
    "mp4 with uneven times": {"options": B_FRAMES, "pts": UNEVEN},
    "mp4 that starts late": {"options": B_FRAMES, "pts": range(50, 50 + COUNT)},
    "mp4 with an edit list": {"options": B_FRAMES, "pts": range(-5, COUNT - 5)},
    "mp4 with intra refresh": {"options": {"bf": "0", "x264-params": "intra-refresh=1"}},
    "fragmented mp4": {"container": "ismv", "options": B_FRAMES},
    "hevc": {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"}},
    "mkv": {"container": "matroska", "options": B_FRAMES, "sound": "libopus"},
    "mkv with uneven times": {"container": "matroska", "options": B_FRAMES, "pts": UNEVEN},
    "webm": {"container": "webm", "codec": "libvpx-vp9", "options": {"deadline": "realtime", "cpu-used": "8"}},
    "av1": {"codec": "libsvtav1", "options": {"preset": "12", "svtav1-params": "lp=1"}},
    "mpeg-4 in mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg-4 in avi": {"container": "avi", "codec": "mpeg4", "options": {"bf": "2"}},
    "h.264 in avi": {"container": "avi", "options": B_FRAMES},
    "transport stream": {"container": "mpegts", "options": B_FRAMES},
    "flv": {"container": "flv", "options": B_FRAMES},
    "gif": {"container": "gif", "codec": "gif", "pixels": "rgb8", "pts": UNEVEN},
}
needs_decord = pytest.mark.skipif(not importlib.util.find_spec("decord"), reason="decord is not installed")
each_decoder = pytest.mark.parametrize("decoder", ["pyav", pytest.param("decord", marks=needs_decord)])


@functools.cache
def clip(kind):
    return encode(numbered_frames(COUNT), **KINDS[kind])


def numbers_on_screen(kind, times):
    pts = np.array(KINDS[kind].get("pts", range(COUNT)))
    first = np.argmax(pts >= 0)
    return (np.searchsorted(pts - pts[first], np.maximum(times, 0) * FPS + 1e-6, side="right") - 1).tolist()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(calls=st.lists(st.lists(st.integers(-5, 360), min_size=1, max_size=8), min_size=1, max_size=3))
def test_each_time_gives_the_frame_on_screen_whatever_came_before(kind, calls):
    half_frames = 360 if "pts" in KINDS[kind] else 130
    with open_video(io.BytesIO(clip(kind))) as video:
        for call in calls:
            times = np.fmod(call, half_frames) / (2 * FPS)
            assert numbers_in(video.frames_at(times, 32)) == numbers_on_screen(kind, times)


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_and_skipping_change_no_pixel(kind):
    times = np.arange(COUNT) / FPS
    with open_video(io.BytesIO(clip(kind))) as video:
        in_sequence = video.frames_at(times, 64)
        assert numbers_in(in_sequence) == numbers_on_screen(kind, times)
        for time, expected in zip(times[::-1], in_sequence[::-1], strict=True):
            np.testing.assert_array_equal(video.frames_at([time], 64)[0], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_duration_runs_from_the_first_frame_to_the_end_of_the_last(kind):
    pts = [tick for tick in KINDS[kind].get("pts", range(COUNT)) if tick >= 0]
    assert probe(io.BytesIO(clip(kind)), decode_all=True).duration == pytest.approx((pts[-1] + 1 - pts[0]) / FPS)


@needs_decord
@pytest.mark.parametrize("kind", KINDS)
def test_decord_gives_the_same_frames_or_refuses(kind):
    times = np.array([1.3, 0, 0.5, 0.5, 0.47, 2.2, 99])
    try:
        with open_video(io.BytesIO(clip(kind)), "decord") as video:
            assert numbers_in(video.frames_at(times, 32)) == numbers_on_screen(kind, times)
    except BadSample as refusal:
        assert "use the pyav decoder" in str(refusal)
        assert kind not in ("mp4", "mkv")


@each_decoder
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_rotated_video_comes_out_upright(decoder, degrees):
    stored = np.zeros((2, 32, 64, 3), dtype=np.uint8)
    stored[:, :16, :16] = 255
    upright = np.rot90(stored[0], degrees // 90)
    content = encode(stored, prepare=lambda stream: stream.set_display_rotation(degrees))
    with open_video(io.BytesIO(content), decoder) as video:
        assert (video.info.height, video.info.width) == upright.shape[:2]
        np.testing.assert_allclose(video.frames_at([0], 32, (0, 0))[0], upright[:32, :32], atol=30)
        np.testing.assert_allclose(video.frames_at([0], 32, (1, 1))[0], upright[-32:, -32:], atol=30)


@each_decoder
@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_leaves_the_times_of_uneven_reordered_frames(decoder, degrees):
    stored = np.ascontiguousarray(np.rot90(numbered_frames(COUNT), -degrees // 90, axes=(1, 2)))
    kind, times = "mp4 with uneven times", np.arange(0, 6, 0.13)
    content = encode(stored, prepare=lambda stream: stream.set_display_rotation(degrees), **KINDS[kind])
    with open_video(io.BytesIO(content), decoder) as video:
        assert numbers_in(video.frames_at(times, 32)) == numbers_on_screen(kind, times)


@each_decoder
@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(0, True), (90, True), (180, True), (-90, True), (88, False)])
def test_mirrored_or_nearly_turned_video_comes_out_as_displayed(decoder, container, degrees, mirrored):
    stored = np.zeros((2, 32, 32, 3), dtype=np.uint8)
    stored[:, :16, :8] = 255
    content = encode(stored, container, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    displayed = np.rot90(stored[0], round(degrees / 90))[:, :: -1 if mirrored else 1]
    with open_video(io.BytesIO(content), decoder) as video:
        np.testing.assert_allclose(video.frames_at([0], 32)[0], displayed, atol=30)


@each_decoder
def test_a_rotate_tag_without_a_display_matrix_turns_nothing(decoder):
    stored = np.zeros((2, 32, 32, 3), dtype=np.uint8)
    stored[:, :16, :8] = 255
    content = encode(stored, "matroska", prepare=lambda stream: stream.metadata.update(rotate="90"))
    with open_video(io.BytesIO(content), decoder) as video:
        np.testing.assert_allclose(video.frames_at([0], 32)[0], stored[0], atol=30)


def test_wide_pixels_widen_the_picture():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert probe(io.BytesIO(encode(numbered_frames(5), prepare=widen))) == VideoInfo(0.2, FPS, 96, 64, False)


@each_decoder
def test_downscaling_averages_fine_detail(decoder):
    stripes = np.zeros((1, 192, 192, 3), dtype=np.uint8)
    stripes[:, :, ::3] = 255
    with open_video(io.BytesIO(encode(stripes, options={"crf": "1"})), decoder) as video:
        np.testing.assert_allclose(video.frames_at([0], 32)[0, :, 1:-1], 85, atol=6)


@settings(max_examples=25)
@given(size=st.integers(1, 230), crop=st.sampled_from([(0, 0), (1, 1)]))
def test_colour_fills_the_whole_square_at_any_size(size, crop):
    colour = np.array([200, 90, 40], dtype=np.uint8)
    with open_video(io.BytesIO(encode(np.tile(colour, (1, 48, 86, 1)))), "pyav") as video:
        np.testing.assert_allclose(video.frames_at([0], size, crop), np.tile(colour, (1, size, size, 1)), atol=5)


def test_a_few_seconds_of_a_long_video_read_a_small_part_of_it():
    frames = np.random.default_rng(0).integers(0, 256, (2100, 32, 32, 3), dtype=np.uint8)
    content = encode(frames, options={"preset": "ultrafast", "crf": "1"}, pts=range(0, 10500, 5))
    file = WatchedFile(content)
    with open_video(file) as video:
        assert video.info.duration == pytest.approx(420, abs=0.2)
        video.frames_at(np.linspace(200, 203, 8), 32)
    assert file.bytes_read < len(content) / 10


@each_decoder
def test_an_open_video_works_in_a_forked_child(decoder):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with open_video(io.BytesIO(clip("mp4")), decoder) as video:
        video.frames_at([2], 32)
        child = context.Process(target=lambda: results.put(numbers_in(video.frames_at([1], 32))), daemon=True)
        child.start()
        assert results.get(timeout=60) == [FPS]
        child.join()


def test_mistakes_in_a_call_are_not_bad_samples():
    with pytest.raises(UserError, match="pyav, decord"):
        open_video(io.BytesIO(clip("mp4")), "opencv")
    with open_video(io.BytesIO(clip("mp4"))) as video:
        assert video.frames_at([], 8).shape == (0, 8, 8, 3)
        for arguments in (([np.nan], 8), ([[0]], 8), ([0], 0), ([0], 8, (0, 2))):
            with pytest.raises(ValueError):
                video.frames_at(*arguments)


def test_importing_the_package_loads_no_decoder(pytestconfig):
    code = "import sys, datamodules.media; print(sorted({'av', 'decord'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True) == "[]\n"


REAL_FRAME_COUNTS = {
    "msrvtt/video7010.mp4": 270,
    "msrvtt/video7011.mp4": 390,
    "msrvtt/video7012.mp4": 336,
    "msrvtt/video7013.mp4": 420,
    "msrvtt/video7015.mp4": 330,
    "msvd/original/WTf5EgVY5uU_124_128.avi": 120,
    "msvd/original/j2Dhf-xFUxU_13_20.avi": 106,
    "ucf101/v_ApplyEyeMakeup_g01_c01.avi": 164,
    "ucf101/v_BaseballPitch_g01_c01.avi": 107,
    "ucf101/v_SoccerJuggling_g23_c01.avi": 240,
    "hmdb51/RATRACE_wave_f_nm_np1_fr_goo_37.avi": 72,
    "hmdb51/hmdb51_Turnk_r_Pippi_Michel_cartwheel_f_cm_np2_le_med_6.avi": 83,
    "kinetics/SOX5yA1l24A.mp4": 332,
    "misc/flipping_a_pancake.mkv": 310,
    "misc/video_90.mov": 3,
    "misc/unordered.mov": 4,
    "misc/transition_3.gif": 34,
}


@pytest.mark.parametrize(("name", "count"), REAL_FRAME_COUNTS.items())
def test_real_video_equals_a_plain_sequential_decode(shared, name, count):
    path = shared / "data" / "videos" / name
    numbers = [0, 1, 2, count // 3, count // 2, count // 2 + 1, count - 2, count - 1]
    with av.open(path, metadata_errors="ignore") as container:
        decoded = list(container.decode(video=0))
    with path.open("rb") as file, open_video(file) as video:
        assert round(video.info.duration * video.info.fps) == len(decoded) == count
        frames = video.frames_at(np.array(numbers) / video.info.fps, 64)
        np.testing.assert_array_equal(frames, expected_pixels([decoded[number] for number in numbers], video.info, 64))


def test_every_real_video_decodes_with_its_frames_in_order(shared):
    folder = shared / "data"
    paths = [path for path in (folder / "videos").rglob("*") if path.suffix in VIDEO_SUFFIXES]
    assert len(paths) == len(REAL_FRAME_COUNTS) + 89
    counts = {}
    for path in [*paths, folder / "subtitles" / "manifesto.mp4"]:
        if path.parent.name in ("clips", "subtitles"):  # The others are compared pixel by pixel above.
            with path.open("rb") as file, closing(VideoTrack(file)) as track:
                ticks = [frame.pts for frame in track.all_frames()]
            assert ticks == sorted(set(ticks))
            counts[path.parent.name] = counts.get(path.parent.name, 0) + len(ticks)
    assert counts == {"clips": 6989, "subtitles": 2202}


@pytest.mark.acceptance
def test_every_archived_real_video_decodes(shared):
    counts = {}
    for split in ("train", "validate", "test"):
        with tarfile.open(shared / "data" / "videos" / "msrvtt_keyframes" / f"{split}.tar.gz") as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                with open_video(io.BytesIO(archive.extractfile(member).read())) as video:
                    frames = video.frames_at(np.arange(round(video.info.duration * video.info.fps)), 8)
                counts[split] = counts.get(split, 0) + len(frames)
    assert counts == {"train": 9736, "validate": 758, "test": 1456}


def expected_pixels(frames, info, size):
    turns = frames[0].rotation // 90
    width, height = scaled_size(info, size)
    stored = (height, width) if turns % 2 else (width, height)
    left, top = (width - size) // 2, (height - size) // 2
    return [np.rot90(RgbScaler()(each, *stored), turns)[top:, left:][:size, :size] for each in frames]
