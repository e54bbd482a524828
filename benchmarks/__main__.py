"""`python -m benchmarks cpu|gpu|host [--json]`: every figure is a ratio or a time from this one run."""

import argparse
import importlib
import json
import sys

import torch

from benchmarks.setting import Setting, in_new_process
from datamodules.core.errors import UserError
from pipeline.core.devices import pick_device
from pipeline.models.common.registry import ARCHITECTURES

PARTS = {
    "univl": "univl_step",
    "models": "model_steps",
    "decoding": "decoding",
    "loader": "feature_loader",
    "training": "train_overhead",
    "memory": "memory_growth",
}
"""Each module has `measure`, which gives figures, and `table`, which prints them as the docs hold them."""
_ON_A_GPU = ("univl", "models")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu", "host"], help="host needs no GPU, and times its host")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), help="all on a CPU, and the first two on a GPU")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="bf16 where the hardware has it, else fp32")
    parser.add_argument("--rounds", type=int, help="timed steps of each kind (3 on a CPU, 10 on a GPU)")
    parser.add_argument("--groups", type=int, help="in a UniVL step, in place of the usual number")
    parser.add_argument("--profile", action="store_true", help="list each model's costliest operators")
    parser.add_argument("--models", nargs="+", choices=list(ARCHITECTURES), help="for host; by default all")
    options = parser.parse_args()
    if options.device == "host":
        host = importlib.import_module("benchmarks.host_budget")
        measured = host.measure(options.models or list(ARCHITECTURES), options.profile)
        print(host.table(measured), file=sys.stderr if options.json else sys.stdout)
        if options.json:
            print(json.dumps(measured))
        return
    try:
        device = pick_device("cuda" if options.device == "gpu" else "cpu")
    except UserError:
        parser.error("this host shows no CUDA GPU")
    on_gpu = device.type == "cuda"
    precision = options.precision or ("bf16" if on_gpu or torch.cpu._is_avx512_bf16_supported() else "fp32")
    setting = Setting(device, precision, options.rounds or (10 if on_gpu else 3), options.groups, options.profile)  # type: ignore[arg-type]
    figures: dict[str, float] = {}
    for name in options.only or (_ON_A_GPU if on_gpu else PARTS):
        print(f"measuring {name}", file=sys.stderr)
        part = importlib.import_module(f"benchmarks.{PARTS[name]}")
        figures |= (own := in_new_process(part.measure, setting))
        print(part.table(own, setting), end="\n\n", file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(json.dumps({"precision": precision, **figures}))


if __name__ == "__main__":
    main()
