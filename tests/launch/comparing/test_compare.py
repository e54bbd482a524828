"""`vidlang compare`, with real runs in real processes."""

import json
import os
import re
import signal
import statistics
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import yaml

from datamodules import Caption, Record
from datamodules.shards.format.manifest import Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from launch.comparing import plots
from launch.comparing.jobs import jobs_of
from launch.comparing.plan import Budget, load_plan
from launch.comparing.report import write_report
from launch.comparing.running import local_slots
from launch.processes.local import vidlang_command
from pipeline import load_recipe
from tests.every_model import MODELS
from tests.support import TOY, TOY_EXTRACTOR, assert_identical_runs, cli, steps_done, train_toy, wait_for, wandb_records

MARKUP = "<script>alert(1)</script> <img src=x onerror=alert(2)> &amp; | *stir*"
UNIVL = {"recipe": "univl/tiny", "overrides": TOY}


def write_plan(folder, **keys):
    (folder / "plan.yaml").write_text(yaml.safe_dump({"tasks": {"retrieval": {}}} | keys, sort_keys=False))
    return folder / "plan.yaml"


def arguments(plan, shards, out, scored=None):
    return ["compare", str(plan), "--shards", str(shards), "--test_shards", str(scored or shards), "--out", str(out)]


def results(out):
    return json.loads((out / "results.json").read_text())


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked_up")
    records = [
        (Record(f"v{n}", (Caption(MARKUP),), duration=3), {"toy.npy": encode_features([[n] * 6 + [1] * 6] * 3)})
        for n in range(4)
    ]
    Manifest([write_shard(folder / "shard-000000.tar", records)], streams={"toy": TOY_EXTRACTOR}).write(folder)
    return folder


@pytest.mark.slow
@pytest.mark.acceptance
def test_a_failed_run_stops_no_other_and_a_killed_comparison_continues(features, marked_up, tmp_path, capfd):
    """VATT needs pixels, which these shards lack."""
    tuning = {"recipe": "finetune/retrieval", "budget": {"steps": 2}}
    tuning["overrides"] = {"stages.all": {"global_batch_size": 16}, "trainer.workers": 0}
    own = {"overrides": TOY | {"checkpoint.every": 5, "wandb.mode": "offline"}}
    plan = write_plan(
        tmp_path, models={"univl": UNIVL | own, "vatt": "vatt/tiny"}, budget={"steps": 60}, tasks={"retrieval": tuning}
    )
    out, command = tmp_path / "trial", arguments(plan, features, tmp_path / "trial", marked_up)
    run = out / "univl" / "seed-0" / "pretraining"
    with subprocess.Popen([*vidlang_command(), *command], stderr=subprocess.DEVNULL) as killed:
        wait_for(lambda: steps_done(run) > 10)
        killed.kill()
    assert [row["status"] for row in results(out)] == ["pending", "pending"] and steps_done(run) < 60

    status, printed, errors = cli(capfd, *command, "--jobs", 2)
    univl, vatt = results(out)
    assert status == 3 and printed == (out / "results.md").read_text() and "vatt/seed-0: pre-training failed" in errors
    assert (univl["model"], univl["task"], univl["status"]) == ("univl", "retrieval", "ok")
    assert univl["scores"]["R@10"] == 100 and univl["pretraining"]["records"] == 600 < univl["pretraining"]["flops"]
    assert (vatt["status"], vatt["scores"]) == ("failed", {}) and "learns from pixels" in vatt["error"]
    assert re.search(r"\| vatt \|.*\| 1 failed \|", printed)
    train_toy(features, tmp_path / "unbroken", {"trainer.steps": 60})
    assert_identical_runs(run, tmp_path / "unbroken")
    tracked = [folder.parent for folder in out.glob("univl/seed-0/*/wandb")]
    groups = [record.run.run_group for folder in tracked for record in wandb_records(folder) if record.HasField("run")]
    assert len(tracked) == 3 and set(groups) == {"trial"}

    page = Page(out / "report.html")
    assert MARKUP in page.texts and not page.tags & {"script", "img"} and {"polyline", "circle"} <= page.tags
    ElementTree.parse(out / "retrieval.svg")
    left = cli(capfd, *command, "--dry_run")[1].splitlines()
    assert len(left) == 3 and all("vatt/seed-0" in line for line in left)
    on_other_shards = cli(capfd, *arguments(plan, features, out), "--dry_run")[1].splitlines()
    assert [line.split()[1] for line in on_other_shards if "univl/seed-0" in line] == ["evaluate"]


