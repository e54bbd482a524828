import numpy as np
import pytest

from datamodules.media import open_video, read_audio
from launch.subcommands.demo_clips import COLOURS, DIRECTIONS, SAMPLE_RATE, shuffled_scenes
from tests.support import cli


def test_a_synthetic_clip_shows_and_sounds_as_its_caption_says(synthetic):
    for number, scene in enumerate(shuffled_scenes(0)[:6]):
        with (synthetic.parent / f"clip{number:04d}.mp4").open("rb") as file:
            with open_video(file) as video:
                frames = video.frames_at([1, 2], 64).astype(int)
            audio = read_audio(file, 1, 2, SAMPLE_RATE)
        first, last = (
            np.argwhere(np.abs(frame - COLOURS[scene.colour]).max(-1) < 40).mean(0)[::-1] for frame in frames
        )
        assert tuple(np.sign(((last - first) / 8).round())) == DIRECTIONS[scene.direction]
        pitch = np.abs(np.fft.rfft(audio)).argmax()
        assert pitch == pytest.approx(220 * 2 ** (list(COLOURS).index(scene.colour) / 4), abs=2)


@pytest.mark.slow
def test_a_short_demo_runs_offline_and_beats_chance(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, output, errors = cli(capfd, "demo", "--out", tmp_path, "--steps", 50)
    assert status == 0, errors
    model, chance = ([float(score) for score in line.split()[1:]] for line in output.splitlines()[2:4])
    assert chance == [1, 5, 10, 50.5] and model[2] >= 3 * chance[2]
