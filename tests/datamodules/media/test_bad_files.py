import io
import os
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.errors import BadSample, StorageError
from datamodules.media import DECODERS, Encoding, open_video, probe, read_audio, transcode
from tests.datamodules.media.clips import (
    FPS,
    WatchedFile,
    encode,
    numbered_frames,
    numbers_in,
    packet_spans,
    with_index_first,
)

TIMES = np.arange(60) / FPS


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    frames = numbered_frames(60)
    return {
        "mp4": with_index_first(encode(frames), tmp_path_factory.mktemp("clips") / "clip.mp4"),
        "mp4 with its index last": encode(frames, sound="aac"),
        "mkv": encode(frames, "matroska", sound="libopus"),
        "avi": encode(frames, "avi", "mpeg4"),
        "flv": encode(frames, "flv"),
        "gif": encode(frames, "gif", "gif", pixels="rgb8"),
    }


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", bytes(5000), b"\xff\xd8\xff\xe0" + bytes(99)])
def test_what_is_not_a_video_is_a_bad_sample(decoder, content):
    with pytest.raises(BadSample):
        open_video(io.BytesIO(content), decoder)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("kept", [0.3, 0.6, 0.9])
def test_truncated_file_is_refused_on_opening(clips, decoder, kept):
    for content in clips.values():
        with pytest.raises(BadSample):
            open_video(io.BytesIO(content[: int(kept * len(content))]), decoder)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi"])
def test_download_that_ends_in_zeros_does_not_repeat_its_last_good_frame(clips, kind, decoder):
    cut, _ = packet_spans(clips[kind])[30]
    content = clips[kind][:cut].ljust(len(clips[kind]), b"\0")
    with pytest.raises(BadSample), open_video(io.BytesIO(content), decoder) as video:
        video.frames_at([99], 32)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "avi"])
def test_hole_in_the_middle_is_not_papered_over(clips, kind):
    spans = packet_spans(clips[kind])
    start, end = spans[20][0] - 8 * (kind == "avi"), spans[30][0]
    content = clips[kind][:start] + bytes(end - start) + clips[kind][end:]
    with pytest.raises(BadSample), open_video(io.BytesIO(content)) as video:
        video.frames_at([22 / FPS], 32)


def test_damage_raises_where_it_is_and_leaves_the_rest_readable(clips, tmp_path):
    content = bytearray(clips["mp4"])
    position, size = packet_spans(clips["mp4"])[24]
    content[position + size // 2 : position + size] = bytes(size - size // 2)
    with open_video(io.BytesIO(content)) as video:
        with pytest.raises(BadSample, match="corrupt"):
            video.frames_at([30 / FPS], 32)
        assert numbers_in(video.frames_at([5 / FPS, 50 / FPS], 32)) == [5, 50]
    with pytest.raises(BadSample):
        probe(io.BytesIO(content), decode_all=True)
    (tmp_path / "source.mp4").write_bytes(content)
    with pytest.raises(BadSample):
        transcode(tmp_path / "source.mp4", tmp_path / "target.mp4", Encoding())
    assert not (tmp_path / "target.mp4").exists()


def test_decord_is_not_given_an_index_that_points_outside_the_file(clips):
    content = bytearray(clips["mp4 with its index last"])
    second_audio_offset = content.rindex(b"stco") + 16
    content[second_audio_offset] = 0x70
    with pytest.raises(BadSample, match="outside the file"):
        open_video(io.BytesIO(content), "decord")


@given(data=st.data())
def test_random_damage_raises_nothing_but_bad_sample(clips, data):
    content = bytearray(clips[data.draw(st.sampled_from(list(clips)))])
    for position, value in data.draw(st.dictionaries(st.integers(-2000, 2000), st.integers(0, 255))).items():
        content[position] = value
    try:
        with open_video(io.BytesIO(content)) as video:
            assert video.frames_at(TIMES[::7], 16).shape == (9, 16, 16, 3)
        read_audio(io.BytesIO(content), 1, 2, 8000)
    except BadSample as error:
        assert str(error)


@pytest.mark.parametrize("failure", [StorageError("gone"), OSError("reset"), EOFError(), KeyboardInterrupt()])
@pytest.mark.parametrize("kind", ["mp4 with its index last", "mkv", "avi", "gif"])
def test_failure_of_the_file_itself_comes_out_unchanged(clips, kind, failure):
    def read(file):
        with open_video(file) as video:
            video.frames_at([0.1, 2], 16)
        read_audio(file, 1, 1.1, 8000)

    read(healthy := WatchedFile(clips[kind]))
    for call in range(1, healthy.calls + 1):
        with pytest.raises(type(failure)) as raised:
            read(WatchedFile(clips[kind], call, failure))
        assert raised.value is failure


def test_video_is_usable_after_its_file_failed_once():
    file = WatchedFile(encode(numbered_frames(200, 128, 128), options={"crf": "1", "preset": "ultrafast"}))
    with open_video(file) as video:
        file.fail_at, file.failure = file.calls + 2, StorageError("gone")
        with pytest.raises(StorageError):
            video.frames_at([7], 32)
        assert numbers_in(video.frames_at([7], 32)) == [7 * FPS]


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile other.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_is_refused_without_opening_what_it_names(tmp_path, monkeypatch, name, script):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("other.ts")  # opening it would block
    (tmp_path / name).write_text(script)
    readers = [probe, lambda file: open_video(file, "decord"), lambda file: read_audio(file, 0, 1, 8000)]
    for read in readers:
        with (tmp_path / name).open("rb") as file, pytest.raises(BadSample):
            read(file)
    with pytest.raises(BadSample):
        transcode(tmp_path / name, tmp_path / "target.mp4", Encoding())


def test_pictures_named_as_videos_are_told_apart(shared):
    with tarfile.open(shared / "data" / "shards" / "video2dataset_return_all_test.tar") as shard:
        for key in ("000000014", "000000025", "000000356"):
            member = next(member for member in shard if member.name.endswith(f"{key}.mp4"))
            with pytest.raises(BadSample, match="still picture"):
                probe(shard.extractfile(member))
