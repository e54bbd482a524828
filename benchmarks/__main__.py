"""`python -m benchmarks cpu|gpu [--json]`: every figure is a ratio or a time from this one run."""

import argparse
import json

import torch

from benchmarks import univl_step
from datamodules.errors import UserError
from pipeline.devices import pick_device


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="bf16 where the hardware has it, else fp32")
    parser.add_argument("--rounds", type=int, help="timed steps of each kind (3 on a CPU, 30 on a GPU)")
    options = parser.parse_args()
    try:
        device = pick_device("cuda" if options.device == "gpu" else "cpu")
    except UserError:
        parser.error("this host shows no CUDA GPU")
    has_bf16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    precision = options.precision or ("bf16" if has_bf16 else "fp32")
    figures = univl_step.measure(device, precision, options.rounds or (30 if device.type == "cuda" else 3))  # type: ignore[arg-type]
    if options.json:
        print(json.dumps({"precision": precision, **figures}))
        return
    print(f"| UniVL step, {precision} | vidlang | Stock, padded to 48 + 64 | Stock, padded to the longest | MFU |")
    print("|---|---|---|---|---|")
    for stage in (1, 2):
        row = {key.partition("_")[2]: value for key, value in figures.items() if key.startswith(f"univl{stage}")}
        others = [f"{row[f'{kind}_seconds']:.3g} s ({row[f'vs_{kind}']:.2f} times)" for kind in ("padded", "longest")]
        print(f"| Stage {stage} | {row['seconds']:.3g} s | {' | '.join(others)} | {row['mfu']:.0%} |")


if __name__ == "__main__":
    main()
