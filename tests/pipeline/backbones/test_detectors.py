import numpy as np
import pytest
import torch
import torchvision

import pipeline
from datamodules import ShardSet, UserError, check, prepare
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.media import write_video
from pipeline.streams.regions import open_regions
from pipeline.streams.texts import open_texts


def one_frame_of_each(videos):
    return {"shards": videos / "shard-000002.tar", "rate": 1 / 3, "size": 64, "workers": 0}


@pytest.mark.acceptance
def test_detr_finds_what_real_pictures_show(shared, tmp_path):
    from PIL import Image

    shown = {153299: {"giraffe"}, 219578: {"couch", "dog"}, 297343: {"stop sign"}, 565778: {"train"}}
    for number in shown:
        picture = np.asarray(Image.open(shared / f"data/images/coco/val2017/{number:012d}.jpg").convert("RGB"))
        write_video(tmp_path / f"{number}.mp4", picture[None, : len(picture) // 2 * 2, : picture.shape[1] // 2 * 2], 1)
    (tmp_path / "table.csv").write_text("video,caption\n" + "".join(f"{number}.mp4,a picture\n" for number in shown))
    prepare("table", tmp_path / "table.csv", tmp_path, tmp_path / "shards", workers=0)
    pipeline.extract(tmp_path / "shards", "detr", tmp_path / "regions", size=384, regions=6, workers=0)
    pipeline.extract(tmp_path / "regions", "detections", tmp_path / "worded")

    shards = ShardSet(tmp_path / "worded")
    regions, texts = open_regions(shards, "auto"), open_texts(shards, "dense_captions", "auto")
    made_by = regions.extractor
    assert (made_by.weights, made_by.width, made_by.classes) == ("facebook/detr-resnet-50", 256, 92)
    assert len(shards) == 4 and not check(tmp_path / "regions", workers=0).bad
    for stored in shards:
        found, worded = regions.read(stored, (0, 1), 6), " ".join(text.text for text in texts.read(stored, (0, 1)))
        sure = {made_by.class_names[row.argmax()] for row in found.classes if row.max() > 0.8}
        print(stored.key, sure, worded, found.boxes[0])
        assert shown[int(stored.key)] <= sure and all(name in worded for name in shown[int(stored.key)])


def test_detr_from_a_folder_gives_the_detections_of_transformers(videos, tmp_path):
    import transformers as hf

    torch.manual_seed(0)
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    layers = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    config = hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=7, num_labels=4, init_std=0.5, **layers)
    theirs = hf.DetrForObjectDetection(config).eval()
    theirs.save_pretrained(tmp_path / "model")
    options = one_frame_of_each(videos) | {
        "backbone": "detr",
        "out": tmp_path / "out",
        "weights": str(tmp_path / "model"),
    }
    with pytest.raises(UserError, match="finds 7 regions"):
        pipeline.extract(**options)
    pipeline.extract(**options, regions=3)

    shards, processor = ShardSet(tmp_path / "out"), hf.DetrImageProcessor(do_resize=False)
    frame = FrameReader(RowGrid(1 / 3, 1), 64, 1).read_rows(shards[1], np.arange(1))[0, 0]
    with torch.no_grad():
        outputs = theirs(**processor(frame, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, threshold=0)
    best = expected["scores"].topk(3).indices
    found = open_regions(shards, "detr").read(shards[1], (0, 3), 9)
    np.testing.assert_allclose(found.classes[:, :-1].max(1), expected["scores"][best], atol=2e-3)
    np.testing.assert_allclose(found.boxes[:, :4], expected["boxes"][best].clamp(0, 1), atol=2e-3)
    np.testing.assert_allclose(found.features, outputs.last_hidden_state[0, best], atol=5e-3)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("name", "classes"), [("fasterrcnn_resnet50_fpn", 91), ("fasterrcnn_mobilenet_v3_large_320_fpn", 2)]
)
def test_faster_rcnn_from_a_file_gives_torchvisions_detections(videos, tmp_path, name, classes):
    torch.manual_seed(0)
    sizes = {"min_size": 64, "max_size": 64, "num_classes": classes, "box_score_thresh": 0}
    theirs = torchvision.models.get_model(name, weights=None, weights_backbone=None, **sizes)
    with torch.no_grad():
        for _ in range(30):  # Batch statistics that keep random activations in range.
            theirs.backbone(2 * torch.randn(2, 3, 64, 64))
    # The published files have no count of batches.
    torch.save({k: v for k, v in theirs.eval().state_dict().items() if "batches" not in k}, tmp_path / "model.pth")
    pipeline.extract(
        backbone=name, out=tmp_path / "out", weights=str(tmp_path / "model.pth"), regions=4, **one_frame_of_each(videos)
    )
    shards = ShardSet(tmp_path / "out")
    reader = open_regions(shards, "auto")
    assert (reader.extractor.width, reader.extractor.classes) == (1024, classes)
    assert reader.extractor.class_names[1] == ("person" if classes == 91 else "object 1")
    assert len(shards) == 4 and not check(tmp_path / "out", workers=0).bad

    for stored in shards:
        frame = torch.from_numpy(FrameReader(RowGrid(1 / 3, 1), 64, 1).read_rows(stored, np.arange(1))[0, 0])
        with torch.no_grad():
            (expected,) = theirs([frame.permute(2, 0, 1) / 255])
            found = reader.read(stored, (0, 3), 9)
            from_features = theirs.roi_heads.box_predictor.cls_score(torch.from_numpy(found.features)).softmax(-1)
        # torchvision reports a box once for each class, so with many classes only the best one is sure to agree.
        same = 1 if classes > 2 else 4
        np.testing.assert_allclose(found.boxes[:same, :4], expected["boxes"][:same] / 64, atol=2e-3)
        np.testing.assert_allclose(found.classes[:same, 1:].max(1), expected["scores"][:same], rtol=5e-3)
        np.testing.assert_allclose(found.classes, from_features, rtol=1e-2, atol=1e-4)


@pytest.mark.acceptance
def test_a_frame_with_no_proposal_is_one_region():
    from pipeline.backbones.detectors import build_detector

    detector = build_detector("fasterrcnn_mobilenet_v3_large_fpn", "random", size=64)
    detector.network.rpn.score_thresh = 2
    with torch.no_grad():
        assert [len(found.boxes) for found in detector.detect(torch.zeros(2, 1, 64, 64, 3, dtype=torch.uint8))] == [
            1,
            1,
        ]


@pytest.mark.parametrize(
    ("backbone", "options", "message"),
    [
        ("detr", {"weights": "random"}, "cannot be random"),
        ("detr", {"weights": __file__}, "is a file"),
        ("detr", {"size": 8}, "at least 32"),
        ("detr", {"regions": 0}, "above zero"),
        ("detr", {"window": 4}, "takes no --window"),
        ("detr", {"stream": "tiny"}, "meaning of its own"),
        ("detr+s3d", {}, "only features are concatenated"),
        ("fasterrcnn_resnet50_fpn", {"weights": "absent.pth"}, "no weights file"),
        ("colours", {"regions": 3}, "takes no --regions"),
        ("colours", {"rate": float("nan")}, "above zero"),
        ("colour_regions", {"weights": "random"}, "takes no --weights"),
        ("captioner", {"regions": 6}, "lower --regions"),
        ("caption_file", {}, "--annotations"),
        ("detections", {}, "--backbone detr"),
        ("verbs", {"rate": 2}, "takes no --rate"),
    ],
)
def test_bad_options_are_refused_before_any_work(videos, tmp_path, backbone, options, message):
    with pytest.raises(UserError, match=message):
        pipeline.extract(videos, backbone, tmp_path / "out", **options)
    assert not list(tmp_path.glob("out/*"))


def test_a_stream_does_not_hide_one_of_another_kind(features, tmp_path):
    with pytest.raises(UserError, match="would hide"):
        pipeline.extract(features, "verbs", tmp_path / "out", stream="toy")
