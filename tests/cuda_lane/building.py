"""Compiles the double, and gives the environment that puts a process on it."""

import ctypes.util
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"

# Calls that double/*.c does not define get a stub. These succeed and do nothing,
HARMLESS = re.compile(
    r"__cuda\w+|\w+Destroy\w*|(cublas|cudnn|cudaFunc|cuFunc|cuCtx)\w*Set\w+|cudnnBackendFinalize|cuInit|cuModuleUnload"
    r"|cuLogs\w+|cuTensorMapEncode\w+|cudaDeviceEnablePeerAccess|cudaProfiler\w+|nccl(Group(Start|End)|Comm(Abort|Finalize))"
)
# these launch on the stream of the handle that is their first argument, and the rest fail and print their name.
OPERATIONS = re.compile(
    r"cublas(Gemm|Dot|[SDCZH](gemm|gemv|dot|trsm))\w*|cudnnBackendExecute|cudnnBatchNormalization(Forward|Backward)\w+"
)
# Each library's code for "not supported".
ERRORS = {"cublas": 15, "cudnn": 3000, "cufft": 16, "cusolver": 9, "cusparse": 10, "nccl": 5, "cu": 801}


def _package(name: str) -> Path:
    spec = find_spec(name)
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else Path(os.devnull)


def _includes() -> list[Path]:
    """The last supplies only crt/, which NVIDIA's runtime wheel leaves out."""
    wheels = [_package("nvidia") / name / "include" for name in ("cu13", "cudnn", "nccl")]
    return [*wheels, _package("triton") / "backends/nvidia/include"]


@cache
def unavailable() -> str | None:
    """Why the lane cannot run here, if it cannot."""
    if sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("nm")):
        return "the CUDA lane needs Linux, gcc and nm"
    if not (_package("torch") / "lib/libtorch_cuda.so").exists() or not all(path.exists() for path in _includes()):
        return "the CUDA lane needs torch's CUDA 13 build, with its NVIDIA and Triton wheels"
    if "CUDA_LANE_DEVICES" not in os.environ and ctypes.util.find_library("nvidia-ml"):
        return "the CUDA lane cannot hide a real GPU driver from torch"
    return None


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed while building the CUDA lane:\n{done.stderr}")
    return done.stdout


def _stubs() -> str:
    """Weak definitions of all that torch imports from NVIDIA's libraries, and of the whole driver API for Triton."""
    imports = _output("nm", "-D", "--undefined-only", *sorted((_package("torch") / "lib").glob("*.so")))
    names = re.findall(r" U ((?:__cuda|cuda|cublas|cudnn|cufft|cusolver|cusparse(?!Lt)|nccl)\w+)", imports)
    names += re.findall(r"CUresult\s+(cu\w+)\s*\(", _output("gcc", "-E", _includes()[0] / "cuda.h"))
    lines = ["int lane_missing(const char *, int), lane_launch_on(void *, const char *, int);"]
    for name in sorted(set(names)):
        error = next((code for prefix, code in ERRORS.items() if name.startswith(prefix)), 0)
        result = f'lane_missing("{name}", {error})'
        if HARMLESS.fullmatch(name):
            result = "0"
        elif OPERATIONS.fullmatch(name):
            result = f'lane_launch_on(handle, "{name}", {error})'
        lines.append(f"__attribute__((weak)) int {name}(void *handle) {{ return {result}; }}")
    return "\n".join(lines)


@cache
def library() -> Path:
    """The compiled double, built once for each version of its sources and of torch."""
    if reason := unavailable():
        raise RuntimeError(reason)
    sources = sorted((HERE / "double").iterdir())
    inputs = [*sources, Path(__file__), _package("torch") / "version.py"]
    folder = HERE / "__pycache__" / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            stubs, built = Path(temporary, "stubs.c"), Path(temporary, LIBRARY)
            stubs.write_text(_stubs())
            # The version script keeps the double's helpers from shadowing functions of the process.
            flags = ["-shared", "-fPIC", "-O1", "-Wall", "-ftls-model=initial-exec", f"-Wl,-soname,{LIBRARY}"]
            flags += [f"-Wl,--version-script,{HERE / 'double/exports.map'}"]
            flags += [f"-isystem{path}" for path in _includes()]
            _output("gcc", *flags, "-o", built, stubs, *(path for path in sources if path.suffix == ".c"))
            built.replace(folder / LIBRARY)
    return folder / LIBRARY


def environment(devices: int = 1, memory_gb: float = 80) -> dict[str, str]:
    """The variables to add to a child process's, so that it sees this many H100s of this many GiB."""
    return {
        "LD_PRELOAD": _first_in("LD_PRELOAD", library()),
        "PYTHONPATH": _first_in("PYTHONPATH", HERE / "startup"),
        "TRITON_LIBCUDA_PATH": str(library().parent),
        "CUDA_LANE_DEVICES": str(devices),
        "CUDA_LANE_MEMORY_GB": str(memory_gb),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
    }


def _first_in(variable: str, path: Path) -> str:
    return ":".join(dict.fromkeys(filter(None, [str(path), *os.environ.get(variable, "").split(":")])))
