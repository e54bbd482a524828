"""What holds for the result of any task, and what is refused."""

import json
import os
import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import pipeline
from datamodules import Caption, Record, ShardSet, UserError
from datamodules.batches.clips import without_captions
from datamodules.core.record import Label, Question, Segment
from pipeline.hub.exporting import write_export
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.language import captioning
from pipeline.tasks.tuning import task_on
from tests.downstream import CORE_TASKS, FineTune, score, write_coded
from tests.ranks import launch
from tests.support import cli, lines, wandb_history, write_feature_shards

TASKS = [*CORE_TASKS, "anticipation", "regression", "recommendation", "moments"]


@pytest.fixture(scope="module")
def tuned(untrained, coded, tmp_path_factory):
    """A briefly fine-tuned run for each task."""
    folder = tmp_path_factory.mktemp("tuned")
    return {t: FineTune(t, untrained("hero" if t == "moments" else "univl", coded), coded, folder / t)() for t in TASKS}


def constant(run, folder):
    """An export of the run's model with every weight zero, so that nothing tells two outputs apart."""
    model = pipeline.load(run)
    write_export(replace(model, weights={name: torch.zeros_like(t) for name, t in model.weights.items()}), folder)
    return folder


@dataclass
class ScoreAll:
    asked: list
    shards: Path
    out: Path
    batch_size: int

    def __call__(self):
        captioning.has_java = lambda: False
        results = [
            score(task, run, self.shards, settings, batch_size=self.batch_size) for task, run, settings in self.asked
        ]
        (self.out / f"{os.environ.get('RANK', 'alone')}.pickle").write_bytes(pickle.dumps(results))
        return results


@pytest.mark.slow
def test_scores_are_identical_on_one_and_three_ranks_and_for_any_batch_size(tuned, tmp_path):
    shards = write_coded(tmp_path / "shards", 14, seed=2, spoil=("v4",))
    asked = [(task, run, None) for task, run in tuned.items()]
    asked += [("retrieval", tuned["retrieval"], {"method": method, "top_k": 4}) for method in ("pairs", "rerank")]
    alone = ScoreAll(asked, shards, tmp_path, 64)()
    assert all([problem.key for problem in result.unreadable] == ["v4"] for result in alone)
    assert ScoreAll(asked, shards, tmp_path, 1)() == alone == (by_threes := ScoreAll(asked, shards, tmp_path, 3)())
    launch(3, ScoreAll(asked, shards, tmp_path, 3))
    for rank in range(3):
        shared = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert shared == alone and [one.predictions for one in shared] == [one.predictions for one in by_threes]


@pytest.mark.parametrize("method", ["embeddings", "pairs", "rerank"])
def test_a_constant_model_scores_chance_on_retrieval(method, tuned, tmp_path):
    def with_more_captions(record):
        return replace(record, captions=record.captions + record.captions[: int(record.video_id[1:]) % 3])

    shards = write_coded(tmp_path / "shards", 7, 2, with_more_captions)
    result = score("retrieval", constant(tuned["retrieval"], tmp_path / "zero"), shards, {"method": method, "top_k": 4})
    assert result.scores == result.chance and (result.queries, result.clips) == (27, 21)
    assert result.scores["R@1"] == pytest.approx(100 / 21, abs=1e-4)