@pytest.mark.acceptance
def test_a_signal_stops_a_comparison_after_a_checkpoint(features, tmp_path):
    uncompiled = UNIVL | {"overrides": TOY | {"trainer.compile": False}}
    plan = write_plan(tmp_path, models={"univl": uncompiled}, budget={"steps": 100_000})
    run = tmp_path / "out" / "univl" / "seed-0" / "pretraining"
    with subprocess.Popen([*vidlang_command(), *arguments(plan, features, tmp_path / "out")]) as stopped:
        wait_for(lambda: steps_done(run))
        stopped.send_signal(signal.SIGTERM)
    assert stopped.returncode == 75 and results(tmp_path / "out")[0]["status"] == "pending"
    assert list(run.glob("checkpoints/step-*"))


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
def test_the_tiny_plan_scores_all_ten(videos, tmp_path, capfd):
    assert cli(capfd, *arguments("tiny", videos, tmp_path), "--steps", 2, "--jobs", 2)[0] == 0
    assert {row["model"]: row["status"] for row in results(tmp_path)} == dict.fromkeys(MODELS, "ok")


def test_the_table_gives_the_spread_over_seeds_and_captions_stay_text(features, tmp_path):
    plan = write_plan(tmp_path, models={"a_b": UNIVL}, seeds=[0, 1, 2, 3], tasks={"captioning": None})
    jobs = jobs_of(load_plan(str(plan), {"shards": str(features), "test_shards": str(features)}), tmp_path)
    for job, score in zip(jobs, (0.1, 0.2, 0.6), strict=False):
        job.pretraining.note_start()
        line = {"step": 5, "records": 50, "loss": 1.0, "samples_per_second": 25, "flops_per_record": 4e10}
        (job.pretraining.folder / "metrics.jsonl").write_text(json.dumps(line) + '\n{"step": 6, "lo')
        (scoring := job.scorings["captioning"]).note_start()
        (scoring.folder / "result.json").write_text(json.dumps({"CIDEr": score, "chance": {"CIDEr": 0.05}}))
        row = {"key": "v0", "prediction": MARKUP, "target": [MARKUP + "\ud800"]}
        (scoring.folder / "predictions.jsonl").write_text(json.dumps(row) + "\n")
    jobs[3].pretraining.note_start()
    jobs[3].pretraining.note_end(MARKUP)
    write_report(jobs, tmp_path)
    table, page = (tmp_path / "results.md").read_text(), Page(tmp_path / "report.html")
    assert f"| a\\_b | 0.300 ± {statistics.stdev([0.1, 0.2, 0.6]):.3f} | 2 | 3 + 1 failed |" in table
    assert not re.search(r"(?<!\\)[<*]", table) and MARKUP in page.texts and not page.tags & {"script", "img"}


@pytest.mark.parametrize(("failed", "rate", "status"), [(0, 0, 0), (1, 0, 3), (1, 0.24, 3), (1, 0.25, 0), (4, 1, 3)])
def test_the_status_says_whether_too_many_runs_failed(features, tmp_path, capfd, monkeypatch, failed, rate, status):
    def run(jobs, slots, after_each):
        for job in jobs:
            for step in job.steps:
                step.note_start()
            job.pretraining.note_end("it broke" if job.seed < failed else None)
            if job.seed >= failed:
                (job.scorings["retrieval"].folder / "result.json").write_text('{"R@1": 1, "chance": {}}')
                (job.scorings["retrieval"].folder / "predictions.jsonl").touch()

    monkeypatch.setattr("launch.comparing.command.run_jobs", run)
    plan = write_plan(tmp_path, models={"a": UNIVL}, seeds=[0, 1, 2, 3])
    ended, printed, _ = cli(capfd, *arguments(plan, features, tmp_path), *["--max_failed_rate", rate] * bool(rate))
    assert ended == status and printed == (tmp_path / "results.md").read_text()
    assert [row["status"] for row in results(tmp_path)].count("failed") == failed


