"""The tracker with the real W&B client, against a server on loopback."""

import json
import math
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import wandb

from pipeline.config.sections import WandbConfig
from pipeline.tracking import Tracker, sender
from tests.processes import children, descendants, is_running
from tests.support import wait_for, wandb_history
from tests.tracked_job import QUICK, Job

pytestmark = pytest.mark.slow

STEP = "trainer/global_step"


@pytest.fixture
def server(wandb_server, monkeypatch):
    for name in ("X_DISABLE_MACHINE_INFO", "DISABLE_GIT"):
        monkeypatch.setenv(f"WANDB_{name}", "true")
    monkeypatch.setenv("WANDB_X_SAVE_REQUIREMENTS", "false")
    monkeypatch.setattr(sender, "_CHECK_SECONDS", QUICK["_CHECK_SECONDS"])
    monkeypatch.setattr(sender, "_STALLED_CHECKS", 600)
    return wandb_server


@pytest.fixture
def impatient(monkeypatch):
    """Shortens the timeouts that a test sits out."""
    return lambda *names: [monkeypatch.setattr(sender, f"_{name}_SECONDS", 1) for name in names]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def curve(first, last, scale=1):
    return [(step, scale / step) for step in range(first, last + 1)]


def only_run(server):
    (run,) = server.runs.values()
    assert [row["_step"] for row in run.history] == list(range(len(run.history)))
    return run


def wait_for_step(server, step):
    wait_for(lambda: any(run.summary.get(STEP) == step for run in list(server.runs.values())), 60)


def wait_until_confirmed(server, job):
    wait_for_step(server, job.step)
    journal = job.tracker._sender.journal
    wait_for(lambda: journal.after(journal.notes["sent"]) == journal.rows_end, 60)


def printed_command(caplog):
    return shlex.split(caplog.records[-1].getMessage().partition("run: ")[2])


def test_restarts_make_one_run_without_the_steps_that_they_replay(server, folder):
    job = Job(folder, project="mine", group="ours").train(5)
    job.tracker.log(5, {"val/R@1": 3.0})
    job.tracker.log_examples(5, "val/examples", [{"caption": "a", "rank": 1}])
    job.end(preempted=True)
    assert only_run(server).state == "preempted"

    job = Job(folder, 3).train(5)
    job.tracker.log(5, {"val/R@1": 3.0})
    job.tracker.log_examples(5, "val/examples", [{"caption": "a", "rank": 1}])
    job.train(7).end(failed=True)
    assert only_run(server).state == "failed"

    Job(folder, 6).train(9).end()
    run = only_run(server)
    assert (run.id, run.project, run.state, run.fields["groupName"]) == ("first", "mine", "finished", "ours")
    assert (folder / "wandb_id").read_text() == "first\n" and run.config["trainer"] == {"seed": 1}
    assert run.curve == curve(1, 9) and [row[STEP] for row in run.history] == [1, 2, 3, 4, 5, 5, 5, 6, 7, 8, 9]
    table = json.loads(run.files[run.history[6]["val/examples"]["path"]])
    assert table == {"columns": ["caption", "rank"], "data": [["a", "1"]]}
    assert not list(folder.glob("wandb/offline-run-*"))


def test_steps_that_come_again_with_other_values_are_sent_again(server, folder):
    job = Job(folder).train(3).train(4, scale=math.inf)
    job.forget_after(2)
    job.tracker.rewind(2)
    job.train(5).end(preempted=True)
    Job(folder, 3).train(6, scale=2).end()
    run = only_run(server)
    assert run.curve == [*curve(1, 3), (4, math.inf), *curve(3, 5), *curve(4, 6, scale=2)]
    assert (run.history[4][STEP], run.history[4]["rollback/to_step"]) == (2, 2)


def test_each_alert_arrives_once_whatever_its_title(server, folder):
    job = Job(folder).train(1)
    job.tracker.alert("Restarted", "once")
    job.tracker.alert("Restarted", "twice")
    job.tracker.alert("x" * 100, "why", severe=True)
    job.end(failed=True)
    Job(folder, 1).end()
    assert only_run(server).alerts == [
        {"title": "Restarted", "text": "once", "severity": "WARN"},
        {"title": "Restarted", "text": "twice", "severity": "WARN"},
        {"title": "x" * 60 + "...", "text": "x" * 100 + "\nwhy", "severity": "ERROR"},
    ]