def test_baselines_and_a_constant_models_scores_worked_out(tuned, tmp_path):
    def plain(record):
        number, span = int(record.video_id[1:]), (0.0, 1.0)
        steps = Label("red", "step", 0, 0.0, 1.0), Label("blue", "step", 1, 3.0, 4.0)
        questions = (
            Question("a", "choice", ("a", "b", "c", "d"), min(number, 1), *span),
            Question("a", "open", (), ("Cross", "cross ", "heptagon")[number], *span),
        )
        labels = Label(("grey", "grey", "white")[number], "ground"), *steps
        return Record(record.video_id, (Caption("a", 1.0, 3.0),), {}, 4.0, (), questions, labels, steps=("red", "blue"))

    shards = write_coded(tmp_path / "shards", 3, 0, plain)
    found = {task: score(task, constant(tuned[task], tmp_path / task), shards) for task in CORE_TASKS[1:5]}
    # Four grounds; nine classes of row, of which two rows in four are background; seven known answers.
    assert (found["classification"].scores["top1"], found["classification"].chance["top1"]) == (25, 66.6667)
    assert (found["segmentation"].scores, found["segmentation"].chance) == (
        {"frame_accuracy": 11.1111},
        {"frame_accuracy": 50},
    )
    assert (found["qa"].scores["accuracy"], found["qa"].chance["accuracy"]) == (
        round(100 * (3 / 4 + 2 / 7) / 6, 4),
        66.6667,
    )
    # A constant picks rows 0 and 1, and even spacing rows 1 and 3.
    assert found["localisation"].predictions[0]["prediction"] == [0.5, 1.5]
    assert (found["localisation"].scores, found["localisation"].chance) == ({"recall": 50}, {"recall": 50})
    moments = score("moments", constant(tuned["moments"], tmp_path / "moments"), shards)
    # Of a video's 10 spans, one overlaps 1 to 3 s by 0.7, and six by 0.5.
    assert moments.scores == moments.chance
    assert [moments.scores[name] for name in ("R@1 IoU 0.7", "R@1 IoU 0.5", "corpus/R@1 IoU 0.5")] == [10, 60, 20]


def test_each_row_is_segmented_once_and_anticipation_never_sees_its_action(tuned, held_out):
    shards = ShardSet(held_out)
    for name, settings in (("segmentation", {}), ("anticipation", {"gap_seconds": 0.5, "observed_seconds": 3})):
        model = pipeline.load(tuned[name])
        task = task_on(model, name, shards, settings, 0)
        viewer, checked = task.viewer(open_reader(model.spec, shards)), 0
        for stored in shards:
            examples = task.examples(stored.record, viewer)
            for example, seen in zip(examples, task.see(stored, viewer, examples, None), strict=True):
                starts, checked = [start for one in seen for start, _ in one.times], checked + 1
                stop = int(stored.record.duration if name == "segmentation" else example.span[0] - 1)
                assert starts == list(range(0 if name == "segmentation" else max(0, stop - 3), stop))
        assert checked >= 61


def test_a_caption_never_reaches_a_model_as_speech(tuned, tmp_path):
    def spoken(record):
        quoted = (replace(caption, text=f"Look, {caption.text.upper()}!") for caption in record.captions)
        return replace(record, subtitles=(*record.subtitles, *quoted))

    shards = [write_coded(tmp_path / "plain", 5, 2), write_coded(tmp_path / "leaky", 5, 2, spoken)]
    settings = {"method": "pairs", "subtitles": True}
    plain, leaky = (score("retrieval", tuned["retrieval"], one, settings).predictions for one in shards)
    assert plain == leaky != score("retrieval", tuned["retrieval"], shards[0], {"method": "pairs"}).predictions
    record = Record("v", (Caption("Now chop the onion very finely."), Caption("切洋葱"), Caption("")))
    said = ["chop the onion very", "the onion", "先切洋葱吧", "now stir"]
    assert [line.text for line in without_captions(map(Caption, said), record)] == ["the onion", "now stir"]


