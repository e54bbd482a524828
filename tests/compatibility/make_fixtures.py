"""`python -m tests.compatibility.make_fixtures FOLDER` stores each format as this release writes it.

Run it for a new format version, into a new folder. An old folder is never written again. With `--callbacks`, it
stores only what callbacks add: a run with weight averaging and early stopping, and a Trainer's own `.ckpt`. With
`--towers`, it stores a run and an export that have a text tower, adapters, and shared and pruned layers.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

import datamodules
import pipeline
from launch.subcommands.demo_clips import shuffled_scenes, write_clips
from pipeline.checkpoint.store import CheckpointStore
from pipeline.models.common.registry import ARCHITECTURES
from tests.every_model import SHORT, forget_steps_after
from tests.image_text import write_text_model
from tests.stock import Fit
from tests.support import curve

TEXTS = ["a red circle moves left", "a blue square"]
SETTINGS = SHORT | {"model.dropout": 0, "model.width": 8, "model.heads": 2, "model.feedforward_width": 8}
ON_FEATURES = {"video.train_backbone": False, "video.backbone": "colours"}
RUN = SETTINGS | ON_FEATURES | {"checkpoint.every": 2}
WITH_CALLBACKS = RUN | {
    "stages.joint.steps": 0,
    "trainer.callbacks": [
        {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.5}},
        {"class_path": "EarlyStopping", "init_args": {"monitor": "loss", "patience": 4, "min_delta": 1000}},
    ],
}
WITH_TOWERS = RUN | {
    "stages.joint.steps": 0,
    "stages.all.objectives.tower_nce": 1,
    "stages.all.learning_rate": 0.01,
    "model.text_tower": "tower",
    "model.query_bank": 4,
    "model.share_modalities": True,
    "model.head_share": 0.5,
    "lora.rank": 1,
    "lora.parts": ["text_encoder"],
    "optimizer.average_decay": 0.5,
}
FEATURES = Path(__file__).with_name("version-2") / "features"


def records_of(location):
    return [json.loads(stored.record.to_json()) for stored in datamodules.ShardSet(location)]


def scores_of(model):
    return pipeline.load(model, device="cpu", workers=0).score(TEXTS, datamodules.ShardSet("features")).tolist()


def main(folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as scratch:
        table = write_clips(Path(scratch), shuffled_scenes(0)[:6], seed=0)
        datamodules.prepare("table", table, scratch, "videos", shard_records=4, workers=0)
        pipeline.extract("videos", "colours", "features", workers=0)
        for model in ARCHITECTURES:
            own = {} if model in ("vatt", "clipbert") else ON_FEATURES
            pipeline.train(f"{model}/tiny", "features", Path(scratch, model), SETTINGS | own | {"trainer.steps": 2})
            pipeline.export(shutil.copytree(Path(scratch, model), "trained"), f"exports/{model}")
            shutil.rmtree("trained")
    pipeline.train("univl/tiny", "features", "run", RUN)
    expected = {"records": records_of("videos"), "losses": [row["loss"] for row in curve("run")]}
    _leave_run_at_step_4()
    expected["features"] = [
        stored.features("colours").read(0, 1).tolist() for stored in datamodules.ShardSet("features")
    ]
    models = [*Path("exports").iterdir(), *Path("run/checkpoints").iterdir()]
    expected["scores"] = {str(model): scores_of(model) for model in sorted(models)}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


def _leave_run_at_step_4():
    forget_steps_after(Path("run"), 4)
    shutil.rmtree("run/checkpoints/step-00000002", ignore_errors=True)
    Path("run/.lock").unlink()
    for file in (Path("run/config.yaml"), Path("run/events.jsonl")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", "").replace(f'"{socket.gethostname()}"', '"host"'))
    store = CheckpointStore("run/checkpoints")
    store.write_claim(replace(store.claim(), folder="run"))


def with_callbacks(folder):
    folder.mkdir(exist_ok=True)
    shutil.copytree(FEATURES, folder / "features")
    os.chdir(folder)
    pipeline.train("univl/tiny", "features", "run", WITH_CALLBACKS)
    expected = {"losses": [row["loss"] for row in curve("run")], "finished": scores_of("run")}
    _leave_run_at_step_4()
    with tempfile.TemporaryDirectory() as scratch:
        callbacks = [EMAWeightAveraging(decay=0.5), saver := ModelCheckpoint(scratch, every_n_train_steps=4)]
        settings = {key: value for key, value in WITH_CALLBACKS.items() if key != "trainer.callbacks"}
        Fit("features", scratch, callbacks, settings)()
        saved = torch.load(saver.best_model_path, weights_only=True)
    del saved["callbacks"][saver.state_key]  # It holds this folder's path, as do the next.
    saved["vidlang"]["run"]["shards"]["location"] = "features"
    torch.save(saved, "step-4.ckpt")
    Path("stopped.json").write_text(json.dumps(expected | {"stopped": scores_of("run")}) + "\n")
    shutil.rmtree("features")


def with_towers(folder):
    shutil.copytree(FEATURES, folder / "features")
    os.chdir(folder)
    write_text_model("tower", [word for text in TEXTS for word in text.split()])
    pipeline.train("univl/tiny", "features", "run", WITH_TOWERS)
    pipeline.export("run", "export")
    expected = {"losses": [row["loss"] for row in curve("run")], "finished": scores_of("export")}
    _leave_run_at_step_4()
    Path("stopped.json").write_text(json.dumps(expected | {"stopped": scores_of("run")}) + "\n")
    shutil.rmtree("features")


if __name__ == "__main__":
    make = with_callbacks if "--callbacks" in sys.argv else with_towers if "--towers" in sys.argv else main
    make(Path(sys.argv[1]).absolute())
