"""Each command in the docs, on stand-in data. Training is cut short, and a paper recipe becomes the tiny one."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import datamodules
from launch.cli import main
from tests.pipeline.streams.test_dense_captions import save_captioner
from tests.speech import said, write_with_sound
from tests.test_docs import PAGES, ROOT

OTHER_PAGES = [page for page in PAGES if page.name not in ("README.md", "tutorial.md")]  # See test_tutorial.py.
ELSEWHERE = {
    "msrvtt.md": "tests/acceptance/test_msrvtt.py runs the page",
    "formats.md": "tests/datamodules/formats/test_documented_formats.py runs the page",
    "speed.md python": "tests/acceptance/test_speed.py runs it",
    "make ": "tests/acceptance/test_installation.py runs the demo, and the rest are these tests",
    "source .venv/bin/activate": "make demo creates it",
    "adding-a-model.md": "tests/pipeline/models/test_outside_model.py installs and trains the example",
    "python -m benchmarks host": "tests/acceptance/test_speed.py runs it",
    "python -m tests.cuda_lane": "tests/cuda_lane trains on it",
    "doctor.md": "doctor's own tests run it, alone and through Slurm",
    "tracking.md": "tests/pipeline/tracking/test_tracking*.py run such jobs, the login, the sync and the page's sweep",
    "vidlang import vatt": "tests/pipeline/models/test_vatt_reference.py installs TensorFlow and runs it",
    "s3d_howto100m.pth": "tests/pipeline/backbones/test_imported_on_video.py runs each command with a stand-in",
    "--weights univl-authors": "tests/launch/comparing/test_published.py runs both plans",
    "torchrun": "tests/launch/processes/test_processes.py runs it on two nodes",
    "export TORCH": "the same",
    "https://host/": "tests/datamodules/shards/test_stores.py reads signed URLs on loopback",
    "prepare webdataset": "tests/datamodules/preparation/test_tar_streams.py converts every kind of stream",
    "VIDLANG_OUTAGE_SECONDS=": "tests/datamodules/shards/test_outages.py sets it, against an S3 on loopback",
}
CHANGES = {
    "/paper": "/tiny",
    "--out narrated/": "--out narrated/ --model openai/whisper-tiny",
    "--devices 8": "--devices 2",
    "--ranks 8": "--ranks 2",
    "--rank 3 --world_size 64": "--rank 0 --world_size 1",
    # torchvision's weights come from a host of its own, which tests do not reach.
    "resnet152+s3d": "resnet18+s3d --weights published+random",
    "resnet152+r3d_18": "resnet18+r3d_18",
    "--backbone resnet152 ": "--backbone resnet18 ",
    "--backbone detr": "--backbone detr --size 96",
    "--backbone captioner": "--backbone captioner --weights small-blip",
}
REMOTE = re.compile("://|pipe:")  # A page's placeholder host must never be contacted. List its command in ELSEWHERE.
SHORT = "--steps 2 --stages.all.global_batch_size 16 --stages.all.group_size 2 --wandb.mode disabled"
ADDED = {
    r"^(train|launch) ": SHORT,
    r"^(train|launch slurm|bench) univl/(tiny|msrvtt|youcook2).*(ht100m|--init)": "--video.train_backbone false",
    r"^train univl/(msrvtt|youcook2)": "--data.max_tokens 32 --video.max_frames 8 --model.cross_video_offset 48",
    r"--nodes": "--dry_run",  # tests/launch/processes/test_slurm.py submits both kinds of job.
    r"^compare ": "--steps 1 --jobs 2",
    r"^bench ": "--seconds 0.1",
}


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    synopsis = re.compile(r"\b(RECIPE|FORMAT|SHARDS|TASK)\b")
    return [
        re.sub(r"^sbatch .*--wrap '(.*)'$", r"\1", line)
        for line in lines
        if not synopsis.search(line) and not any(mark in f"{page.name} {line}" for mark in ELSEWHERE)
    ]


def test_every_command_in_the_docs_is_one_that_some_test_runs():
    commands = [command for page in OTHER_PAGES for command in commands_in(page)]
    assert len(commands) > 30 and [command for command in commands if not command.startswith("vidlang ")] == []
    assert not [command for command in commands if REMOTE.search(command)]


def run(commands):
    for command in commands:
        assert not REMOTE.search(command), command
        command = shlex.join(shlex.split(command, comments=True)[1:])
        for written, used in CHANGES.items():
            command = command.replace(written, used)
        command += "".join(f" {flags}" for pattern, flags in ADDED.items() if re.search(pattern, command))
        assert main(shlex.split(command)) == 0, command


def write_datasets(names):
    """HowTo100M, MSR-VTT and YouCook2 in their own layouts, with features of every video."""
    lines = {"start": [0.0, 1.0], "end": [1.0, 2.0], "text": ["chop the onion", "stir it"]}
    Path("caption.json").write_text(json.dumps(dict.fromkeys(names, lines)))
    Path("held-out.txt").write_text(names[0])
    sentences = [{"video_id": name, "caption": "a man cooks", "sen_id": n} for n, name in enumerate(names)]
    clips = [{"video_id": name, "category": 0, "split": "train"} for name in names]
    Path("MSRVTT_data.json").write_text(json.dumps({"videos": clips, "sentences": sentences}))
    Path("MSRVTT_train.9k.csv").write_text("\n".join(["video_id", *names]))
    rows = [f"ret{n},msr{n},{name},a man cooks" for n, name in enumerate(names)]
    Path("MSRVTT_JSFUSION_test.csv").write_text("\n".join(["key,vid_key,video_id,sentence", *rows]))
    steps = [{"segment": [0, 2], "id": 0, "sentence": "chop the onion"}]
    videos = {
        name: {"duration": 3, "subset": ("training", "validation")[n % 2], "recipe_type": "1", "annotations": steps}
        for n, name in enumerate(names)
    }
    Path("youcookii_annotations_trainval.json").write_text(json.dumps({"database": videos}))
    for folder in ("s3d", "msrvtt-s3d", "youcook2-s3d"):
        Path(folder).mkdir()
        for name in names:
            np.save(f"{folder}/{name}.npy", np.random.default_rng(0).normal(size=(3, 16)))


@pytest.fixture(scope="module")
def workspace(synthetic, shared, tmp_path_factory):
    """What the pages take to be there."""
    import torchvision

    folder = tmp_path_factory.mktemp("workspace")
    with chdir(folder):
        shutil.copytree(synthetic.parent, "videos", ignore=shutil.ignore_patterns("*.csv"))
        shutil.copy(synthetic, "captions.csv")
        clips = sorted(Path("videos").glob("*.mp4"))
        shutil.copy(clips[0], "clip.mp4")
        write_datasets([clip.stem for clip in clips])
        Path("labels.csv").write_text("video,label\n" + "".join(f"{c.name},{n % 2}\n" for n, c in enumerate(clips)))
        for split in ("train", "val", "test"):
            datamodules.prepare("table", "labels.csv", "videos", f"ucf-{split}", workers=0)
        shutil.copy(synthetic, "dense.csv")
        save_captioner("small-blip")
        Path("talks").mkdir()
        for number, text in enumerate(["First we chop the onions.", "Now pour in the water."]):
            write_with_sound(Path(f"talks/{number}.mp4"), said(text))
        datamodules.prepare("videos", None, "talks", "shards-test", workers=0)
        Path("test-features").symlink_to("features")
        Path("test-shards").symlink_to("shards")
        torch.save(torchvision.models.video.r3d_18().state_dict(), "r3d.pth")
        files = {"univl": "univl.pretrained.bin", "hero": "hero-tv-ht100.pt", "vlm": "checkpoint_best.pt"}
        for model, name in (files | {"clipbert": "clipbert_image_text_pretrained.pt"}).items():
            torch.save(load_file(shared / "reference" / model / "weights.safetensors"), name)
        Path("config.json").write_text(json.dumps({"num_attention_heads": 4, "max_video_len": 6}))
        Path("plan.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/comparing.md").read_text(), re.S)[1])
        run(
            [
                "vidlang prepare table --annotations captions.csv --videos videos/ --out shards/",
                "vidlang extract shards/ --backbone resnet18 --out features/",
                "vidlang train univl/small --shards features/ --out runs/first",
                "vidlang export runs/first --out model/",
            ]
        )
    return folder


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("without_java")
@pytest.mark.parametrize("page", [page for page in OTHER_PAGES if commands_in(page)], ids=lambda page: page.name)
def test_a_pages_commands_run(page, workspace, tmp_path, monkeypatch):
    made = {out.rstrip("/") for command in commands_in(page) for out in re.findall(r"--out (\S+)", command)}
    for entry in workspace.iterdir():
        if entry.name not in {*made, "runs"}:
            (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.chdir(tmp_path)
    if page.name == "reproducing.md":  # Its launch is only a dry run here.
        Path("runs").mkdir()
        real = main

        def training_too(arguments):
            if arguments[0] == "launch":
                assert real(["train", *arguments[2:7], *shlex.split(SHORT), "--video.train_backbone=false"]) == 0
            return real(arguments)

        monkeypatch.setitem(globals(), "main", training_too)
    run(commands_in(page))


def test_the_decoding_example_runs(synthetic, tmp_path, monkeypatch):
    shutil.copy(next(synthetic.parent.glob("*.mp4")), tmp_path / "clip.mp4")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "decoding.md").read_text(), re.DOTALL)[1], names := {})
    assert (names["frames"].shape, names["sound"].shape) == ((2, 224, 224, 3), (32000,))