@pytest.mark.parametrize("plan", ["tiny", "msrvtt"])
def test_a_shipped_plan_gives_all_ten_models_the_same_budget(plan):
    entries = load_plan(plan, {"shards": "a", "test_shards": "b"}).entries
    assert {entry.pretraining.resolved.architecture for entry in entries} == set(MODELS)
    for trainings in ([e.pretraining for e in entries], [e.trials[0].tuning for e in entries]):
        recipes = [
            load_recipe(t.recipe, t.overrides | {"trainer.steps": t.steps}, t.resolved.to_dict) for t in trainings
        ]
        seen = [sum(n * r.stages[name].global_batch_size for name, n in r.stage_steps().items()) for r in recipes]
        assert max(seen) < 1.01 * min(seen)


def test_a_budget_of_records_is_shared_by_stages_of_different_batch_sizes():
    recipe = load_recipe("univl/tiny")  # Equal numbers of steps of 32 and of 16 records.
    assert [budget.steps_for(recipe) for budget in (Budget(records=2400), Budget(steps=7), Budget())] == [100, 7, 340]


def test_a_changed_plan_never_shows_the_old_scores(features, tmp_path):
    def folders(**keys):
        plan = load_plan(str(write_plan(tmp_path, **keys)), {"shards": str(features), "test_shards": str(features)})
        return [step.digest for step in jobs_of(plan, tmp_path)[0].steps]

    same = folders(models={"univl": UNIVL})
    assert same == folders(models={"univl": UNIVL, "vlm": "vlm/tiny"}, seeds=[0, 1])
    assert not set(same) & set(folders(models={"univl": UNIVL}, overrides={"model.dropout": 0}))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"model": {}}, "did you mean models"),
        ({"models": {}}, "needs `models`"),
        ({"models": {"../up": "vlm/tiny"}}, "names a folder"),
        ({"models": {"a": "vlm/tinny"}}, "in models.a: unknown recipe"),
        ({"overrides": {"model": {"dropuot": 0}}}, "did you mean model.dropout"),
        ({"overrides": {"trainer.seed": 1}}, "use its `seeds` key"),
        ({"seeds": [1, 1]}, "different whole numbers"),
        ({"seeds": 3}, "different whole numbers"),
        ({"budget": {"steps": 1, "records": 1}}, "not both"),
        ({"tasks": {"retreival": {}}}, "did you mean tasks.retrieval"),
        ({"tasks": {"retrieval": {"recipe": "finetune/qa"}}}, "does not fine-tune for retrieval"),
        ({"tasks": {"retrieval": {"settings": {"method": "best"}}}}, "in tasks.retrieval: settings.method"),
        ({"tasks": {"retrieval": {"data": {"test_shards": "nowhere"}}}}, "nowhere"),
    ],
)
def test_a_mistake_in_the_plan_is_named_before_anything_runs(features, tmp_path, capfd, keys, named):
    plan = write_plan(tmp_path, **{"models": {"a": "vlm/tiny"}} | keys)
    status, output, errors = cli(capfd, *arguments(plan, features, tmp_path / "out"))
    assert (status, output) == (2, "") and named in errors and not (tmp_path / "out").exists()


def test_jobs_side_by_side_get_different_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in local_slots(2, None)] == ["4,5", "6,7"]
    with pytest.raises(Exception, match="lower --jobs"):
        local_slots(2, 3)


@pytest.mark.parametrize("curve", [[(1, 2.0)], [(1, 0.0), (2, 0.0)], [(10, -3.0), (20, 1e6)]])
def test_any_curve_is_drawn_inside_its_plot(curve):
    line = ElementTree.fromstring(plots.loss_curves("<a>", [curve])).find("{*}polyline")
    points = [tuple(map(float, point.split(","))) for point in line.get("points").split()]
    assert all(0 < x < 300 and 0 < y < 190 for x, y in points)
