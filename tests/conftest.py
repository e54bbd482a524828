import gc
import logging
import os
import signal
import socket
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings

from tests import warm_start

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo")
# Should a test go online by mistake, it meets a port of ours on which nothing listens.
_NO_SERVER = socket.socket()
_NO_SERVER.bind(("127.0.0.1", 0))
for variable in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
    os.environ[variable] = f"http://127.0.0.1:{_NO_SERVER.getsockname()[1]}"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Run inside a Slurm job, the tests must not take it for theirs and requeue it.
for variable in [name for name in os.environ if name.startswith("SLURM_")]:
    del os.environ[variable]
# Under nohup, jobs would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and numerical references."""
    if not os.environ.get("VIDLANG_TEST_DATA"):
        pytest.skip("VIDLANG_TEST_DATA does not name the folder of real data and references")
    return Path(os.environ["VIDLANG_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    """Seven unequal shards of 60 narrated videos, as 12-wide features."""
    from tests.support import write_feature_shards

    return write_feature_shards(tmp_path_factory.mktemp("features"), [3, 14, 7, 1, 20, 6, 9])


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """The table of 24 real MP4s with two captions each, which lie beside it."""
    from launch.subcommands.demo_clips import shuffled_scenes, write_clips

    return write_clips(tmp_path_factory.mktemp("synthetic"), shuffled_scenes(0)[:24], seed=0)


@pytest.fixture(scope="session")
def videos(synthetic, tmp_path_factory):
    """Those MP4s as three shards."""
    from datamodules import prepare

    out = tmp_path_factory.mktemp("videos")
    prepare("table", synthetic, synthetic.parent, out, shard_records=10, workers=0)
    return out


@pytest.fixture(scope="session")
def narrated(tmp_path_factory):
    """Video shards of 12 records with timed captions, among them the awkward ones that every model must survive."""
    from tests.every_model import write_narrated_shards

    return write_narrated_shards(tmp_path_factory.mktemp("narrated"))


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    """Where the learning checks keep the demo's shards and runs. Name one in VIDLANG_TEST_DEMO to use it again."""
    return Path(os.environ.get("VIDLANG_TEST_DEMO") or tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def unbroken(features, tmp_path_factory):
    """A finished run of 20 steps with dropout on. Its first stage ends at step 12."""
    from tests.support import train_toy

    out = tmp_path_factory.mktemp("unbroken")
    train_toy(features, out)
    return out


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    from tests.object_store import loopback_s3

    with loopback_s3(tmp_path_factory.mktemp("s3") / "moto.log") as store:
        yield store


@pytest.fixture
def s3(_s3_server):
    """An S3 on loopback that this process and its children use. `s3.url` is an empty bucket of this test's own."""
    with _s3_server.in_use():
        yield _s3_server


@pytest.fixture
def wandb_server(tmp_path, monkeypatch, caplog):
    """A W&B server on loopback, to which this process and its children are logged in."""
    import wandb

    from tests.wandb_server import WandbServer

    caplog.set_level(logging.INFO, "vidlang")
    wandb.teardown()  # The client reads its settings once.
    with WandbServer(tmp_path / "home") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
        wandb.teardown()


@pytest.fixture
def without_java(monkeypatch):
    """METEOR takes ten seconds to start."""
    monkeypatch.setattr("pipeline.tasks.language.captioning.has_java", lambda: False)


@pytest.fixture(autouse=True)
def _own_caches(tmp_path_factory, monkeypatch, request):
    base = tmp_path_factory.getbasetemp() / "caches" / f"{hash(request.node.nodeid):x}"
    monkeypatch.setenv("VIDLANG_CACHE", str(base / "data"))
    monkeypatch.setenv("VIDLANG_INDEX_CACHE", str(base / "indexes"))


@pytest.fixture(autouse=True)
def _process_state_restored():
    """The command line sets up logging and holds signals back, as befits a process of its own."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    yield
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    for name in ("vidlang", "datamodules"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True


@pytest.fixture(autouse=True)
def _cold_if_marked(request):
    is_cold = request.node.get_closest_marker("cold") or request.node.get_closest_marker("acceptance")
    with warm_start.cold() if is_cold else nullcontext():
        yield


def pytest_configure():
    warm_start.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def pytest_collection_modifyitems(items):
    """Files that start ranks go first, so that no worker is left alone with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports leave little garbage, and looking for it takes seconds.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logfinish():
    """Training collects garbage twice a stage, and need not walk all that earlier tests imported or cached."""
    gc.collect()
    gc.freeze()