def test_a_job_that_starts_in_an_outage_goes_online_when_it_ends(server, folder, impatient, caplog):
    impatient("REQUEST")
    server.outage = True
    job = Job(folder).train(3)
    job.tracker.alert("Restarted", "in the outage")
    wait_for(lambda: list(folder.glob("wandb/offline-run-*")))
    server.outage = False
    wait_for_step(server, 3)
    job.train(5).end()
    run = only_run(server)
    assert run.curve == curve(1, 5) and [alert["text"] for alert in run.alerts] == ["in the outage"]
    assert caplog.text.count("The W&B server cannot be used") == 1 and "wandb sync" not in caplog.text


def test_a_run_that_the_server_refuses_to_open_is_logged_offline(server, folder):
    server.refused = ["UpsertBucket"]
    job = Job(folder).train(3)
    wait_for(lambda: list(folder.glob("wandb/offline-run-*")))
    job.end(preempted=True)
    assert [(row[STEP], row["loss"]) for row in wandb_history(folder)] == curve(1, 3)


def test_an_outage_in_the_middle_leaves_no_gap(server, folder):
    job = Job(folder).train(2)
    wait_for_step(server, 2)
    server.outage, before = True, len(server.requests)
    job.train(4)
    wait_for(lambda: any("file_stream" in request for request in server.requests[before:]))
    server.outage = False
    job.train(6).end()
    assert only_run(server).curve == curve(1, 6)


def test_a_job_that_ends_in_an_outage_prints_the_command_that_uploads_the_rest(server, folder, impatient, caplog):
    job = Job(folder).train(3)
    wait_until_confirmed(server, job)
    impatient("REQUEST", "FINISH")
    server.outage = True
    job.train(6).tracker.alert("Stopped", "by a signal")
    job.end(preempted=True)
    assert "up to step 6, is not on the server" in caplog.text and caplog.records[-1].levelname == "WARNING"

    server.outage = False
    subprocess.run([sys.executable, "-m", *printed_command(caplog)], check=True)
    run = only_run(server)
    assert (run.curve, run.state, len(run.alerts)) == (curve(1, 6), "preempted", 1)


def test_offline_segments_continue_each_other_when_synced(server, folder):
    Job(folder).train(2).end(preempted=True)
    Job(folder, 2, mode="offline").train(5).end(preempted=True)
    Job(folder, 4, mode="offline").train(8).end()
    server.sync(folder)
    assert (only_run(server).curve, only_run(server).state) == (curve(1, 8), "finished")
    Job(folder, 7).train(10).end()
    assert only_run(server).curve == curve(1, 10)


def test_an_online_job_sends_what_was_logged_offline_and_a_later_sync_adds_nothing(server, folder):
    Job(folder, mode="offline").train(4).end(preempted=True)
    Job(folder, 4).train(6).end()
    server.sync(folder)
    assert (only_run(server).curve, only_run(server).state) == (curve(1, 6), "finished")


@pytest.mark.parametrize("when", ["between jobs", pytest.param("during a job", marks=pytest.mark.acceptance)])
def test_a_run_deleted_on_the_server_is_replaced_with_its_whole_history(server, folder, impatient, caplog, when):
    job = Job(folder).train(3)
    wait_until_confirmed(server, job)
    if when == "between jobs":
        job.end(preempted=True)
    server.delete("first")
    impatient("INIT", "FINISH")
    if when == "between jobs":
        job = Job(folder, 3)
        wait_for(lambda: server.runs)
    job.train(5).end()
    Job(folder, 5).train(6).end()
    run = only_run(server)
    assert run.curve == curve(1, 6) and (folder / "wandb_id").read_text() == f"{run.id}\n"
    assert f"The W&B run first was deleted on the server, so its history goes to a new run, {run.id}" in caplog.text


