"""Models that `transformers` loads, from Hugging Face or from a folder. No code that comes with one is run."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import FILE_WEIGHTS

_REMEDY = "give --weights a Hugging Face name, or a folder that `save_pretrained` wrote"


@contextmanager
def loading(name: str, what: str, remedy: str = _REMEDY) -> Iterator[Any]:
    """The `transformers` module, quiet, with a failure to load `name` turned into a plain message."""
    import transformers

    if Path(name).is_file():
        raise UserError(f"{name} is a file, and {what} needs its configuration too; {remedy}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, RuntimeError, ImportError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"could not load {name} as {what} ({reason}); {remedy}") from error


def load_whole(auto_class: Any, name: str) -> Any:
    """In fp32 and evaluation mode. `transformers` would fill what the files lack with random values."""
    model, report = auto_class.from_pretrained(name, output_loading_info=True, trust_remote_code=False)
    missing = sorted(report["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):  # A classifier or masked model has none.
        model.pooler = None
    elif missing:
        raise UserError(f"{name} lacks {len(missing)} of its model's tensors, such as {missing[0]}; name a whole model")
    return model.float().eval()


def is_image_text(kind: Any) -> bool:
    """Whether a model or its class is of CLIP's kind, with two towers that embed pictures and texts in one space."""
    embeds_pixels = hasattr(kind, "get_image_features") or hasattr(kind, "get_video_features")
    return embeds_pixels and hasattr(kind, "get_text_features")


def keep_one_tower(model: Any, side: Literal["text", "vision"]) -> None:
    """Also drops the scalars that scale the pair's scores, which FSDP cannot shard."""
    other = ("vision_model", "visual_projection") if side == "text" else ("text_model", "text_projection")
    for name in (*other, "logit_scale", "logit_bias"):
        if hasattr(model, name):
            setattr(model, name, None)


def file_label(path: str | Path) -> str:
    """How a manifest names the file that weights or texts came from."""
    with Path(path).open("rb") as file:
        return FILE_WEIGHTS + hashlib.file_digest(file, "sha256").hexdigest()[:16]


def weights_label(name: str) -> str:
    """The name on Hugging Face or, for a folder, a hash of its weights, which is the same wherever it is kept."""
    if not Path(name).is_dir():
        return name
    files = sorted(Path(name).glob("*.safetensors")) or sorted(Path(name).glob("pytorch_model*.bin"))
    return FILE_WEIGHTS + hashlib.sha256("".join(map(file_label, files)).encode()).hexdigest()[:16]
