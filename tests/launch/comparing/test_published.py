"""Comparisons that start from trained weights, and how their scores meet published ones."""

import csv
import json
import shlex
import shutil

import numpy as np
import pytest
import yaml

import datamodules
import pipeline
from datamodules.preparation.feature_files import Features
from launch.comparing.jobs import jobs_of
from launch.comparing.plan import load_plan
from launch.comparing.published import facts_of
from launch.comparing.report import write_report
from tests.launch.comparing.test_compare import Page, results
from tests.released import write_checkpoint, write_s3d, write_vocabulary
from tests.support import cli

WIDTHS = {"univl": 1024, "vlm": 512}


@pytest.fixture(scope="module")
def imported(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    vocabulary = str(write_vocabulary(folder / "vocabulary"))
    for model in WIDTHS:
        checkpoint = write_checkpoint(shared, model, folder / f"{model}.pt")
        pipeline.import_checkpoint(model, checkpoint, folder / model, tokenizer=vocabulary)
    return folder


def compare(capfd, plan, weights, shards, out, *more, scored=None):
    data = "--shards", shards, "--test_shards", scored or shards
    return cli(capfd, "compare", plan, "--weights", *weights, *data, "--out", out, *more)


@pytest.mark.parametrize(
    ("plan", "tasks"), [("msrvtt_retrieval", ["retrieval"]), ("youcook2", ["retrieval", "captioning"])]
)
def test_each_of_the_weights_is_tuned_by_its_architectures_recipe(imported, features, tmp_path, capfd, plan, tasks):
    weights = imported / "vlm", f"own={imported / 'univl'}"
    status, printed, _ = compare(capfd, plan, weights, features, tmp_path, "--dry_run")
    trainings = [words for words in map(shlex.split, printed.splitlines()) if words[1] == "train"]
    dataset = plan.partition("_")[0]
    assert [words[2] for words in trainings] == [f"{m}/{dataset}_{task}" for m in ("vlm", "univl") for task in tasks]
    assert status == 0 and f"--init={imported / 'univl'}" in trainings[-1] and f"{tmp_path}/own/seed-0" in printed


def test_other_weights_get_other_runs_and_moved_ones_do_not(imported, unbroken, features, tmp_path):
    def folders(weights):
        data = {"shards": str(features), "test_shards": str(features)}
        (job,) = jobs_of(load_plan("msrvtt_retrieval", data, weights=[f"a={weights}"]), tmp_path)
        return {step.folder for step in job.steps}

    first = folders(imported / "univl")
    assert first == folders(shutil.copytree(imported / "univl", tmp_path / "moved")) and len(first) == 2
    assert not first & folders(unbroken)


def scored(imported, features, out, plan, model, result, keys, tuned_on):
    """The report of a comparison whose last task has this result."""
    data = {"shards": str(features), "test_shards": str(features)}
    (job,) = jobs = jobs_of(load_plan(plan, data, 7, weights=[str(imported / model)]), out)
    task, scoring = [*job.scorings.items()][-1]
    job.tuned_on[task] = tuned_on
    scoring.note_start()
    (scoring.folder / "result.json").write_text(json.dumps(result))
    rows = ({"key": key, "query": "", "rank": 1, "target": "", "prediction": ""} for key in keys)
    (scoring.folder / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_report(jobs, out)
    return (out / "results.md").read_text(), " ".join(Page(out / "report.html").texts), results(out)[-1]["published"]


PROTOCOL = {"shards": "test", "records": 1000, "inputs": ["stored features"], "rows_per_second": 1.0}
PROTOCOL |= {"extractor": "s3d_howto100m (1024 wide, weights sha256:0f)", "max_frames": 48, "max_tokens": 48}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({}, None),
        ({"train_videos": 7010}, "training videos: 7,010 here, and 9,000 there"),
        ({"last_id": "video0"}, "hash of the test videos' ids"),
        ({"queries": 20000}, "test queries: 20,000 here, and 1,000 there"),
        ({"extractor": "s3d_howto100m (1024 wide, weights random)"}, "features: s3d_howto100m (1024 wide, weights r"),
        ({"inputs": ["frames", "subtitles"]}, "subtitles: yes here, and no there"),
    ],
)
def test_a_published_score_is_shown_only_for_the_same_split_and_inputs(
    imported, shared, features, tmp_path, change, named
):
    with (shared / "data/annotations/msrvtt/MSRVTT_JSFUSION_test.csv").open() as file:
        *ids, last = (row["video_id"] for row in csv.DictReader(file))
    protocol = PROTOCOL | {"method": "embeddings"} | change
    result = {"R@1": 12.5, "clips": 1000, "queries": change.get("queries", 1000), "protocol": protocol}
    tuned_on = {"train_videos": change.get("train_videos", 9000), "train_captions": 180000}
    keys = [*ids, change.get("last_id", last)]
    table, page, published = scored(imported, features, tmp_path, "msrvtt_retrieval", "univl", result, keys, tuned_on)
    if named:
        assert named in page and len(published["differences"]) == 1 and "not comparable" in table
        assert "27.2" not in table + page + json.dumps(published)
    else:
        assert "| univl | measured | 12.50 | - | - | - |\n| univl | published | 27.2 | 55.7 | 68.7 | 4 |" in table
        assert "27.2" in page and "took 7 steps, and its recipe has 7,031" in page and not published["differences"]