def test_an_id_written_by_the_user_gets_the_whole_history(server, folder):
    Job(folder).train(2).end(preempted=True)
    (folder / "wandb_id").write_text("chosen")
    Job(folder, 2).train(3).end()
    assert {run.id: run.curve for run in server.runs.values()} == {"first": curve(1, 2), "chosen": curve(1, 3)}


@pytest.mark.acceptance
def test_rows_that_the_client_gave_up_on_are_sent_again(server, folder, monkeypatch):
    job = Job(folder).train(2)
    wait_until_confirmed(server, job)
    server.refused, before = ["file_stream"], len(server.requests)
    job.train(4)
    wait_for(lambda: any("file_stream" in request for request in server.requests[before:]))
    server.refused = []
    monkeypatch.setattr(sender, "_STALLED_CHECKS", 20)
    wait_for_step(server, 4)
    job.end()
    assert only_run(server).curve == curve(1, 4)


@pytest.mark.parametrize("mode", ["auto", pytest.param("offline", marks=pytest.mark.acceptance)])
def test_a_client_whose_process_is_ended_is_started_again(server, folder, mode):
    """Slurm signals every process of a step, whatever its group."""
    others = children(os.getpid())
    job = Job(folder, mode=mode).train(3)
    wait_for(lambda: list(folder.glob("wandb/*run-*/*.wandb")) and job.tracker._sender._started.is_set())
    (core,) = [child for child in children(os.getpid()) if child not in others]
    os.kill(core, signal.SIGKILL)
    job.train(6).end(preempted=True)
    server.sync(folder)
    assert only_run(server).curve == curve(1, 6)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_row_of_which_only_the_summary_arrived_is_sent_again(server, folder, steps):
    Job(folder).train(steps).end()
    only_run(server).streams["wandb-history.jsonl"].popitem()
    Job(folder, steps).train(4).end()
    (run,) = server.runs.values()
    assert run.curve == curve(1, 4)


