"""Imported UniVL and VLM weights on video files, through the S3D's own file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import datamodules
import pipeline
from datamodules import ShardSet, UserError
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.batches.video_files import VideoFiles
from datamodules.shards.format.manifest import Extractor
from pipeline.backbones import build_backbone, rebuild_backbone
from pipeline.config.sections import VideoConfig
from pipeline.models.common.video_input import features_for_new_model
from tests.released import write_checkpoint, write_s3d, write_vocabulary
from tests.support import cli, train_toy

BACKBONES = {"univl": "s3d_howto100m", "vlm": "s3d_howto100m_vlm"}
SMALL = 32
"""The side of the frames. The real 224 take seconds for each row."""


@pytest.fixture(scope="module")
def folder(shared, synthetic, tmp_path_factory):
    """The S3D's file, two videos and their shards, and each model as the first release imported it."""
    folder = tmp_path_factory.mktemp("imported")
    write_s3d(shared, folder / "s3d.pth")
    write_vocabulary(folder / "vocabulary")
    (folder / "clips").mkdir()
    for clip in sorted(synthetic.parent.glob("*.mp4"))[:2]:
        shutil.copy(clip, folder / "clips")
    (folder / "table.csv").write_text("video,caption\n" + "".join(f"{c.name},chop\n" for c in folder.glob("clips/*")))
    datamodules.prepare("table", folder / "table.csv", folder / "clips", folder / "shards", encoding=None, workers=0)
    for model in BACKBONES:
        checkpoint = write_checkpoint(shared, model, folder / f"{model}.pt")
        pipeline.import_checkpoint(model, checkpoint, folder / model, tokenizer=str(folder / "vocabulary"))
        config = json.loads((folder / model / "config.json").read_text())
        config["video"] |= {"backbone": "s3d_howto100m", "window": 16}
        config["extractor"] |= {"window": 16, "size": SMALL}
        (folder / model / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(autouse=True)
def _within(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize("model", BACKBONES)
def test_files_are_embedded_as_their_extracted_features_are(model, tmp_path, caplog):
    pipeline.extract("shards", BACKBONES[model], tmp_path / "features", weights="s3d.pth", size=SMALL, workers=0)
    (extractor,) = (features := ShardSet(tmp_path / "features")).streams.values()
    assert (extractor.width, extractor.window) == {"univl": (1024, 16), "vlm": (512, 30)}[model]
    caplog.clear()
    stored = pipeline.load(model, workers=0).embed_videos(features)
    assert "expect lower scores" not in caplog.text
    files = [f"clips/{one.record.video_id.removesuffix('.mp4')}.mp4" for one in features]
    from_files = pipeline.load(model, workers=0, video_weights="s3d.pth").embed_videos(files)
    assert (from_files - stored).abs().max() < 0.1 * (stored[0] - stored[1]).abs().max()


def test_every_command_takes_the_file_and_what_it_writes_keeps_it(tmp_path, capfd):
    given, quick = ("--video.weights", "s3d.pth"), ("--workers", 0, "--json")
    status, found, _ = cli(capfd, "search", "univl", "chop", "clips", *given, *quick)
    assert status == 0 and len(json.loads(found)["videos"]) == 2
    assert cli(capfd, "export", "univl", "--out", tmp_path / "whole", *given)[0] == 0
    assert cli(capfd, "search", tmp_path / "whole", "chop", "clips", *quick)[1] == found
    assert cli(capfd, "index", "univl", "clips", "--out", tmp_path / "index", *given, *quick)[0] == 0
    assert cli(capfd, "search", "univl", "chop", tmp_path / "index")[0] == 0
    assert cli(capfd, "caption", "univl", "clips", "--task.beams", 1, *given, *quick)[0] == 0
    status, result, _ = cli(capfd, "evaluate", "retrieval", "univl", "--shards", "shards", *given, *quick)
    assert status == 0 and json.loads(result)["protocol"]["inputs"] == ["frames"]


def test_fine_tuning_runs_the_file_beside_another_extractors_features(tmp_path):
    pipeline.extract("shards", "colours", tmp_path / "colours", workers=0)
    keys = {"video.weights": "s3d.pth", "trainer.steps": 1, "trainer.workers": 0, "wandb.mode": "disabled"}
    keys |= {"stages.all.global_batch_size": 2, "stages.all.group_size": 2}
    assert pipeline.train("vlm/msrvtt_retrieval", tmp_path / "colours", tmp_path / "run", keys, init="vlm").finished
    tuned = pipeline.load(tmp_path / "run")
    assert torch.equal(tuned.weights["backbone.network.fc.weight"], torch.load("s3d.pth")["fc.weight"])


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("search vlm chop clips", "s3d_howto100m.pth from https://github.com/antoine77340/S3D_HowTo100M, and add `--v"),
        ("train univl/msrvtt_retrieval --init univl --shards shards --out OUT", "`--video.weights FILE`"),
        ("extract shards --backbone s3d_howto100m --out OUT", "s3d_howto100m.pth from"),
        ("search univl chop clips --video.weights nowhere.pth", "there is no weights file nowhere.pth"),
        ("search univl chop clips --video.weights univl.pt", "does not hold the weights of s3d_howto100m"),
        ("import univl univl.pt --out OUT --video.weights table.csv", "table.csv is damaged"),
    ],
)
def test_without_the_right_file_the_message_says_what_to_get(command, named, tmp_path, capfd):
    status, _, errors = cli(capfd, *command.replace("OUT", str(tmp_path / "out")).split())
    assert status == 2 and named in errors


