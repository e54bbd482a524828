"""What a path or a name must be, each worded once. It imports no torch, so the command line can ask at once."""

import os
import re
from pathlib import Path

from datamodules.core.errors import UserError

WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME = "model.safetensors", "config.json", "tokenizer.json"
"""The files of an export."""
RESULT_NAME, INDEX_NAME = "result.json", "index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def is_hub_name(path: str) -> bool:
    return bool(_HUB_NAME.fullmatch(path)) and not Path(path).parent.exists()


def is_index(path: str | os.PathLike[str]) -> bool:
    """A folder of videos may have a file of that name too."""
    return (file := Path(path, INDEX_NAME)).is_file() and b'"vidlang-search-index"' in file.read_bytes()


def is_lightning_checkpoint(path: str) -> bool:
    return path.endswith(".ckpt") and Path(path).is_file()


def download(repository: str, names: list[str]) -> str:
    """The cached folder that holds these files of a repository on the Hugging Face Hub."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(repository, allow_patterns=names)
    except Exception as error:  # The client raises its HTTP library's errors beside its own.
        raise UserError(
            f"{repository} is no path here, and the Hugging Face Hub did not give it ({type(error).__name__}); "
            "check the name, the connection and your token"
        ) from error


def no_model_at(path: str | os.PathLike[str]) -> UserError:
    return UserError(f"{path} is not an export, a checkpoint, or a run that has saved one; check the path")


def require_weights_file(path: str | Path) -> None:
    if not Path(path).is_file():
        raise UserError(f"there is no weights file {path}; check the path")


def tensorflow_prefix(path: Path) -> Path | None:
    """The name that a TensorFlow checkpoint's files share, if `path` is that name or one of those files."""
    if path.is_file():
        match = re.fullmatch(r"(.+)\.(index|data-\d+-of-\d+)", path.name)
        return path.with_name(match[1]) if match else None
    return path if Path(f"{path}.index").is_file() else None


def require_no_export(folder: Path) -> None:
    _require_none_of(folder, WEIGHTS_NAME, CONFIG_NAME, TOKENIZER_NAME)


def require_no_result(folder: Path) -> None:
    _require_none_of(folder, RESULT_NAME)


def _require_none_of(folder: Path, *names: str) -> None:
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(f"{folder} already holds {taken[0]}; choose another --out, or delete it first")


def require_absent(out: Path) -> None:
    if out.exists():
        raise UserError(f"{out} exists already; choose another --out, or delete it first")


def require_page(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"--out is {out}; name the page to write, such as preview.html")


def require_device(name: str) -> None:
    if name not in ("auto", "cpu", "cuda"):
        raise UserError(f"the device {name!r} is unknown; use auto, cpu or cuda")