DAMAGE = {
    "no id": lambda folder: (folder / "wandb_id").unlink(),
    "cut id": lambda folder: (folder / "wandb_id").write_text("fir"),
    "garbled id": lambda folder: (folder / "wandb_id").write_bytes(b"fi\xff/st\n"),
    "no wandb folder": lambda folder: shutil.rmtree(folder / "wandb"),
    "cut journal": lambda folder: os.truncate(folder / "wandb/journal", 300),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_files_do_not_split_or_repeat_the_history(server, folder, damage):
    Job(folder).train(4).end(preempted=True)
    DAMAGE[damage](folder)
    Job(folder, 4).train(6).end()
    assert only_run(server).curve == curve(1, 6) and (folder / "wandb_id").read_text() == "first\n"


def test_an_altered_line_of_the_journal_is_replaced_from_the_metrics(server, folder):
    Job(folder, mode="offline").train(4).end(preempted=True)
    journal = folder / "wandb/journal"
    journal.write_bytes(journal.read_bytes().replace(b'"loss": 0.5,', b'"loss": 0.6,'))
    Job(folder, 4).train(5).end()
    assert sorted(only_run(server).curve) == curve(1, 5)


def test_a_wandb_folder_that_cannot_be_written_stops_nothing(server, folder, caplog):
    (folder / "wandb").write_text("in the way")
    Job(folder).train(2).end()
    assert caplog.text.count("W&B failed") == 1 and "the same command sends them" in caplog.text
    (folder / "wandb").unlink()
    Job(folder, 2).train(3).end()
    assert only_run(server).curve == curve(1, 3)


def test_a_disabled_tracker_writes_only_the_id_and_a_later_job_sends_its_steps(server, folder):
    Job(folder, mode="disabled").train(2).end(preempted=True)
    assert sorted(path.name for path in folder.iterdir()) == ["metrics.jsonl", "wandb_id"] and not server.requests
    Job(folder, 2).train(3).end()
    assert only_run(server).curve == curve(1, 3)


def test_an_evaluation_in_a_runs_folder_leaves_the_run_alone(server, folder):
    Job(folder, mode="offline").train(2).end()
    kept = {path: path.read_bytes() for path in (folder / "wandb_id", folder / "wandb/journal")}
    tracker = Tracker(WandbConfig())
    tracker.open(folder, "scores", {}, continuing=False)
    tracker.log(0, {"test/R@1": 5.0})
    tracker.close(failed=False)
    assert (only_run(server).id, [row["test/R@1"] for row in only_run(server).history]) == ("scores", [5.0])
    assert kept == {path: path.read_bytes() for path in kept} and not list(folder.glob("wandb/*/*.synced"))


@pytest.mark.parametrize(("mode", "segments"), [("offline", 1), ("disabled", 0)])
def test_the_users_choice_of_mode_in_the_clients_settings_is_kept(server, folder, monkeypatch, mode, segments):
    monkeypatch.delenv("WANDB_MODE")
    (server.home / "wandb").mkdir()
    (server.home / "wandb/settings").write_text(f"[default]\nmode = {mode}\n")  # What `wandb offline` writes.
    monkeypatch.chdir(server.home)
    Job(folder).train(2).end()
    assert server.requests == [] and len(list(folder.glob("wandb/offline-run-*"))) == segments


def test_a_login_to_a_private_host_counts(server, folder, monkeypatch):
    login = [sys.executable, "-m", "wandb", "login", "--host", server.url, os.environ["WANDB_API_KEY"]]
    monkeypatch.delenv("WANDB_API_KEY")
    subprocess.run(login, check=True)
    assert server.url in (server.home / "config/settings").read_text()
    monkeypatch.delenv("WANDB_BASE_URL")
    assert wandb.setup().settings.base_url == server.url
    Job(folder).train(2).end()
    assert only_run(server).curve == curve(1, 2)


@pytest.mark.parametrize(("key", "why"), [("", "No W&B key was found. "), ("short", "The W&B key cannot be used")])
def test_without_a_usable_key_it_logs_offline_and_says_why(server, folder, monkeypatch, caplog, key, why):
    monkeypatch.setenv("WANDB_API_KEY", key)
    Job(folder).train(2).end()
    assert why in caplog.text and server.requests == [] and len(wandb_history(folder)) == 2
    assert printed_command(caplog) == ["wandb", "sync", *map(str, folder.glob("wandb/offline-run-*"))]


def save_and_prune(job, folder, step):
    checkpoint = folder / "checkpoints" / f"step-{step}"
    checkpoint.mkdir(parents=True)
    (checkpoint / "weights").write_bytes(bytes([step]) * 200_000)
    job.tracker.log_checkpoint(str(checkpoint), step)
    shutil.rmtree(checkpoint)


def stored_weights(*folders):
    """The steps of the weights that take up room under these folders."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sorted(path.read_bytes()[0] for path in files if path.stat().st_size == 200_000)


def uploaded_weights(server):
    committed = [artifact for artifact in server.artifacts if artifact.get("committed")]
    return {a["metadata"]["step"]: set(a["files"].get("weights", b"")) for a in committed}


def test_checkpoints_outlive_retention_until_they_are_uploaded_and_leave_no_copy(server, folder):
    job = Job(folder, log_checkpoints=True)
    save_and_prune(job, folder, 1)
    wait_for(lambda: uploaded_weights(server) and not stored_weights(folder))
    server.outage, before = True, len(server.requests)
    save_and_prune(job, folder, 2)
    wait_for(lambda: "ArtifactType" in server.requests[before:])
    for step in range(3, 8):
        save_and_prune(job, folder, step)
    assert stored_weights(folder) == [2, 5, 6, 7] and stored_weights(server.home) == []
    server.outage = False
    job.tracker.log_checkpoint("s3://bucket/step-8", 8)
    job.end()
    uploaded = uploaded_weights(server)
    assert list(uploaded) == list(range(1, 9)) and all(uploaded[step] == {step} for step in (1, 2, 6, 7))
    assert server.artifacts[-1]["metadata"]["location"] == "s3://bucket/step-8"
    assert stored_weights(folder, server.home) == []


def test_an_offline_job_keeps_only_its_last_checkpoint_for_the_sync(server, folder, monkeypatch):
    monkeypatch.delenv("WANDB_DATA_DIR")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    job = Job(folder, mode="offline", log_checkpoints=True)
    job.tracker.log_examples(1, "val/examples", [{"caption": "a"}])
    for step in (1, 2):
        save_and_prune(job, folder, step)
    job.end()
    assert stored_weights(folder) == [2] and not list(server.home.rglob("staging/*"))
    server.sync(folder)
    server.artifacts[:] = [one for one in server.artifacts if "step" in one["metadata"]]  # Without the table.
    assert uploaded_weights(server) == {1: set(), 2: {2}}
    Job(folder, mode="offline").end()
    assert stored_weights(folder) == []


@pytest.fixture
def process(server, folder):
    """Starts a job in a process group of its own. It trains to each step that is written to it, and 0 ends it."""
    started = []

    def start(step, mode="auto"):
        command = [sys.executable, "-m", "tests.tracked_job", str(folder), str(step), mode]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        started.append(subprocess.Popen(command, cwd=Path(__file__).parents[3], **options))
        return started[-1]

    yield start
    for job in started:
        job.kill()
        job.communicate()


def train_to(job, step):
    print(step, file=job.stdin, flush=True)
    assert job.stdout.readline() == f"{step}\n"


def kill(job):
    family = descendants(job.pid)
    job.kill()
    job.wait()
    wait_for(lambda: not any(map(is_running, family)), 60)


def test_signals_to_the_group_a_suspension_and_a_kill_in_an_outage_lose_nothing(server, folder, process):
    job = process(0)
    train_to(job, 1)
    wait_for_step(server, 1)
    for step, number in enumerate((signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGSTOP), 2):
        train_to(job, step)
        os.killpg(job.pid, number)
    time.sleep(QUICK["_REQUEST_SECONDS"] * 1.2)
    os.killpg(job.pid, signal.SIGCONT)
    train_to(job, 6)
    wait_for_step(server, 6)
    server.outage = True
    train_to(job, 8)
    kill(job)
    server.outage = False
    Job(folder, 7).train(9).end()
    assert only_run(server).curve == curve(1, 9)


@pytest.mark.acceptance
def test_a_killed_offline_job_is_made_up_for_by_the_next(server, folder, process, monkeypatch):
    monkeypatch.setenv("WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL", "0.05")
    job = process(0, "offline")
    train_to(job, 4)
    wait_for(lambda: len(wandb_history(folder)) == 4)
    kill(job)
    Job(folder, 2, mode="offline").train(6).end()
    server.sync(folder)
    assert only_run(server).curve == curve(1, 6)


@pytest.mark.acceptance
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_kills_stops_outages_and_syncs_ends_in_one_whole_history(server, folder, process, seed):
    draw, step = random.Random(seed), 0
    for _ in range(12):
        server.outage = draw.random() < 0.3
        step = max(0, step - draw.randrange(4))
        job = process(step, draw.choice(["auto", "auto", "offline"]))
        for _ in range(3):
            train_to(job, step := step + draw.randrange(1, 5))
            time.sleep(draw.random() * 0.6)
            server.outage ^= draw.random() < 0.25
        if draw.random() < 0.5:
            kill(job)
        else:
            job.communicate("0\n")
        server.outage = False
        if draw.random() < 0.3:
            server.sync(folder)
    Job(folder, step, mode=draw.choice(["auto", "offline"])).train(step + 5).end()
    server.sync(folder)
    run = only_run(server)
    assert sorted(set(run.curve)) == curve(1, max(run.curve)[0]) and max(run.curve)[0] >= step + 5
    print(f"{len(run.curve) - len(set(run.curve))} of {len(run.curve)} rows came twice")


@pytest.mark.parametrize(("query", "is_recorded"), [("?sig=private", False), ("/private", True)])
def test_a_signed_url_in_the_command_line_does_not_reach_the_server(server, folder, monkeypatch, query, is_recorded):
    monkeypatch.delenv("WANDB_X_DISABLE_MACHINE_INFO")
    monkeypatch.setattr(sys, "argv", ["vidlang", "train", f"--shards=http://127.0.0.1/a.tar{query}"])
    tracker = Tracker(WandbConfig())
    tracker.open(folder, "run1", {})
    tracker.log(1, {"loss": 1.0})
    tracker.close(failed=False)
    assert ("private" in repr(only_run(server))) == is_recorded
