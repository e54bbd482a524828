"""A run deletes only what it wrote and has replaced, and never starts again from nothing in silence."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import pipeline
from datamodules import UserError
from tests.ranks import AtStep, SignalDuring
from tests.support import assert_identical_runs, cli, curve, files_in, saved_steps, toy_arguments, train_toy

OFTEN = {"checkpoint.every": 2, "checkpoint.keep_last": 2}


@pytest.fixture(scope="module")
def stopped(features, tmp_path_factory):
    """At step 6, with the checkpoints of steps 3, 4 and 6. Those of 3 and 6 are milestones."""
    train_toy(
        features,
        out := tmp_path_factory.mktemp("stopped"),
        OFTEN | {"checkpoint.keep_every": 3},
        callbacks=[SignalDuring(6)],
    )
    return out


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def folder_of(run, step):
    return run / "checkpoints" / f"step-{step:08d}"


def test_checkpoints_that_have_lost_their_state_stop_the_job_and_are_not_touched(features, run, capfd):
    for state in run.glob("checkpoints/*/state.json"):
        state.unlink()
    before = files_in(run)
    status, _, errors = cli(capfd, "train", *toy_arguments(features, run, OFTEN))
    assert status == 2 and "step-00000006 is damaged: state.json is missing" in errors
    assert files_in(run) == before


def test_starting_over_keeps_every_old_file_and_is_another_run(features, run, unbroken, capfd):
    for state in run.glob("checkpoints/*/state.json"):
        state.unlink()
    before = files_in(run)
    assert cli(capfd, "train", *toy_arguments(features, run, OFTEN), "--start_over")[0] == 0
    assert_identical_runs(run, unbroken)
    after = files_in(run)
    assert {name for name, content in before.items() if content not in after.values()} == {".run.json"}
    assert after["wandb_id"] != before["wandb_id"]


def test_start_over_does_nothing_to_a_run_that_can_go_on(features, run):
    train_toy(features, run, OFTEN, start_over=True, callbacks=[SignalDuring(7)])
    assert not list(run.rglob("set-aside")) and len(curve(run)) == 7


@pytest.mark.parametrize("left", ["nothing", "an empty folder", "nothing, in a run with no events"])
def test_a_run_whose_checkpoint_folder_is_away_is_not_started_again(features, tmp_path, left, capfd):
    run, store = tmp_path / "run", tmp_path / "scratch" / "checkpoints"
    settings = {"checkpoint.folder": str(store)}
    train_toy(features, run, settings, callbacks=[SignalDuring(2)])
    store.parent.rename(tmp_path / "unmounted")
    if left == "an empty folder":
        store.mkdir(parents=True)
    elif left != "nothing":
        (run / "events.jsonl").unlink(missing_ok=True)
    before = files_in(run)
    for extra in ([], ["--dry_run"]):
        status, _, errors = cli(capfd, "train", *toy_arguments(features, run, settings), *extra)
        assert status == 2 and str(store) in errors and "--start_over" in errors
    assert files_in(run) == before and store.exists() == (left == "an empty folder")


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again_and_keeps_its_metrics(features, tmp_path):
    class Crash(AtStep):
        def act(self, module):
            raise MemoryError

    with pytest.raises(MemoryError):
        train_toy(features, tmp_path, callbacks=[Crash(2)])
    first = (tmp_path / "metrics.jsonl").read_bytes()
    train_toy(features, tmp_path, callbacks=[SignalDuring(1)])
    assert len(curve(tmp_path)) == 1 and (tmp_path / "set-aside" / "metrics.jsonl").read_bytes() == first


def test_a_milestone_whose_state_is_cut_is_kept_and_named(features, run, caplog):
    state = folder_of(run, 3) / "state.json"
    state.write_bytes(state.read_bytes()[:-1])
    before = files_in(state.parent)
    train_toy(features, run, OFTEN, callbacks=[SignalDuring(10)])
    assert files_in(state.parent) == before and caplog.text.count("step-00000003 is damaged") == 1


def test_what_others_put_among_the_checkpoints_is_left_alone_or_moved_aside(features, run, unbroken):
    theirs = {50000: "model.pt", 50001: "state.json", 4: "notes.txt", 8: "in the way.bin"}
    for step, name in theirs.items():
        folder_of(run, step).mkdir(exist_ok=True)
        (folder_of(run, step) / name).write_text(json.dumps({"step": step}))
    another_runs = shutil.copytree(folder_of(unbroken, 20), folder_of(run, 20))
    before = files_in(another_runs)

    train_toy(features, run, OFTEN, callbacks=[SignalDuring(14)])
    assert len(curve(run)) == 14 and files_in(another_runs) == before
    assert pipeline.load(run).weights.keys() and saved_steps(run) == [3, 6, 12, 14]
    assert all((folder_of(run, step) / theirs[step]).is_file() for step in (50000, 50001))
    assert list(files_in(folder_of(run, 4))) == ["notes.txt"]
    assert (run / "checkpoints" / "set-aside" / "step-00000008.1" / theirs[8]).is_file()


def test_a_new_run_leaves_another_programs_folder_alone(features, tmp_path):
    folder_of(tmp_path, 50000).mkdir(parents=True)
    for name in ("__0_0.distcp", ".metadata"):
        (folder_of(tmp_path, 50000) / name).write_text("theirs")
    assert train_toy(features, tmp_path, {"trainer.steps": 2}).finished
    assert set(files_in(folder_of(tmp_path, 50000)).values()) == {b"theirs"}


@pytest.mark.parametrize(("old", "new"), [('"step": 6', '"step": 4'), ('"position": 60', '"position": 20')])
def test_one_altered_digit_in_the_state_is_seen_and_the_checkpoint_before_is_used(
    features, run, unbroken, old, new, caplog
):
    state = folder_of(run, 6) / "state.json"
    state.write_text(state.read_text().replace(old, new))
    damaged = files_in(state.parent)
    train_toy(features, run, OFTEN, callbacks=[SignalDuring(8)])
    assert "step-00000006 is damaged: state.json has changed; using the checkpoint of step 4" in caplog.text
    assert curve(run) == curve(unbroken)[:8]
    assert files_in(run / "checkpoints" / "set-aside" / "step-00000006.1") == damaged


@pytest.mark.parametrize(
    ("first_stops", "second", "options"),
    [(True, {"trainer.seed": 1}, {"allow_changes": True}), (False, {}, {})],
    ids=["another seed", "nothing left to train"],
)
def test_a_second_run_is_refused_the_firsts_checkpoint_folder(features, tmp_path, first_stops, second, options):
    settings = {"checkpoint.folder": str(tmp_path / "shared"), "trainer.steps": 4}
    train_toy(features, tmp_path / "first", settings, callbacks=[SignalDuring(1)] * first_stops)
    before = files_in(tmp_path / "shared")
    with pytest.raises(UserError, match=f"belongs to the run in {tmp_path / 'first'}"):
        train_toy(features, tmp_path / "second", settings | second, **options)
    assert files_in(tmp_path / "shared") == before
    assert train_toy(features, tmp_path / "first", settings).finished


@dataclass(eq=False)
class Rival(AtStep):
    """Starts another run while this one trains."""

    shards: Path = None
    out: Path = None
    settings: dict = None

    def act(self, module):
        train_toy(self.shards, self.out, self.settings, callbacks=[SignalDuring(1)])


def test_a_second_run_is_refused_before_the_first_has_saved(features, tmp_path):
    settings = {"checkpoint.folder": str(tmp_path / "shared")}
    rival = Rival(1, shards=features, out=tmp_path / "second", settings=settings | {"trainer.seed": 1})
    with pytest.raises(UserError, match="belongs to the run in"):
        train_toy(features, tmp_path / "first", settings, callbacks=[rival])
    assert not curve(tmp_path / "second")


def test_a_job_whose_store_was_taken_over_from_another_host_stops_and_changes_nothing(features, tmp_path, monkeypatch):
    settings = {"checkpoint.folder": str(tmp_path / "shared"), "checkpoint.every": 2}
    monkeypatch.setattr(
        "pipeline.checkpoint.ownership.RunFolder", lambda path: None
    )  # Its disk is not seen from there.
    rival = Rival(1, shards=features, out=tmp_path / "second", settings=settings | {"trainer.seed": 1})
    with pytest.raises(UserError, match=f"a job in {tmp_path / 'second'} has taken over"):
        train_toy(features, tmp_path / "first", settings, callbacks=[rival])
    assert [path.name for path in (tmp_path / "shared").glob("step-*")] == ["step-00000001"]


def test_a_run_folder_that_cannot_be_written_for_a_while_loses_no_line(features, tmp_path, unbroken, caplog):
    metrics = tmp_path / "metrics.jsonl"

    class Fill(AtStep):
        def act(self, module):
            metrics.rename(tmp_path / "kept")
            metrics.symlink_to("/dev/full")

    class MakeRoom(AtStep):
        def act(self, module):
            (tmp_path / "kept").replace(metrics)

    train_toy(features, tmp_path, callbacks=[Fill(1), MakeRoom(3), SignalDuring(5)])
    assert curve(tmp_path) == curve(unbroken)[:5] and caplog.text.count("No space left") == 1
