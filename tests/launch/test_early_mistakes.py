"""A mistake is named before torch is imported, in the words that the command itself has for it."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import pipeline
from launch import early_checks, mistakes
from launch.cli import main
from launch.processes.local import vidlang_command
from pipeline.models.common.registry import ARCHITECTURES, find_architecture, find_sections
from pipeline.recipe_loading import parse_recipe
from tests.support import cli

# Each command runs in a fork of one interpreter that has not imported torch. Its body only says that it was reached.
WITHOUT_TORCH = """
import io, json, os, sys
import datamodules.preparation.preparing, launch.cli, launch.early_checks, pipeline.doctor.children
launch.cli.build_parser = lambda built=launch.cli.build_parser(): built
launch.mistakes._SECONDS = 300
for name in launch.early_checks.CHECKS:
    setattr(launch.commands, f"run_{name}", lambda options: 0)
for line in sys.stdin.read().splitlines():
    if not os.fork():
        sys.stderr = io.StringIO()
        status = launch.cli.main(json.loads(line))
        print(json.dumps([status, sys.stderr.getvalue(), "torch" in sys.modules]), flush=True)
        os._exit(0)
    os.wait()
"""
TRAIN = "train univl/tiny --shards shards --out new"
TUNE = "train finetune/retrieval --shards shards --out new"
EVALUATE = "evaluate retrieval export --shards shards"
MISTAKES = [
    "train univl/tinny --shards shards --out new",
    "train missing.yaml --shards shards --out new",
    "train file --shards shards --out new",
    "train univl/tiny --out new",
    "train univl/paper --print_config --model.dropuot 0",
    *(f"{TRAIN} --{flag} {path}" for flag in ("shards", "val_shards", "init") for path in ("nowhere", "file", "empty")),
    f"{TRAIN} --shards shards::nowhere",
    f"{TRAIN} --shards 'shards/shard-{{000000..000009}}.tar'",
    f"{TRAIN} --shards 'empty/{{0..3}}.tar'",
    f"{TRAIN} --shards no-tars",
    f"{TRAIN} --init rnus/first",
    f"{TRAIN} --out file",
    f"{TRAIN} --out file/run",
    f"{TRAIN} --out file/run --dry_run",
    f"{TRAIN} --steps x",
    f"{TRAIN} --steps 0",
    f"{TRAIN} --strategy foo",
    f"{TRAIN} --trainer.sed 1",
    f"{TRAIN} --trianer.seed 1",
    f"{TRAIN} --model.dropuot 0",
    f"{TRAIN} --model.dropout 2",
    f"{TRAIN} --data.bag_size many",
    f"{TRAIN} --stages.jiont.steps 1",
    f"{TRAIN} --stages.joint.objectives.mml 1",
    f"{TRAIN} --stages.joint.global_batch_size 7",
    TUNE,
    f"{TUNE} --init nowhere",
    f"{TUNE} --init export --model.dropuot 0",
    f"{TUNE} --init run --data.max_tokens x",
    f"{TUNE} --init run --trainer.sed 1",
    f"{TUNE} --init run --task.name retreival",
    "launch slurm univl/tiny --nodes 1 --shards nowhere --out new --dry_run",
    "prepare tabel --annotations file --videos empty --out new",
    "prepare table --annotations nowhere --videos empty --out new --for univl/tiny",
    "prepare table --annotations file --videos nowhere --out new",
    "prepare table --annotations file --videos empty --out new --for univl/tinny",
    "check nowhere",
    "extract nowhere --backbone colours --out new",
    "extract videos --backbone colours --out file",
    "extract videos --backbone colours --out new --device gpu",
    "extract videos --backbone s3d --out made --weights nowhere.pth",
    "extract videos --backbone verbs --out made --verbs nowhere",
    "extract videos --backbone caption_file --out made --annotations nowhere",
    "extract videos --backbone caption_file --out made --annotations file --format tabel",
    "vocabulary videobert/tiny --shards nowhere --out new",
    "vocabulary videobert/tiny --shards shards --out file",
    "preview univl/tiny --shards nowhere",
    "preview univl/tiny --shards shards --out new",
    "preview univl/tiny --shards shards --stage jiont",
    "fetch univl/papers",
    "bench univl/tiny --shards nowhere",
    "bench univl/tiny --shards shards --init nowhere",
    "evaluate retrieval nowhere --shards shards",
    f"{EVALUATE} --shards nowhere",
    f"{EVALUATE} --task.beems 1",
    f"{EVALUATE} --model.width 1",
    f"{EVALUATE} --device gpu",
    f"{EVALUATE} --out file",
    "search nowhere dog videos",
    "search export dog nowhere.mp4",
    "caption export nowhere.mp4",
    "caption export videos --task.beams x",
    "compare youcook2 --shards shards --test_shards shards --out new",
    "compare youcook2 --weights nowhere --shards shards --test_shards shards --out new",
    "compare tinny --shards shards --test_shards shards --out new",
    "compare plan.yaml --shards shards --test_shards nowhere --out new",
    "compare plan.yaml --shards shards --test_shards shards --out file",
    "export nowhere --out new",
    "export run --out export",
    "export run --out file/export",
    "import univl nowhere.pth --out new",
    "import univle export/model.safetensors --out new",
    "demo --model univle",
    "demo --out file",
]
SOUND = [
    TRAIN,
    f"{TRAIN} --init run/checkpoints/step-00000020",
    f"{TRAIN} --init run/checkpoints --shards 'file://$PWD/shards/shard-{{000000..000002}}.tar::foreign'",
    f"{TRAIN} --init memory://model --shards 'pipe:touch ran' --val_shards memory://shards",
    f"{TRAIN} --init deleted --out run",
    f"{TRAIN} --init deleted --checkpoint.folder run/checkpoints",
    f"{TUNE} --init deleted --out run",
    f"{TUNE} --init export --model.heads 1 --model.temperature 0.1",
    "train univl/tiny --print_config --shards nowhere --init nowhere",
    "launch slurm doctor --nodes 1 --shards nowhere",
    "extract videos --backbone detr --weights owner/model --out new/deep",
    f"{EVALUATE} --task.test_clips 2 --out new",
    "compare plan.yaml --shards shards --val_shards unused --test_shards shards --out new",
    "compare youcook2 --weights export own=run --shards shards --test_shards shards --out new",
]


@pytest.fixture(scope="module")
def folder(features, videos, unbroken, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    for name, target in {"shards": features, "videos": videos, "run": unbroken}.items():
        (folder / name).symlink_to(target)
    for name in ("empty", "foreign", "no-tars"):
        (folder / name).mkdir()
    (folder / "file").write_text("video,caption\n")
    (folder / "foreign" / "0.tar").symlink_to(videos / "shard-000000.tar")
    (folder / "no-tars" / "manifest.json").symlink_to(features / "manifest.json")
    (folder / "plan.yaml").write_text("{models: {a: univl/tiny}, tasks: {retrieval: {}}}")
    pipeline.export(unbroken, folder / "export")
    return folder


@pytest.fixture(scope="module")
def early(folder):
    """For each command: its status, its message, and whether torch was imported."""
    before, commands = set(folder.glob("*/*")) | set(folder.iterdir()), [*MISTAKES, *SOUND]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH],
        input="\n".join(json.dumps(shlex.split(one.replace("$PWD", str(folder)))) for one in commands),
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert set(folder.glob("*/*")) | set(folder.iterdir()) == before
    assert len(done.stdout.splitlines()) == len(commands), done.stderr
    return dict(zip(commands, map(json.loads, done.stdout.splitlines()), strict=True))


def test_each_mistake_gets_the_commands_own_message_without_torch(folder, early, capfd, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # This process has torch, so here the commands find the mistakes themselves.
    late = {command: cli(capfd, *shlex.split(command)) for command in MISTAKES}
    assert {status for status, _, _ in late.values()} == {2}
    assert {command: early[command] for command in MISTAKES} == {c: [2, late[c][2], False] for c in MISTAKES}


def test_a_sound_command_is_let_through(early):
    assert {command: early[command] for command in SOUND} == {command: [0, "", False] for command in SOUND}


def test_the_installed_command_imports_no_torch_for_a_missing_path(tmp_path):
    python, script = vidlang_command()
    command = [python, "-X", "importtime", script, *shlex.split(TRAIN)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 2 and "found no shards" in done.stderr and "numpy" in imported and "torch" not in imported


def test_checks_that_block_or_fail_are_left_to_the_command(monkeypatch):
    monkeypatch.setattr(mistakes, "_SECONDS", 0.2)
    monkeypatch.setattr(mistakes, "_can_save_time", lambda: True)
    for checks in (lambda _: signal.pause(), lambda _: __import__("torch"), lambda _: 1 / 0):
        monkeypatch.setitem(early_checks.CHECKS, "fetch", checks)
        assert main(["fetch", "univl/tiny"]) == 0


def test_every_architectures_recipe_is_parsed_without_torch():
    names = [f"{name}/{size}" for name in ARCHITECTURES for size in ("tiny", "paper")]
    code = "import sys; from pipeline.recipe_loading import parse_recipe as p; sys.modules['torch'] = None\n"
    code += "for name in sys.argv[1:]: print(p(name))"
    printed = subprocess.run([sys.executable, "-c", code, *names], stdout=subprocess.PIPE, text=True).stdout
    assert printed.splitlines() == [str(parse_recipe(name)) for name in names]
    for name in ARCHITECTURES:
        assert find_sections(name) == (find_architecture(name).config_class, find_architecture(name).data_class)
