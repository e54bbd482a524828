"""`vidlang doctor` finds each fault in its own row. Its checks are forks, so patches reach them."""

import http.server
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist

import pipeline.jobs.job  # noqa: F401 (once here, and not in every fork)
from launch.cli import main
from launch.processes.local import reserved_port, vidlang_command
from launch.subcommands.doctor import _write
from pipeline.checkpoint.store import CheckpointStore
from pipeline.doctor import checks, examination, hardware, kernels
from pipeline.doctor.checks import DEVICES, SAVE, STORE, Check, Finding
from pipeline.doctor.redaction import Redactor
from pipeline.layers import vocabulary
from pipeline.layers.kernels import attention
from pipeline.training import optimizer
from pipeline.training.performance import self_check
from tests import cuda_lane
from tests.processes import children, is_running, started
from tests.support import cli, vidlang, wait_for

pytestmark = pytest.mark.slow
on_lane = pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))
GLOO, NCCL = "collectives (gloo)", "collectives (NCCL)"
ALL = {check.name: check for check in checks.CHECKS}
AFTERWARDS = Check("afterwards", lambda trial: Finding("ran"), 20)


@pytest.fixture(autouse=True)
def _in_own_folders(tmp_path, monkeypatch):
    for name in ("here", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(examination, "_STRAGGLER_SECONDS", 0.5)


@pytest.fixture
def only(monkeypatch):
    return lambda *some: monkeypatch.setattr(checks, "CHECKS", [ALL.get(one, one) for one in some])


@pytest.fixture
def doctor(capfd):
    """The rows by name. The exit status must agree with them."""

    def run(*flags):
        status, output, errors = cli(capfd, "doctor", "--json", "--device", "cpu", *flags)
        report = json.loads(output)
        is_sound = all(row["status"] != "failed" for row in report["checks"])
        assert (status, report["ok"]) == ((0, True) if is_sound else (3, False)), errors
        return rows_of(report)

    return run


def rows_of(report):
    return {row["name"]: row for row in report["checks"]}


def statuses(rows):
    return [row["status"] for row in rows.values()]


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_two_sound_ranks_pass_and_leave_the_store_as_it_was(features, tmp_path, capfd):
    store = shutil.copytree(features, tmp_path / "store [1]")
    (store / "step-00000001").mkdir()
    (store / "step-00000001" / "mine").write_text("kept")
    before = files(store)
    flags = ["--device", "cpu", "--devices", 2, "--shards", store, "--checkpoint.folder", store]
    status, table, _ = cli(capfd, "doctor", *flags)
    report = json.loads(Path("vidlang-doctor.json").read_text())
    rows = rows_of(report)
    assert status == 0 and (report["format"], report["version"], report["ok"]) == ("vidlang-doctor", 1, True), table
    passed = [DEVICES, GLOO, STORE, SAVE, "SDPA", "vocabulary loss", "fused Adam"]
    assert [name for name, row in rows.items() if row["status"] != "skipped"] == passed
    assert all([rank["status"] for rank in rows[name]["ranks"]] == ["ok", "ok"] for name in passed)
    assert all(f"\n{name} " in table and row["detail"] for name, row in rows.items())
    rates = [rank["figures"]["read_mb_per_s"] for rank in rows[STORE]["ranks"]]
    assert rows[STORE]["slowest"]["rank"] == rates.index(min(rates)) and "page cache" not in rows[STORE]["detail"]
    assert report["versions"]["torch"] in torch.__version__ and len(report["ranks"]) == 2
    assert files(store) == before and not list((tmp_path / "temporary").glob("vidlang*"))


def test_with_no_flag_but_json_it_writes_no_file_and_says_what_it_read(doctor, only):
    only(GLOO, STORE, SAVE)
    rows = doctor()
    assert statuses(rows) == ["skipped", "ok", "ok"] and "page cache" in rows[STORE]["detail"]
    assert not list(Path().iterdir())


def with_gradient_scaled(function):
    def corrupted(*arguments, **options):
        result = function(*arguments, **options)
        return result.detach() + 1.1 * (result - result.detach())

    return corrupted


def ignoring(function, *names):
    return lambda *arguments, **options: function(*arguments, **options | dict.fromkeys(names))


@pytest.mark.parametrize(
    ("name", "module", "attribute", "corrupt", "reason"),
    [
        ("SDPA", attention.F, "scaled_dot_product_attention", with_gradient_scaled, "the gradient of"),
        ("SDPA", attention.F, "scaled_dot_product_attention", lambda f: ignoring(f, "attn_mask"), "relative error"),
        ("SDPA", kernels, "attend", lambda f: lambda *a, **k: f(*a, **k) * torch.nan, "error of inf"),
        ("vocabulary loss", vocabulary, "_within", lambda f: lambda labels, *a: f(labels + 1, *a), "relative error"),
        ("fused Adam", torch, "_fused_adamw_", lambda f: ignoring(f, "grad_scale"), "the update"),
        ("fused Adam", torch, "_fused_adamw_", lambda f: ignoring(f, "found_inf"), "the update"),
    ],
)
def test_a_corrupted_kernel_fails(doctor, only, monkeypatch, name, module, attribute, corrupt, reason):
    only(name, AFTERWARDS)
    monkeypatch.setattr(module, attribute, corrupt(getattr(module, attribute)))
    rows = doctor()
    assert statuses(rows) == ["failed", "ok"] and reason in rows[name]["detail"]


def on_rank(rank, act):
    """A patch of `all_gather`, which the collectives begin with."""
    gather = dist.all_gather_into_tensor

    def patched(gathered, own):
        return gather(gathered, act(own) if dist.get_rank() == rank else own)

    return patched


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda own: os.kill(os.getpid(), signal.SIGKILL), "rank 1 on {host}: its process was ended by SIGKILL"),
        (lambda own: own + 1, "ranks 0-1 on {host}: got wrong values from all_gather (from ranks [1])"),
    ],
)
def test_a_rank_that_dies_or_sends_wrong_values_is_named(doctor, only, monkeypatch, act, reason):
    only(GLOO, AFTERWARDS)
    monkeypatch.setattr(dist, "all_gather_into_tensor", on_rank(1, act))
    rows = doctor("--devices", 2)
    assert statuses(rows) == ["failed", "ok"]
    assert rows[GLOO]["detail"].startswith(reason.format(host=socket.gethostname()))