@pytest.mark.parametrize(("clips", "is_same"), [(3350, True), (3000, False)])
def test_youcook2_may_lack_a_few_videos(imported, features, tmp_path, clips, is_same):
    protocol = PROTOCOL | {"extractor": "s3d_howto100m (512 wide, weights authors)", "max_frames": 32}
    result = {"CIDEr": 1, "clips": clips, "queries": clips, "protocol": protocol | {"beams": 5, "tokeniser": "PTB"}}
    table, _, _ = scored(imported, features, tmp_path, "youcook2", "vlm", result, ["a"], {"train_videos": 1300})
    assert ("1.39" in table, "3,000 here, and 3,300 to 3,492 there" in table) == (is_same, not is_same)


def test_a_real_result_has_every_fact_that_retrieval_is_held_to(unbroken, features):
    result = pipeline.evaluate("retrieval", unbroken, features, workers=0)
    facts = facts_of(result.to_dict(), (row["key"] for row in result.predictions))
    (entry,) = load_plan("msrvtt_retrieval", {"shards": "a", "test_shards": "b"}, weights=[str(unbroken)]).entries
    assert entry.trials[0].published.conditions.keys() - facts.keys() == {"train_videos", "train_captions"}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"architectures": {"univle": {}}}, "in architectures.univle"),
        ({"architectures": {"univl": {"recipe": "univl/tiny"}}}, "unknown plan key"),
        ({"architectures": {"hero": {"tasks": {"retrieval": {"published": {"source": "a"}}}}}}, "published.scores"),
        ({"models": {"univl": "univl/tiny"}}, "already has a model called univl"),
        ({"published": {"source": "a", "scores": {"R@1": 1}, "conditions": {}}}, "conditions under which"),
        ({"published": {"source": "a", "scores": {"R@1": 1}, "conditions": {"test_clip": 1}}}, "did you mean"),
        ({"published": {"source": "a", "scores": {"R@1": 1}, "conditions": {"test_clips": [1]}}}, "two counts"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(imported, features, tmp_path, capfd, keys, named):
    keys = {"tasks": {"retrieval": keys}} if "published" in keys else {"tasks": {"retrieval": {}}} | keys
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(keys))
    status, _, errors = compare(capfd, tmp_path / "plan.yaml", [imported / "univl"], features, tmp_path / "out")
    assert status == 2 and named in errors and not (tmp_path / "out").exists()


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
def test_the_msrvtt_plan_runs_from_videos_to_a_report(imported, shared, tmp_path, capfd):
    """Five of MSR-VTT's videos, in frames so small that the S3D takes seconds."""
    annotations, videos = shared / "data/annotations/msrvtt/test_videodatainfo.json", shared / "data/videos/msrvtt"
    datamodules.prepare("msrvtt", annotations, videos, shards := tmp_path / "videos", encoding=None, workers=0)
    file = str(write_s3d(shared, tmp_path / "s3d.pth"))
    for backbone in ("s3d_howto100m", "s3d_howto100m_vlm"):
        pipeline.extract(shards, backbone, shards := tmp_path / backbone, weights=file, size=32, workers=0)
    weights = [imported / model for model in WIDTHS]
    assert compare(capfd, "msrvtt_retrieval", weights, shards, tmp_path / "out", "--steps", 1)[0] == 0
    assert_only_the_split_differs(tmp_path / "out", 2)


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("model", WIDTHS)
def test_the_youcook2_plan_runs_from_the_authors_features_to_a_report(imported, shared, tmp_path, capfd, model):
    annotations = shared / "data/annotations/youcook2/youcookii_annotations_trainval.json"
    (folder := tmp_path / "s3d").mkdir()
    for name, video in json.loads(annotations.read_text())["database"].items():
        np.save(folder / f"{name}.npy", np.random.default_rng(0).normal(size=(int(video["duration"]), WIDTHS[model])))
    for split in ("train", "val"):
        features = Features(folder, "s3d_howto100m", 1)
        datamodules.prepare("youcook2", annotations, None, tmp_path / split, split=split, features=features, workers=0)
    arguments = "youcook2", [imported / model], tmp_path / "train", tmp_path / "out", "--steps", 1
    assert compare(capfd, *arguments, scored=tmp_path / "val")[0] == 0
    assert_only_the_split_differs(tmp_path / "out", 2)


def assert_only_the_split_differs(out, count):
    rows = results(out)
    assert [row["status"] for row in rows] == ["ok"] * count
    differences = [line for row in rows if row["published"] for line in row["published"]["differences"]]
    split = ("training ", "test ", "hash ", *["tokeniser"] * (not shutil.which("java")))
    assert differences and all(line.startswith(split) for line in differences), differences
    assert differences[0] in " ".join(Page(out / "report.html").texts)