def test_features_that_vidlang_cannot_make_are_said_to_be_so():
    with pytest.raises(UserError, match=r"cannot run the authors' resnet152_slowfast.*prepare --features"):
        rebuild_backbone(Extractor("resnet152_slowfast", "authors", 4352), load_weights=True)
    with pytest.raises(UserError, match="gives features 1024 wide"):
        rebuild_backbone(Extractor("s3d_howto100m", "authors", 24, 1, SMALL, 16), load_weights=True, weights="s3d.pth")


def test_the_authors_features_match_those_of_a_file_and_no_others():
    authors, own = Extractor("s3d_howto100m", "authors", 1024), Extractor("s3d_howto100m", "sha256:1", 1024)
    assert authors.matches(own) and own.matches(authors) and not own.matches(replace(own, weights="sha256:2"))
    for other in ({"weights": "random"}, {"weights": "trained with the model"}, {"width": 512}, {"name": "s3d"}):
        assert not authors.matches(replace(own, **other))
    assert not replace(authors, name="resnet152").matches(replace(own, name="resnet152"))


def test_a_new_model_takes_the_stream_of_its_own_way():
    class Both:
        def streams_of(self, kind):
            return {str(width): Extractor("s3d_howto100m", "authors", width) for width in (512, 1024)}

    assert [features_for_new_model(VideoConfig(backbone=b), Both()).width for b in BACKBONES.values()] == [1024, 512]


@pytest.mark.parametrize(("name", "weights"), [("tiny", "{}"), ("colours+tiny", "published+{}")])
def test_any_model_runs_the_file_that_made_its_features_and_no_other(tmp_path, name, weights):
    for file in ("own", "other"):
        torch.save(build_backbone("tiny", "random").network.state_dict(), tmp_path / file)
    own, other = (weights.format(tmp_path / file) for file in ("own", "other"))
    pipeline.extract("shards", name, tmp_path / "features", weights=own, workers=0)
    train_toy(tmp_path / "features", tmp_path / "run", {"trainer.steps": 2})
    assert len(pipeline.load(tmp_path / "run", workers=0, video_weights=own).search("chop", "clips")) == 2
    with pytest.raises(UserError, match="holds other weights"):
        pipeline.load(tmp_path / "run", video_weights=other)


def test_black_follows_the_end_of_a_video_but_not_of_a_picture(tmp_path):
    from PIL import Image

    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    clip, picture = VideoFiles.of([VideoFiles.of("clips")[0].key, tmp_path / "red.png"])
    reader = FrameReader(RowGrid(1 / (2 * clip.record.duration), 1), 8, 4, ends_in_black=True)
    assert [frame.any() for frame in reader.read_rows(clip, np.arange(1))[0]] == [True, True, False, False]
    assert all(frame.any() for frame in reader.read_rows(picture, np.arange(1))[0])


@pytest.mark.acceptance
@pytest.mark.parametrize("model", BACKBONES)
def test_a_checkpoint_of_the_released_size_searches_a_folder(shared, model, tmp_path, capfd):
    checkpoint = write_checkpoint(shared, model, tmp_path / "released.pt", full_size=True)
    status, printed, _ = cli(capfd, "import", model, checkpoint, "--out", tmp_path / "m", "--video.weights", "s3d.pth")
    assert status == 0 and "Missing: none\nUnexpected: none" in printed
    status, printed, _ = cli(capfd, "search", tmp_path / "m", "a red square", "clips", "--json")
    scores = [one["score"] for one in json.loads(printed)["videos"]]
    assert status == 0 and len(scores) == 2 and scores[0] > scores[1]
    checkpoint.unlink()
    shutil.rmtree(tmp_path / "m")