@pytest.mark.acceptance
def test_a_rank_whose_device_fails_is_left_out_of_the_save(doctor, only):
    def devices(trial):
        return hardware.devices(replace(trial, accelerator="cuda", local_rank=99) if trial.rank == 0 else trial)

    only(Check(DEVICES, devices, 20), GLOO, SAVE)
    rows = doctor("--devices", 2)
    assert statuses(rows) == ["failed", "ok", "ok"] and rows[DEVICES]["failed_ranks"] == [0]
    assert [rank["status"] for rank in rows[SAVE]["ranks"]] == ["skipped", "ok"]


def test_a_rank_that_has_no_gpu_among_ranks_that_do_fails(doctor, only):
    only(Check(DEVICES, lambda trial: Finding(facts={"torch": "2", "device": ["cpu", "cuda:1"][trial.rank]}), 20))
    assert doctor("--devices", 2)[DEVICES]["failed_ranks"] == [0]


def test_a_stuck_store_is_cut_short_and_its_stack_reported(doctor, only, tmp_path):
    only(replace(ALL[STORE], seconds=0.5), AFTERWARDS)
    os.mkfifo(tmp_path / "manifest.json")  # Opening it waits for ever, as on a stuck mount.
    rows = doctor("--shards", tmp_path)
    assert statuses(rows) == ["failed", "ok"]
    assert "did not finish" in rows[STORE]["detail"] and "in read_file" in rows[STORE]["ranks"][0]["log"]


def test_checks_that_all_hang_share_the_time_limit_and_leave_no_process(doctor, only, tmp_path, monkeypatch):
    def hang(trial):
        with (tmp_path / "ids").open("a") as ids:
            print(os.getpid(), subprocess.Popen(["sleep", "3600"]).pid, file=ids)
        time.sleep(3600)

    monkeypatch.setattr(examination, "_CLEANING_SECONDS", 0)
    only(*(Check(name, hang, 3600) for name in "abc"))
    assert statuses(doctor("--time_limit", 11)) == ["failed"] * 3
    ids = [int(word) for word in (tmp_path / "ids").read_text().split()]
    assert ids and not any(map(is_running, ids))