def test_the_command_saves_the_result_its_predictions_and_a_wandb_table(tuned, held_out, tmp_path, capfd):
    arguments = "evaluate", "qa", tuned["qa"], "--shards", held_out, "--out", tmp_path, "--workers", 2
    status, output, _ = cli(capfd, *arguments, "--json", "--task.kinds", "[open]")
    result = json.loads(output)
    assert status == 0 and result == json.loads((tmp_path / "result.json").read_text())
    protocol = result["protocol"]
    assert (protocol["split"], protocol["inputs"], protocol["kinds"]) == ("seed2", ["stored features"], ["open"])
    assert protocol["checkpoint"].endswith("step-00000002") and result["chance"]["accuracy"] > 0
    rows = lines(tmp_path / "predictions.jsonl")
    assert result["accuracy"] == pytest.approx(100 * sum(r["prediction"] == r["target"] for r in rows) / 61, abs=1e-4)
    logged = {key: value for row in wandb_history(tmp_path) for key, value in row.items()}
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/test/*.json")
    assert logged["test/accuracy"] == result["accuracy"] and len(json.loads(table.read_text())["data"]) == 31
    status, _, errors = cli(capfd, *arguments)
    assert status == 2 and "already holds result.json" in errors


def test_withheld_captions_are_predicted_and_not_scored(tuned, tmp_path):
    shards = write_coded(tmp_path / "shards", 3, 2, lambda r: replace(r, captions=(), segments=(Segment(0, 2, "77"),)))
    with pytest.raises(UserError, match="save predictions with --out"):
        score("captioning", tuned["captioning"], shards)
    result = score("captioning", tuned["captioning"], shards, out=tmp_path / "out", wandb={"mode": "disabled"})
    assert not result.scores and [row["id"] for row in lines(tmp_path / "out" / "predictions.jsonl")] == ["77"] * 3


@pytest.mark.parametrize(
    ("task", "model", "flags", "message"),
    [
        ("segmentation", "retrieval", ["--task.kinds", "[step]"], "no head for segmentation; give it one with"),
        ("qa", "retrieval", [], "which open questions need"),
        ("moments", "retrieval", [], "needs HERO's span head"),
        ("classification", "retrieval", [], "of the kinds ground, shade, step, viewer; add --task.kinds"),
        ("classification", "classification", ["--task.kinds", "[shade]"], "head is for labels of the kinds ground"),
        ("classification", "classification", ["--task.kinds", "[mood]"], "no labels of the kind mood"),
        ("classification", "classification", ["--task.modality", "audio"], "was set when the model was fine-tuned"),
        ("classification", "classification", ["--task.test_clips", "3"], "add --task.clip_seconds"),
        ("captioning", "moments", [], "no head for captioning"),
        ("retrieval", "moments", ["--task.method", "rerank"], "does not embed texts and videos apart"),
        ("retrieval", "retrieval", ["--task.beam", "2"], "did you mean task.beams"),
        ("retrieval", "retrieval", ["--model.width", "2"], "fixed by the trained model"),
        ("image_retrieval", "retrieval", [], "add --task.pictures"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_the_cause(task, model, flags, message, tuned, held_out, capfd):
    status, output, errors = cli(capfd, "evaluate", task, tuned[model], "--shards", held_out, "--workers", 0, *flags)
    assert (status, output) == (2, "") and message in errors and "Traceback" not in errors


def test_shards_without_labels_or_from_another_extractor_are_refused(tuned, untrained, coded, tmp_path):
    bare = write_coded(tmp_path / "bare", 3, 0, lambda record: Record(record.video_id, duration=record.duration))
    other = write_feature_shards(tmp_path / "other", [3])
    for task in TASKS:
        with pytest.raises(UserError, match=f"{task} needs .*bare has none"):
            score(task, tuned[task], bare)
    for shards, message in ((bare, "captioning needs captions"), (other, "expects features from coded")):
        with pytest.raises(UserError, match=message):
            FineTune("captioning", untrained("univl", coded), shards, tmp_path / "run")()
    with pytest.raises(UserError, match="expects features from coded"):
        score("retrieval", tuned["retrieval"], other)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_a_run_and_its_export_score_alike(features, unbroken, tmp_path):
    of_run = pipeline.evaluate_retrieval(unbroken, features, workers=0)
    pipeline.export(unbroken, tmp_path)
    assert pipeline.evaluate_retrieval(tmp_path, features, workers=2, batch_size=7) == of_run
    assert of_run.clips == of_run.queries > 60 and of_run.scores != of_run.chance
