import pickle
import re
import shlex

import numpy as np
import pytest

import pipeline
from datamodules import BadSample, Caption, Record, ShardSet, UserError, check
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from launch.arguments import build_parser
from launch.subcommands.demo_clips import shuffled_scenes
from pipeline.streams.colour_regions import find_colour_regions
from pipeline.streams.regions import open_regions
from pipeline.streams.texts import open_texts
from tests.support import cli

SYNTHETIC = Extractor("synthetic", "none", 2, kind="regions", classes=3, class_names=("background", "dog", "apple"))


def sampled_regions():
    """Four rows of three slots, of which row 1 fills one. A feature is its row and slot."""
    table = np.zeros((4, 3, 10))
    table[..., :2] = np.stack(np.indices((4, 3)), -1)
    table[:, :, 2:] = [
        [0, 0.25, 0.25, 0.75, 0.125, 0.1, 0.8, 0.1],
        [0.8, 0.8, 0.9, 0.9, 0.01, 0.1, 0.2, 0.7],
        [0, 0, 1, 1, 1, 0.6, 0.3, 0.1],
    ]
    table[1, 1:] = 0
    return table


def write_stream(folder, extension, content, extractor=SYNTHETIC):
    folder.mkdir()
    entry = write_shard(
        folder / "shard-000000.tar", [(Record("v", (Caption("a"),), duration=4.2), {extension: content})]
    )
    Manifest([entry], streams={"synthetic": extractor}).write(folder)
    return ShardSet(folder)


def test_rows_of_the_span_take_turns_to_give_their_best_regions(tmp_path):
    shards = write_stream(tmp_path / "shards", "synthetic.npy", encode_features(sampled_regions()))
    reader = pickle.loads(pickle.dumps(open_regions(shards, "auto")))
    assert reader.extractor == SYNTHETIC
    assert reader.read(shards[0], (0, 2.5), 5).features.tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [2, 1]]
    assert reader.read(shards[0], (0, 4.2), 2).features.tolist() == [[1, 0], [3, 0]]
    only = reader.read(shards[0], (1.1, 1.2), 9)
    assert only.boxes.tolist() == [[0, 0.25, 0.25, 0.75, 0.125]] and {part.dtype.name for part in only} == {"float32"}
    assert only.classes.sum() == pytest.approx(1, abs=1e-6) and only.classes[0] == pytest.approx([0.1, 0.8, 0.1], 1e-3)


def test_dense_captions_are_worded_from_stored_detections_without_video(tmp_path):
    write_stream(tmp_path / "regions", "synthetic.npy", encode_features(sampled_regions()))
    pipeline.extract(tmp_path / "regions", "detections", tmp_path / "out")
    shards = ShardSet(tmp_path / "out")
    reader = open_texts(shards, "dense_captions", "auto")
    dog, apple = "a dog on the left", "a small apple at the bottom right"
    assert reader.read(shards[0], (1, 2)) == reader.read(shards[0], (1.5, 1.5)) == [Caption(dog, 1, 2)]
    assert reader.read(shards[0], (4.1, 4.2)) == [Caption(dog, 3, 4.2), Caption(apple, 3, 4.2)]
    pipeline.extract(tmp_path / "out", "detections", tmp_path / "fewer", from_stream="synthetic", regions=1)
    assert {text.text for text in ShardSet(tmp_path / "fewer")[0].texts("detections")} == {dog}


@pytest.mark.parametrize(
    ("where", "value", "reason"),
    [
        ((0, 0, 4), 1.5, "inside the frame"),
        ((0, 1, 4), 0.1, "inside the frame"),
        ((2, 1, 9), 0.1, "sum to one"),
        ((1, 0), 0, "holds no region"),
        ((3, 0, 0), np.inf, "not finite"),
    ],
)
def test_check_names_damaged_regions(tmp_path, where, value, reason):
    table = sampled_regions()
    table[where] = value
    write_stream(tmp_path / "shards", "synthetic.npy", encode_features(table))
    assert reason in check(tmp_path / "shards", workers=0).bad[0].reason


