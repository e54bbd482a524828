"""Reading TensorFlow's checkpoint format, with TensorFlow, in a process of its own.

TensorFlow can crash on a damaged file, and it would stay loaded beside torch in a program that goes on to train.
"""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from datamodules.core.errors import UserError

_CONVERT = """
import sys
import numpy as np
from safetensors.numpy import save_file
import tensorflow as tf

reader = tf.train.load_checkpoint(sys.argv[1])
types = reader.get_variable_to_dtype_map()
names = [name for name in types if types[name].is_floating and "/.OPTIMIZER_SLOT/" not in name]
save_file({name: np.asarray(reader.get_tensor(name), "float32") for name in names}, sys.argv[2])
"""


def read_tensorflow_checkpoint(prefix: Path) -> dict[str, Tensor]:
    """Its floating-point variables in fp32, without the optimiser's moments. It holds no graph, so nothing is run."""
    index = Path(f"{prefix}.index")
    if not index.is_file() or not any(file.name.startswith(f"{prefix.name}.data-") for file in index.parent.iterdir()):
        raise UserError(f"a TensorFlow checkpoint needs both {index} and {prefix}.data-*; download both to one folder")
    if find_spec("tensorflow") is None:
        raise UserError(f"{prefix} is in TensorFlow's format; to read it, run `pip install 'vidlang[tensorflow]'`")
    with tempfile.TemporaryDirectory() as scratch:
        converted = Path(scratch, "weights.safetensors")
        # -P keeps the working folder, which may hold downloaded code, off the import path.
        command = [sys.executable, "-P", "-c", _CONVERT, str(prefix.absolute()), str(converted)]
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if child.returncode:
            crashed = child.returncode < 0 or not child.stderr.strip()
            cause = f"it ended with status {child.returncode}" if crashed else child.stderr.strip().splitlines()[-1]
            raise UserError(f"TensorFlow could not read {prefix} ({cause}); if a file is damaged, download both again")
        return load(converted.read_bytes())