def test_damaged_and_missing_shards_fail_and_foreign_ones_get_no_index(doctor, only, features, tmp_path):
    only(STORE)
    store = shutil.copytree(features, tmp_path / "store")
    os.truncate(store / "shard-000004.tar", 1024)
    assert "shard-000004.tar has 1024 bytes" in doctor("--shards", store)[STORE]["detail"]
    assert "found no shards" in doctor("--shards", tmp_path / "nothing")[STORE]["detail"]
    for path in store.glob("*.json"):
        path.unlink()
    before = files(store)
    assert doctor("--shards", store)[STORE]["status"] == "ok" and files(store) == before
    assert doctor("--shards", f"pipe:cat {store}/shard-00000{{0..2}}.tar")[STORE]["status"] == "ok"


def test_a_folder_that_cannot_be_written_fails_the_save(doctor, only, tmp_path):
    only(SAVE, AFTERWARDS)
    rows = doctor("--checkpoint.folder", "/proc")  # Permissions would not stop root.
    assert statuses(rows) == ["failed", "ok"] and "cannot write to /proc/vidlang-doctor-" in rows[SAVE]["detail"]
    assert "there is no folder" in doctor("--checkpoint.folder", tmp_path / "a" / "b")[SAVE]["detail"]
    assert not (tmp_path / "a").exists()


def test_a_resume_that_loses_the_moments_fails_and_is_cleared_away(doctor, only, tmp_path, monkeypatch):
    step = optimizer.Adam.step

    def forgetting(self, *arguments, **options):
        if vars(self).setdefault("is_new", True):  # Only a resumed job has moments at its first step.
            self.state.clear()
        self.is_new = False
        return step(self, *arguments, **options)

    only(SAVE)
    monkeypatch.setattr(optimizer.Adam, "step", forgetting)
    assert "the loss of step 4 is" in doctor("--checkpoint.folder", ".")[SAVE]["detail"]
    assert not list(Path().iterdir())


@pytest.mark.acceptance
def test_a_rank_that_dies_while_saving_leaves_nothing_in_the_store(doctor, only, monkeypatch):
    commit = CheckpointStore.commit

    def dying(*arguments):
        commit(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    only(SAVE)
    monkeypatch.setattr(CheckpointStore, "commit", dying)
    row = doctor("--checkpoint.folder", ".", "--devices", 2)[SAVE]
    assert row["failed_ranks"][0] == 0 and "SIGKILL (while training and saving)" in row["detail"]
    assert not list(Path().iterdir())


def test_a_deputy_does_not_replace_the_report_that_rank_0_has_just_written():
    out = Path("report.json").absolute()
    for rank in (0, 8):
        assert _write(out, json.dumps({"format": "vidlang-doctor", "by": rank}), rank, seconds=600)
    assert [json.loads(Path(name).read_text())["by"] for name in (out, "report-rank-8.json")] == [0, 8]


def test_the_report_goes_elsewhere_sooner_than_over_another_file(only, tmp_path, capfd):
    only(AFTERWARDS)
    Path("notes.json").write_text("mine")
    status, table, errors = cli(capfd, "doctor", "--out", "notes.json")
    (spare,) = (tmp_path / "temporary").glob("vidlang*")
    assert status == 3 and "afterwards" in table and str(spare) in errors and json.loads(spare.read_text())["ok"]
    assert Path("notes.json").read_text() == "mine"
    assert [cli(capfd, "doctor", "--out", "new/report.json")[0] for _ in range(2)] == [0, 0]


class Refusing(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    do_HEAD = do_GET


def test_no_secret_reaches_the_report(only, capfd, monkeypatch):
    def leak(trial):
        print(os.environ["HF_TOKEN"])
        raise RuntimeError(f"refused {os.environ['HF_TOKEN']} at {os.environ['NCCL_PLUGIN']}")

    only(STORE, Check("leak", leak, 20))
    monkeypatch.setenv("HF_TOKEN", "hf_hush1")
    monkeypatch.setenv("NCCL_AUTH", "hush2")
    monkeypatch.setenv("NCCL_PLUGIN", "https://me:hush3@127.0.0.1/?signature=hush4")
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for shards in (f"http://me:hush5@127.0.0.1:{server.server_port}/set", "pipe:echo -H 'Bearer hush6' >&2; false"):
            status, output, _ = cli(capfd, "doctor", "--shards", shards, "--json")
            assert status == 3 and "hush" not in output and statuses(rows_of(json.loads(output))) == ["failed"] * 2
            assert json.loads(output)["environment"]["NCCL_DEBUG"] == "WARN"
        server.shutdown()


def test_a_password_is_hidden_outside_its_url_too():
    redact = Redactor(["s3://me:pass%2Fword@bucket/a?token=abcdef&x=1"], {"USE_KEY": "1"})
    assert redact({"a": ["pass/word, abcdef and 1", 2]}) == {"a": ["***, *** and 1", 2]}


def launched(ranks, *flags, absent=()):
    """Exit statuses of examiners that a launcher started, one to a host, which it does not end if one dies."""

    def examiner(rank, port):
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), SLURMD_NODENAME=f"n{rank}")
        sys.exit(main(["doctor", "--device", "cpu", *flags]))

    with reserved_port() as port:
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=examiner, args=(rank, port)) for rank in range(ranks) if rank not in absent]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()
    return [process.exitcode for process in processes], rows_of(json.loads(Path("vidlang-doctor.json").read_text()))