def test_regions_of_another_shape_are_a_bad_sample(tmp_path):
    for number, table in enumerate((sampled_regions()[..., 1:], sampled_regions()[0], np.zeros((4, 3, 10)))):
        shards = write_stream(tmp_path / str(number), "synthetic.npy", encode_features(table))
        with pytest.raises(BadSample, match="its synthetic"):
            open_regions(shards, "synthetic").read(shards[0], (0, 1), 2)


@pytest.mark.parametrize(
    "content",
    [b"[{", b'[{"text": 1, "start": 0, "end": 1}]', b'[{"text": "a"}]', b'[{"text": "", "start": 2, "end": 1}]'],
)
def test_check_names_damaged_texts(tmp_path, content):
    write_stream(tmp_path / "shards", "synthetic.json", content, Extractor("verbs", "none", 0, kind="actions"))
    assert "its synthetic texts" in check(tmp_path / "shards", workers=0).bad[0].reason


def test_tiny_regions_and_their_captions_tell_the_ground_and_the_shapes_colour(videos):
    shards = ShardSet(videos)
    regions, texts = open_regions(shards, "tiny"), open_texts(shards, "dense_captions", "tiny")
    for stored, scene in zip(shards, shuffled_scenes(0), strict=False):
        found = regions.read(stored, (0, 3), 2)
        assert [regions.extractor.class_names[best] for best in found.classes.argmax(1)] == [scene.ground, scene.colour]
        assert found.features.shape == (2, regions.extractor.width) and 0.02 < found.boxes[1, 4] < 0.15
        ground, shape, *_ = texts.read(stored, (0, 3))
        assert ground == Caption(f"a {scene.ground} background", 0, 3) and f"{scene.colour} shape" in shape.text


@pytest.mark.parametrize("side", [1, 2, 64])
def test_any_frame_has_a_tiny_region(side):
    found = find_colour_regions(np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8))
    assert len(found.boxes) and np.isfinite(found.features).all() and found.classes.sum(1) == pytest.approx(1)


def test_streams_of_every_kind_chain_and_are_checked(videos, tmp_path, capfd):
    source = videos / "shard-000002.tar"
    for name in ("colour_regions", "detections", "verbs", "colours"):
        flags = ["--regions", 2, "--rate", 2] if name == "colour_regions" else []
        out = tmp_path / name
        assert cli(capfd, "extract", source, "--backbone", name, "--out", out, "--workers", 0, *flags)[0] == 0
        status, printed, _ = cli(capfd, "check", out, "--workers", 0)
        assert status == 0 and f"stream {name}: {name} (" in printed and "0 bad" in printed
        source = out
    shards, scene = ShardSet(source), shuffled_scenes(0)[20]
    assert [made_by.kind for made_by in shards.streams.values()] == ["features", "actions", "dense_captions", "regions"]
    assert shards[0].features("colour_regions").shape == (6, 2, shards.streams["colour_regions"].stored_width)
    assert len(open_regions(shards, "auto").read(shards[0], (0, 3), 99).boxes) == 12
    first = open_texts(shards, "dense_captions", "auto").read(shards[0], (0.5, 1))[0]
    assert first == Caption(f"a {scene.ground} background", 0.5, 1)


@pytest.mark.parametrize("kind", ["regions", "actions", "dense_captions"])
@pytest.mark.parametrize("name", ["auto", "mine"])
def test_a_missing_stream_is_refused_with_the_command_that_adds_it(videos, kind, name):
    with pytest.raises(UserError, match=f"has no {kind.replace('_', ' ')}") as refusal:
        open_regions(ShardSet(videos), name) if kind == "regions" else open_texts(ShardSet(videos), kind, name)
    options = build_parser().parse_args(shlex.split(re.search("`vidlang (.*?)`", str(refusal.value))[1])).extract
    backbone = {"regions": "detr", "actions": "verbs", "dense_captions": "captioner"}[kind]
    assert (options.shards, options.backbone, options.stream or "auto") == (str(videos), backbone, name)


def test_what_is_derived_from_frames_is_refused_without_video(features):
    with pytest.raises(UserError, match="has no video"):
        open_regions(ShardSet(features), "tiny")
    with pytest.raises(UserError, match="has no video"):
        open_texts(ShardSet(features), "dense_captions", "tiny")
