import io
import wave

import numpy as np
import pytest

from datamodules.media import read_audio
from tests.datamodules.media.clips import TONE_SECONDS, encode, numbered_frames, onset_seconds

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
    for start in (-0.5, 0, 0.9):
        samples = read_audio(file, start, 1.5, RATE)
        assert (samples.dtype, samples.shape) == (np.float32, (round((1.5 - start) * RATE),))
        assert start + onset_seconds(samples, RATE) == pytest.approx(TONE_SECONDS, abs=0.003)
        assert samples[-4000:].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.05)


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
