"""Hangs and crashes in native code, and input past the limits."""

import io
import os
import shutil
import struct
import time
import zlib

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from datamodules import BadSample, ShardSet, StorageError, check, prepare
from datamodules.core import limits
from datamodules.media import probe
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.source import Source
from datamodules.workers import heartbeat
from datamodules.workers.parallel import Lost, ordered_map
from tests.datamodules.faults import crash, hang
from tests.datamodules.media.clips import FPS, encode, numbered_frames
from tests.datamodules.media.test_pictures import PIXELS, saved
from tests.datamodules.sources import write_table
from tests.processes import children

DEADLINE = 1.5


@settings(max_examples=8)
@given(items=st.lists(st.integers(0, 9), max_size=30), workers=st.integers(1, 3))
def test_results_keep_their_order_around_crashes(items, workers):
    results = list(ordered_map(lambda number: number or crash(), items, workers))
    assert results == [number or Lost(0, "its decoder crashed (Segmentation fault)") for number in items]


def test_a_process_that_dies_once_costs_no_item(tmp_path):
    def dies_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os._exit(1)
        return name

    assert list(ordered_map(dies_once, "ab", 1)) == ["a", "b"]


def test_long_work_and_slow_storage_are_not_hangs():
    class SlowFile(io.BytesIO):
        def read(self, count):
            time.sleep(1.5 * DEADLINE)
            return super().read(count)

    def work(kind):
        for _ in range(35 * (kind == "long")):
            time.sleep(DEADLINE / 20)
            heartbeat.beat()
        return Source(SlowFile(b"read")).read(4) if kind == "storage" else kind

    assert list(ordered_map(work, ["long", "storage"], 2, deadline=DEADLINE)) == ["long", b"read"]


def test_decoding_beats_for_every_frame():
    before = heartbeat._own.beats
    probe(io.BytesIO(encode(numbered_frames(20))), decode_all=True)
    assert heartbeat._own.beats >= before + 20 and not heartbeat._own.waits


def test_errors_come_out_as_they_are_and_end_the_workers():
    def fail(number):
        if number:
            hang()
        raise StorageError("gone")

    before = children(os.getpid())
    with pytest.raises(StorageError, match="gone"):
        list(ordered_map(fail, [0, 1], 2))
    assert set(children(os.getpid())) <= set(before)


@pytest.mark.parametrize("command", ["prepare", "extract", "check"])
def test_a_video_that_hangs_or_crashes_its_decoder_is_named_and_the_rest_go_on(tmp_path, monkeypatch, command):
    sides = {"first": 32, "hangs": 40, "middle": 32, "crashes": 48, "last": 32}
    for name, side in sides.items():
        (tmp_path / f"{name}.mp4").write_bytes(encode(numbered_frames(3, side, side), pts=[0, FPS, 3 * FPS]))
    table, shards = write_table(tmp_path / "table.csv", sides), tmp_path / "shards"
    prepare("table", table, tmp_path, shards, encoding=None, workers=0)

    measure, faults = VideoTrack._measure, {40: hang, 48: crash}
    monkeypatch.setattr(VideoTrack, "_measure", lambda track: faults.get(track.decoder.width, lambda: measure(track))())
    options, out = {"workers": 2, "decode_deadline": DEADLINE}, tmp_path / "out"
    if command == "prepare":
        report = prepare("table", table, tmp_path, out, **options)
    elif command == "extract":
        report = pipeline.extract(shards, "colours", out, batch_frames=4, **options)
    else:
        report = check(shards, **options)
    reasons = {problem.key: problem.reason for problem in (report.bad if command == "check" else report.left_out)}
    assert report.videos == 3 and reasons == {
        "hangs": "its decoder hung, and was killed after 1.5 s without a frame",
        "crashes": "its decoder crashed (Segmentation fault)",
    }
    assert command == "check" or [stored.key for stored in ShardSet(out)] == ["first", "middle", "last"]


def test_input_past_the_limits_is_refused_from_its_header(synthetic, tmp_path):
    png = bytearray(saved(PIXELS, "PNG"))
    png[16:24] = struct.pack(">II", 8200, 8200)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    gif = bytearray(encode(numbered_frames(2), "gif", "gif", pixels="rgb8"))
    gif[6:10] = struct.pack("<HH", 8200, 8200)
    long = encode(numbered_frames(2), "matroska", pts=[0, 25 * 3600 * FPS], options={"bf": "0"})
    files = {"wide.png": png, "tall.gif": gif, "long.mkv": long, "huge.mp4": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "huge.mp4", limits.MOST_MEMBER_BYTES + 1)
    shutil.copy(synthetic.parent / "clip0000.mp4", tmp_path / "good.mp4")
    table = write_table(tmp_path / "table.csv", [*files, "good.mp4"])
    report = prepare("table", table, tmp_path, tmp_path / "out", encoding=None, workers=0)
    assert report.videos == 1 and [
        problem.reason.partition(" is over the limit")[0] for problem in report.left_out
    ] == [
        "8200x8200 pixels",
        "8200x8200 pixels",
        "25.0 hours",
        "8,000,000,001 bytes",
    ]


def test_a_stream_that_grows_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MOST_PIXELS", 64 * 64)
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as output:
        stream = output.add_stream("mjpeg", rate=FPS, width=64, height=64, pix_fmt="yuvj420p")
        for number, side in enumerate([64] * 20 + [96]):
            packet = av.Packet(saved(numbered_frames(1, side, side)[0]))
            packet.stream, packet.pts, packet.dts, packet.is_keyframe = stream, number, number, True
            output.mux(packet)
    assert probe(file).width == 64
    with pytest.raises(BadSample, match="96x96 pixels is over the limit"):
        probe(file, decode_all=True)
