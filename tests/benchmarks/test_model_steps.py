"""The GPU benchmark's code, run on a CPU at a small size."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, sys
for name in "av decord webdataset jsonargparse braceexpand timm wandb deepspeed pyarrow pycocoevalcap".split():
    sys.modules[name] = None
import torch
from benchmarks import __main__, model_steps, univl_step
from benchmarks.setting import Setting
small = {"model.width": 48, "model.heads": 4, "model.feedforward_width": 16}
small |= {"stages.all.global_batch_size": 2, "stages.all.group_size": 2}
own = {
    "vatt": {"model.video_layers": 1, "model.audio_layers": 1, "model.text_layers": 1, "video.size": 32},
    "clipbert": {"video.size": 64, "model.cnn": "resnet18"},
    "victor": {"model.queue_size": 64},
    "videobert": {"model.tree_levels": 2},
}
model_steps.tokenizer_of = lambda size, real=model_steps.tokenizer_of: real(200)
setting, figures = Setting(torch.device("cpu"), "fp32", 1), {}
for name in model_steps.ARCHITECTURES:
    figures |= model_steps.measure_model(name, setting, small | own.get(name, {}))
print(json.dumps([figures, model_steps.table(figures, setting)]))
"""


@pytest.mark.acceptance
def test_every_models_row_needs_only_what_a_bare_gpu_host_has():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures, table = json.loads(done.stdout)
    assert len(figures) == 60 and min(figures.values()) > 0 and len(table.splitlines()) == 12