def signalling(rank, number, trial):
    if trial.rank == rank:
        os.kill(os.getppid(), number)
        time.sleep(3600)
    return Finding("lived")


def test_a_dead_host_is_named_and_the_others_go_on_together(only):
    only(Check("fatal", partial(signalling, 2, signal.SIGKILL), 0.5), GLOO, AFTERWARDS)
    codes, rows = launched(3)
    assert codes == [3, 0, -signal.SIGKILL]
    assert all(row["detail"].startswith("rank 2 on n2: gave no answer") for row in rows.values())
    assert [rank["status"] for rank in rows[GLOO]["ranks"]] == ["ok", "ok", "failed"]


def test_when_rank_0_dies_another_host_reports(only):
    only(GLOO, Check("fatal", partial(signalling, 0, signal.SIGKILL), 20), AFTERWARDS)
    codes, rows = launched(2)
    assert codes == [-signal.SIGKILL, 3] and rows["afterwards"]["detail"].startswith("rank 0 on n0: gave no answer")
    assert rows[GLOO]["ranks"][1]["status"] == rows["afterwards"]["ranks"][1]["status"] == "ok"


def test_a_rank_that_never_comes_is_not_waited_for(only, monkeypatch):
    only(GLOO, AFTERWARDS)
    monkeypatch.setattr(examination, "_ROLL_CALL_SECONDS", 1)
    codes, rows = launched(2, absent=[1])
    assert codes == [3] and [row["failed_ranks"] for row in rows.values()] == [[1], [1]]


def test_sigterm_ends_it_with_a_report(only):
    only(Check("stopped", partial(signalling, 0, signal.SIGTERM), 20), AFTERWARDS, replace(AFTERWARDS, name="last"))
    codes, rows = launched(2)
    assert codes == [3, 0] and statuses(rows) == ["failed", "failed", "skipped"]
    assert "stopped by SIGTERM" in rows["stopped"]["detail"]


def under_torchrun(port, *flags):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [*torchrun, *address, *vidlang_command(), "doctor", "--device=cpu", *flags]


@pytest.mark.acceptance
@pytest.mark.parametrize("victim", [0, 1])
def test_when_torchrun_ends_the_job_for_a_dead_rank_the_report_names_it(tmp_path, victim):
    with reserved_port() as port, started(under_torchrun(port), tmp_path / "log") as torchrun:
        wait_for(lambda: f"checking {SAVE}" in (tmp_path / "log").read_text())
        os.kill(children(torchrun.pid)[victim], signal.SIGKILL)
        assert torchrun.wait() != 0
    rows = rows_of(json.loads(Path("vidlang-doctor.json").read_text()))
    assert rows[GLOO]["status"] == "ok" and rows[SAVE]["failed_ranks"][0] == victim


