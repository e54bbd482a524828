import http.server
import shutil
import threading

import numpy as np
import pytest
import torch
import torchvision

import pipeline
from datamodules import ShardSet, UserError, check
from datamodules.batches.clip_readers import FrameReader, RowGrid
from pipeline.backbones import build_backbone
from tests.ranks import NO_DROPOUT
from tests.support import curve, saved_tensors, train_toy

TINY = {"weights": "random", "workers": 0}


def stored(shards, stream):
    return {s.key: s.features(stream).read(0, len(s.features(stream))) for s in ShardSet(shards)}


def test_features_join_the_videos_by_key_and_outlive_them(videos, tmp_path):
    source = shutil.copytree(videos, tmp_path / "data" / "videos")
    pipeline.extract(source, "tiny", tmp_path / "data" / "first", rate=2, **TINY)
    pipeline.extract(tmp_path / "data" / "first", "tiny", tmp_path / "data" / "second", stream="other", **TINY)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    second = ShardSet(moved / "second")
    assert list(second.streams) == ["other", "tiny"] and second.video == ShardSet(videos).video
    for joined, original in zip(second, ShardSet(videos), strict=True):
        assert set(joined.members) == {"json", "other.npy"} and joined.record == original.record
        assert (joined.features("tiny").shape, joined.features("other").shape) == ((6, 64), (3, 64))
        assert joined.video_file().read() == original.video_file().read()

    shutil.rmtree(moved / "videos")
    assert (check(moved / "second", workers=0).videos, ShardSet(moved / "second").video) == (24, None)
    assert train_toy(moved / "second", tmp_path / "run", {"trainer.steps": 2}).finished


def test_features_do_not_depend_on_batches_or_workers(videos, tmp_path):
    pipeline.extract(videos, "tiny", tmp_path / "pieces", batch_frames=4, **TINY)
    pipeline.extract(videos, "tiny", tmp_path / "whole", batch_frames=100, weights="random", workers=2)
    torch.testing.assert_close(
        stored(tmp_path / "pieces", "tiny"), stored(tmp_path / "whole", "tiny"), rtol=0, atol=4e-3
    )


def test_a_video_that_fails_is_left_out_and_named(videos, tmp_path):
    source = shutil.copytree(videos, tmp_path / "videos")
    victim = ShardSet(source)[4]
    with open(victim.tar.location, "r+b") as tar:  # noqa: PTH123
        tar.seek(victim.members["mp4"][0])
        tar.write(bytes(victim.members["mp4"][1]))
    report = pipeline.extract(source, "tiny", tmp_path / "features", **TINY)
    assert [problem.key for problem in report.left_out] == [victim.key] and report.videos == 23
    assert victim.key not in stored(tmp_path / "features", "tiny")


@pytest.mark.slow
def test_a_resnet_on_the_fly_trains_and_scores_as_its_stored_features_do(videos, tmp_path):
    pipeline.extract(videos, "resnet18", tmp_path / "features", size=32, workers=0)
    assert ShardSet(tmp_path / "features").streams["resnet18"].weights == "timm/resnet18.a1_in1k"
    settings = NO_DROPOUT | {
        "video.backbone": "resnet18",
        "video.window": 1,
        "video.train_backbone": False,
        "trainer.steps": 3,
    }
    train_toy(tmp_path / "features", tmp_path / "stored", settings)
    train_toy(videos, tmp_path / "live", settings)
    losses = [[row["loss"] for row in curve(tmp_path / run)] for run in ("stored", "live")]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)
    saved = saved_tensors(tmp_path / "live")
    assert all(
        torch.equal(saved[f"weights/backbone.{k}"], v) for k, v in build_backbone("resnet18").state_dict().items()
    )
    from_video, from_features = (
        pipeline.evaluate_retrieval(tmp_path / "stored", s, workers=0) for s in (videos, tmp_path / "features")
    )
    assert from_video.scores == pytest.approx(from_features.scores, abs=2.1)


def test_s3d_from_a_file_gives_torchvisions_pooled_features(videos, tmp_path):
    torch.manual_seed(0)
    theirs = torchvision.models.video.s3d()
    for module in theirs.modules():
        if isinstance(module, torch.nn.Conv3d):
            torch.nn.init.kaiming_normal_(module.weight)
    torch.save(theirs.eval().state_dict(), tmp_path / "s3d.pth")
    pipeline.extract(
        videos / "shard-000002.tar", "s3d", tmp_path / "out", weights=str(tmp_path / "s3d.pth"), size=32, workers=0
    )
    extractor, first = ShardSet(tmp_path / "out").streams["s3d"], ShardSet(tmp_path / "out")[0]
    assert (extractor.width, extractor.window, extractor.weights[:7]) == (1024, 16, "sha256:")

    frames = torch.from_numpy(FrameReader(RowGrid(1, 9), 32, 16).read_rows(first, np.arange(3)))
    published = torchvision.models.video.S3D_Weights.DEFAULT.transforms(crop_size=(32, 32), resize_size=(32, 32))
    expected = theirs.features(published(frames.permute(0, 1, 4, 2, 3))).mean((2, 3, 4))
    assert expected.std(0).max() > 0.01
    torch.testing.assert_close(torch.tensor(first.features("s3d").read(0, 3)).float(), expected, rtol=2e-3, atol=1e-3)


def test_a_failed_torchvision_download_is_an_error(videos, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        weights = torchvision.models.video.S3D_Weights.DEFAULT.value
        monkeypatch.setattr(weights, "url", f"http://127.0.0.1:{server.server_port}/s3d.pth")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        with pytest.raises(UserError, match="could not download the weights of s3d"):
            pipeline.extract(videos, "s3d", tmp_path / "out")
        server.shutdown()
    assert not list((tmp_path / "out").iterdir())


def test_a_failed_timm_download_is_an_error(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="could not download the weights of resnet18"):
        build_backbone("resnet18")


def test_random_weights_are_never_used_unasked(videos, tmp_path):
    with pytest.raises(UserError, match="no published weights"):
        pipeline.extract(videos, "tiny", tmp_path / "out")
    with pytest.raises(UserError, match="starts random"):
        train_toy(videos, tmp_path / "run", {"video.train_backbone": False})
