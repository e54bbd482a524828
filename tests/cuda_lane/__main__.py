"""Runs a command on the lane: `python -m tests.cuda_lane --devices 2 vidlang train univl/tiny ...`."""

import argparse
import os

from tests.cuda_lane import environment

parser = argparse.ArgumentParser(prog="python -m tests.cuda_lane", description=__doc__)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--memory_gb", type=float, default=80)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
os.execvpe(given.program, [given.program, *given.arguments], os.environ | environment(given.devices, given.memory_gb))