@pytest.mark.acceptance
def test_it_reads_from_s3_and_saves_there_and_leaves_the_bucket_as_it_was(features, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with reserved_port() as port:
        endpoint, log = f"http://127.0.0.1:{port}", tmp_path / "moto.log"
        dummies = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
        confined = {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "ENDPOINT_URL": endpoint}
        for name, value in (dummies | confined).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        with started([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], log):
            wait_for(lambda: "Running on" in log.read_text())
            store = fsspec.filesystem("s3", endpoint_url=endpoint, use_listings_cache=False)
            store.mkdir("bucket")
            store.put(str(features), "bucket/set", recursive=True)
            before = store.find("bucket")
            flags = ["--shards=s3://bucket/set", "--checkpoint.folder=s3://bucket/set", "--devices=2", "--device=cpu"]
            rows = rows_of(json.loads(vidlang("doctor", "--json", *flags)))
            assert rows[STORE]["status"] == rows[SAVE]["status"] == "ok" and store.find("bucket") == before
            assert "vidlang-doctor-" in log.read_text()


@pytest.mark.acceptance
def test_it_runs_under_torchrun():
    with reserved_port() as port:
        done = subprocess.run(under_torchrun(port, "--json"), stdout=subprocess.PIPE, check=True)
    rows = rows_of(json.loads(done.stdout))
    assert [rank["status"] for name in (GLOO, SAVE) for rank in rows[name]["ranks"]] == ["ok"] * 4


def test_layers_that_differ_from_the_plain_path_fail(doctor, only, monkeypatch):
    only("graph-replayed layers", "compiled layers")
    monkeypatch.setattr(checks.Trial, "device", lambda trial: torch.device("cuda"))
    monkeypatch.setattr(kernels, "pick_precision", lambda *_: "bf16")
    monkeypatch.setattr(self_check, "check_stacks", lambda device, precision, compile, graphs: compile * graphs)
    rows = doctor()
    assert (
        statuses(rows) == ["ok", "failed"]
        and "its graph has a relative error of 1" in rows["compiled layers"]["detail"]
    )


def doctor_on_lane(names):
    checks.CHECKS = [replace(ALL[name], seconds=200) for name in names]
    torch.utils.deterministic.fill_uninitialized_memory = False  # The lane forgets DDP's sizes at the next kernel.
    main(["doctor", "--time_limit=550"])
    return json.loads(Path("vidlang-doctor.json").read_text()), cuda_lane.counts().contexts


@on_lane
@pytest.mark.parametrize(
    ("gpus", "name"),
    [(2, SAVE), (1, "graph-replayed layers"), pytest.param(1, "compiled layers", marks=pytest.mark.acceptance)],
)
def test_on_gpus_the_checks_that_compare_the_device_with_itself_run_to_their_end(gpus, name):
    report, _ = cuda_lane.run(partial(doctor_on_lane, [name]), devices=gpus)
    assert [rank["status"] for rank in report["checks"][0]["ranks"]] == ["ok"] * gpus, report["checks"]


@on_lane
@pytest.mark.parametrize(
    ("gpus", "names"),
    [
        (2, [NCCL, "SDPA", "flash attention", "vocabulary loss", "fused Adam"]),
        pytest.param(1, ["flex attention"], marks=pytest.mark.acceptance),
    ],
)
def test_on_gpus_whose_kernels_do_nothing_each_check_runs_to_its_comparison_and_fails(gpus, names):
    report, own_contexts = cuda_lane.run(partial(doctor_on_lane, [DEVICES, *names]), devices=gpus)
    assert [rank["device"] for rank in report["ranks"]] == [f"cuda:{n}" for n in range(gpus)] and not own_contexts
    for row in report["checks"][1:]:
        reason = "got wrong values" if row["name"] == NCCL else "relative error"
        assert [(rank["status"], reason in rank["detail"]) for rank in row["ranks"]] == [("failed", True)] * gpus, row
