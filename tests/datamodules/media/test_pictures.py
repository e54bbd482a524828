import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from datamodules import ShardSet, check, prepare
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.core.errors import BadSample
from datamodules.media import DECODERS, Encoding, open_video, probe, read_audio
from tests.datamodules.media.clips import encode

# 80 wide and 40 high: red on the left and blue on the right.
PIXELS = np.repeat(np.array([[[200, 0, 0], [0, 0, 200]]], dtype=np.uint8), 40, 0).repeat(40, 1)
NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def whole(content, size=80):
    with open_video(io.BytesIO(content)) as video:
        return video.letterboxed_at([0], size)[0].astype(int)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "PPM"])
def test_a_picture_is_a_silent_video_of_one_frame(format, decoder):
    file = io.BytesIO(saved(PIXELS, format))
    with open_video(file, decoder) as video:
        assert (video.info.width, video.info.height, video.info.duration * video.info.fps) == (80, 40, 1)
        left, right = (video.frames_at([9, 0], 20, crop=(x, 0)) for x in (0, 1))
    np.testing.assert_allclose([left[:, 10, 10], right[:, 10, 10]], [[[200, 0, 0]] * 2, [[0, 0, 200]] * 2], atol=6)
    assert read_audio(file, 0, 1, 8000) is None


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_letterbox_keeps_the_whole_frame_and_pads_with_black(decoder):
    for turn in (lambda pixels: pixels, lambda pixels: pixels.swapaxes(0, 1)):
        for content in (encode(np.stack([turn(PIXELS)] * 3)), saved(turn(PIXELS))):
            with open_video(io.BytesIO(content), decoder) as video:
                frame = turn(video.letterboxed_at([0], 30)[0])
            np.testing.assert_allclose(frame[[0, 14], [1, 28]], [[200, 0, 0], [0, 0, 200]], atol=12)
            assert frame.shape == (30, 30, 3) and not frame[15:].any()


def test_pictures_are_turned_upright_and_into_rgb():
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown a quarter turn clockwise.
    np.testing.assert_allclose(whole(saved(PIXELS, exif=exif))[[5, 75], 5], [[200, 0, 0], [0, 0, 200]], atol=6)
    np.testing.assert_allclose(whole(saved(Image.fromarray(PIXELS).convert("CMYK")))[5, 5], [200, 0, 0], atol=6)
    assert (whole(saved(np.full((8, 8), 100 * 256, dtype=np.uint16), "PNG")) == 100).all()
    assert (whole(saved(np.zeros((8, 8, 4), dtype=np.uint8), "PNG")) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_picture_that_is_cut_short_or_ends_in_zeros_is_refused(format):
    content = saved(NOISE, format, comment=b"a thumbnail ends with \xff\xd9")
    cut = content[: len(content) // 2]
    for damaged in (cut, cut.ljust(9 * len(content), b"\0")):
        with pytest.raises(BadSample):
            open_video(io.BytesIO(damaged))


@given(
    format=st.sampled_from(["JPEG", "PNG", "WEBP", "BMP", "PPM"]),
    damage=st.dictionaries(st.integers(-300, 700), st.integers(0, 255)),
)
def test_random_damage_raises_nothing_but_bad_sample(format, damage):
    content = bytearray(saved(NOISE, format))
    for position, value in damage.items():
        content[position] = value
    try:
        assert whole(content, 16).shape == (16, 16, 3)
    except BadSample as error:
        assert str(error)


@pytest.mark.parametrize("encoding", [Encoding(short_side=40), None])
def test_prepare_stores_pictures_beside_videos_and_refuses_either_named_as_the_other(tmp_path, encoding):
    video = encode(np.stack([PIXELS] * 30))
    good = {"small.JPG": saved(PIXELS), "large.jpeg": saved(NOISE), "drawing.png": saved(PIXELS, "PNG"), "v.mp4": video}
    files = good | {"cover.mp4": saved(PIXELS), "film.jpg": video, "cut.jpg": saved(NOISE)[:900]}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "table.csv").write_text("video,caption\n" + "".join(f"{name},something\n" for name in files))
    report = prepare("table", tmp_path / "table.csv", tmp_path, tmp_path / "out", encoding=encoding, workers=0)
    reasons = {problem.key: problem.reason for problem in report.left_out}
    assert reasons.keys() == {"cover", "film", "cut"} and "still picture" in reasons["cover"]

    stored = {record.key: record for record in ShardSet(tmp_path / "out")}
    members = {"small": "jpg", "large": "jpg", "drawing": "jpg" if encoding else "png", "v": "mp4"}
    assert {key: set(record.members) for key, record in stored.items()} == {k: {"json", m} for k, m in members.items()}
    assert stored["small"].video_file().read() == good["small.JPG"]
    assert probe(stored["large"].video_file(), picture=True).width == (40 if encoding else 64)
    (clip,) = FrameReader(RowGrid(8, 64), 16, 2).read(stored["drawing"], [(0, 5)], None)
    assert clip.shape == (1, 2, 16, 16, 3)
    assert (check(tmp_path / "out", workers=0).videos, check(tmp_path / "out", workers=0).bad) == (4, [])

    with open(stored["large"].tar.location, "r+b") as tar:  # noqa: PTH123
        tar.seek(sum(stored["large"].members["jpg"]) - 200)
        tar.write(bytes(200))
    assert [problem.key for problem in check(tmp_path / "out", workers=0).bad] == ["large"]
