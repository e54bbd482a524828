"""Stand-ins for the files that authors released: their tensors' names, with drawn values."""

import json
import math
import zlib

import numpy as np
import torch
from safetensors.torch import load_file


def write_s3d(shared, path):
    """The weights behind the reference outputs, with the parts of the released file that no feature depends on."""
    tensors = {"text_module.fc1.weight": torch.zeros(2048, 300), "text_module.fc2.weight": torch.zeros(512, 2048)}
    for key, shape in json.loads((shared / "reference/s3d_howto100m/shapes.json").read_text()).items():
        z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if len(shape) > 1:
            z *= math.sqrt(3 / math.prod(shape[1:]))
        else:
            z = np.exp(0.1 * z) if key.endswith((".weight", "running_var")) else 0.1 * z
        tensors[key] = torch.from_numpy(z).float()
        if key.endswith("running_var"):
            tensors[key.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    torch.save(tensors, path)
    return path


_SIZES = {
    "univl": {24: 1024, 16: 512, 14: 512, 30: 1024},
    "vlm": {24: 512},
}
"""For the features and the position tables, each size in the reference's small checkpoint and in the released one."""
_FULL = {32: 768, 48: 3072, 200: 30522}
_DEPTHS = {"bert.encoder": 12, "visual.encoder": 6, "cross.encoder": 2, "decoder.decoder": 3}


def write_checkpoint(shared, model, path, full_size=False):
    """UniVL's or VLM's. Unless it is of full size, it keeps the reference's width, depth and vocabulary of 200."""
    sizes, tensors = _SIZES[model] | (_FULL if full_size else {}), {}
    for key, small in load_file(shared / "reference" / model / "weights.safetensors").items():
        shape = [sizes.get(size, size) for size in small.shape]
        if not small.is_floating_point():
            continue
        stack, _, rest = key.partition(".layer.0.")
        depth = next((count for name, count in _DEPTHS.items() if stack.endswith(name)), 0) * full_size
        if full_size and ".layer." in key and not rest:
            continue
        for name in [f"{stack}.layer.{number}.{rest}" for number in range(depth)] or [key]:
            # Seeded by the small tensor, so that tied tensors stay equal.
            seed = zlib.crc32(small.numpy().tobytes() + (name.encode() if rest else b""))
            drawn = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
            tensors[name] = drawn + (len(shape) == 1 and name.endswith(".weight"))
    torch.save({"model": tensors} if model == "vlm" else tensors, path)
    return path


def write_vocabulary(folder):
    """For `--tokenizer`, in place of BERT's."""
    folder.mkdir()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "chop", "onion", *(f"w{number}" for number in range(193))]
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    return folder
