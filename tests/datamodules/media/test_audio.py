import io
import wave

import av
import numpy as np
import pytest

from datamodules import ShardSet, check, prepare
from datamodules.media import Encoding, open_video, read_audio, transcode
from tests.datamodules.media.clips import FPS, TONE_SECONDS, encode, numbered_frames, onset_seconds
from tests.datamodules.media.test_frames import B_FRAMES, each_decoder
from tests.datamodules.sources import write_table

RATE = 16000


@pytest.mark.parametrize(
    "kind",
    [
        {"sound": "aac"},
        {"sound": "aac", "pts": range(20, 70)},
        {"sound": "libopus", "container": "matroska"},
        {"sound": "pcm_s16le", "container": "avi"},
        {"sound": "aac", "container": "mpegts"},
    ],
)
def test_sound_is_on_the_videos_timeline_at_its_own_level(kind):
    file = io.BytesIO(encode(numbered_frames(50), **kind))
    tone = TONE_SECONDS + kind.get("pts", [0])[0] / FPS  # The sound starts at 0, even if the picture is late.
    for start in (-0.5, 0, tone - 0.1):
        samples = read_audio(file, start, tone + 0.5, RATE)
        assert (samples.dtype, samples.shape) == (np.float32, (round((tone + 0.5 - start) * RATE),))
        assert start + onset_seconds(samples, RATE) == pytest.approx(tone, abs=0.003)
        assert samples[-4000:].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.05)


@each_decoder
@pytest.mark.parametrize(
    "kind",
    [
        {"sound": "aac"},
        {"sound": "aac", "pts": range(20, 70)},
        {"sound": "aac", "pts": [*range(0, 20, 2), *range(20, 60)]},
        {"sound": "libopus", "container": "matroska"},
    ],
)
def test_a_flash_and_a_beep_line_up_within_a_frame_before_and_after_preparing(tmp_path, kind, decoder):
    pts = np.array(kind.get("pts", range(50)))
    frames = np.zeros((50, 32, 32, 3), dtype=np.uint8)
    frames[pts - pts[0] >= TONE_SECONDS * FPS] = 255
    (tmp_path / "source").write_bytes(encode(frames, options=B_FRAMES, **kind))
    transcode(tmp_path / "source", tmp_path / "prepared", Encoding())
    times = np.arange(200) / 100
    for name in ("source", "prepared"):
        with (tmp_path / name).open("rb") as file, open_video(file, decoder) as video:
            flash = times[np.argmax(video.frames_at(times, 32).mean((1, 2, 3)) > 127)]
            beep = onset_seconds(read_audio(file, 0, 2, RATE), RATE)
        assert abs(flash - beep) < 1 / FPS and beep == pytest.approx(TONE_SECONDS + pts[0] / FPS, abs=0.01)


def test_times_past_the_end_are_silent():
    file = io.BytesIO(encode(numbered_frames(50), sound="aac"))
    samples = read_audio(file, 1.5, 3.5, RATE)
    assert len(samples) == 2 * RATE
    assert samples[:4000].any() and not samples[RATE:].any()
    np.testing.assert_array_equal(read_audio(file, 50, 51, RATE), np.zeros(RATE))


def test_silent_video_has_no_audio():
    assert read_audio(io.BytesIO(encode(numbered_frames(5))), 0, 1, RATE) is None


def test_file_without_video_is_read_from_its_first_sample():
    ramp = np.arange(RATE, dtype=np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, RATE, 0, "NONE", ""))
        output.writeframes(ramp.tobytes())
    np.testing.assert_array_equal(read_audio(file, 0.5, 0.75, RATE) * 2**15, ramp[8000:12000])


@pytest.mark.parametrize("name", ["kinetics/SOX5yA1l24A.mp4", "ucf101/v_ApplyEyeMakeup_g01_c01.avi"])
def test_real_excerpt_matches_the_same_span_of_the_whole(shared, name):
    with (shared / "data" / "videos" / name).open("rb") as file:
        whole, excerpt = read_audio(file, 0, 5, RATE), read_audio(file, 3, 4, RATE)
    assert np.corrcoef(whole[3 * RATE : 4 * RATE], excerpt)[0, 1] > 0.9


@pytest.mark.parametrize("encoding", [Encoding(), None])
def test_sound_files_are_stored_as_they_are_and_read_as_sound(tmp_path, encoding):
    tone = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)
    codecs = {"a.WAV": "pcm_s16le", "b.flac": "flac", "c.mp3": "libmp3lame", "d.m4a": "aac", "e.ogg": "libopus"}
    for name, codec in codecs.items():
        with av.open(tmp_path / name, "w") as output:
            stream = output.add_stream(codec, rate=RATE, layout="mono")
            frame = av.AudioFrame.from_ndarray(tone[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = RATE, 0
            output.mux(stream.encode(frame) + stream.encode(None))
    bad = {"cut.wav": (tmp_path / "a.WAV").read_bytes()[:9000], "page.wav": b"<html>"}
    bad["soundtrack.mp4"] = (tmp_path / "d.m4a").read_bytes()
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    table = write_table(tmp_path / "table.csv", [*codecs, *bad])
    report = prepare("table", table, tmp_path, tmp_path / "out", encoding=encoding, workers=0)
    reasons = {problem.key: problem.reason for problem in report.left_out}
    assert reasons.keys() == {"cut", "page", "soundtrack"} and "truncated" in reasons["cut"]

    shards = ShardSet(tmp_path / "out")
    for stored, name in zip(shards, codecs, strict=True):
        assert stored.video_file().read() == (tmp_path / name).read_bytes()
        assert stored.record.duration == pytest.approx(2, abs=0.07)
        assert np.corrcoef(read_audio(stored.video_file(), 1, 1.5, RATE), tone[: RATE // 2])[0, 1] > 0.95
    assert shards.video is None and check(tmp_path / "out", workers=0).videos == 5
    with open(shards[0].tar.location, "r+b") as tar:  # noqa: PTH123
        tar.seek(shards[0].members["wav"][0])
        tar.write(bytes(44))
    assert [problem.key for problem in check(tmp_path / "out", workers=0).bad] == ["a"]
