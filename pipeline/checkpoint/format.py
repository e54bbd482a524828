"""One checkpoint's tensors in `torch.distributed.checkpoint` files, written and read without running stored code."""

import io
import pickle
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import fsspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FileSystem, FsspecReader, FsspecWriter
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from datamodules.core.errors import StorageError, UserError
from datamodules.io import outages, storage
from pipeline.checkpoint.state import METADATA_NAME

# The library warns of this even when told so with `no_dist`.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

WEIGHTS = "weights"
"""The kind in a key `<kind>/<parameter name>`. Each of the optimiser's moments is a kind too."""
AVERAGED = "averaged"
"""The weights that a callback keeps in place of the network's, such as their moving average. Most runs have none."""
CALLBACKS = "callbacks"
"""The state of a run's own callbacks, as the bytes of one `torch.save`."""

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint does")
        return super().find_class(module.removesuffix("._local"), name)


def parse_metadata(content: bytes, location: str) -> Metadata:
    try:
        return _MetadataUnpickler(io.BytesIO(content)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"refusing the metadata of {location}: {error}") from error


class _Reader(FsspecReader):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.metadata = parse_metadata(storage.read_file(storage.join(location, METADATA_NAME)), location)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


class _RemoteFiles(FileSystem):
    """The library's calls take brackets in a path for a pattern, and its `mkdir` may create a bucket."""

    def mkdir(self, path: Any) -> None:
        if storage.has_folders(path):
            super().mkdir(path)

    def rename(self, path: Any, new_path: Any) -> None:
        storage.call("cp_file", path, fsspec.core.strip_protocol(new_path))
        self.rm_file(path)

    def rm_file(self, path: Any) -> None:
        storage.call("rm_file", path)


def write_tensors(location: str, tensors: dict[str, Tensor], group: Any) -> None:
    """Every rank of `group` writes its own CPU tensors and shards.

    If any of them fails, all raise: OSError if it is worth another try, and otherwise StorageError.
    """
    writer_class = partial(FsspecWriter, sync_files=False) if storage.is_remote(location) else dcp.FileSystemWriter
    # To copy ahead, even CPU tensors, the library waits on the default stream of this thread's GPU. In a new thread
    # that is GPU 0, where every rank would make a context, and the wait would spoil a graph that is being captured.
    writer = writer_class(location, per_thread_copy_ahead=0)
    if storage.is_remote(location):
        (files := _RemoteFiles()).init_path(location)
        vars(writer)["fs"] = files
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)
    except CheckpointException as failure:
        causes = {rank: _cause_of(error) for rank, (error, _) in sorted(failure.failures.items())}
        rank = min(causes, key=lambda rank: outages.may_pass(causes[rank]))
        raise (OSError if outages.may_pass(causes[rank]) else StorageError)(f"rank {rank}: {causes[rank]}") from None


def _cause_of(error: BaseException) -> BaseException:
    """torch reports a failed write as a RuntimeError about its position in the file."""
    return error if isinstance(error, OSError) else error.__context__ or error


def read_tensors(location: str, kinds: Collection[str]) -> dict[str, Tensor]:
    """Whole CPU tensors for the keys `<kind>/<name>`, however they were sharded. Needs no other rank."""
    reader = _Reader(location)
    tensors = _empty_tensors(reader.metadata, kinds)
    try:
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    except CheckpointException as failure:
        raise UserError(f"cannot read the tensors of {location}: {next(iter(failure.failures.values()))[0]}") from None
    return tensors


def decode_tensors(
    location: str, metadata: Metadata, kinds: Collection[str], read: Callable[[str, int, int], bytes]
) -> dict[str, Tensor]:
    """As `read_tensors`, from `read(file name, offset, size)`. It is called in the order of names, then offsets."""
    tensors = _empty_tensors(metadata, kinds)
    chunks = [(index, place) for index, place in metadata.storage_data.items() if index.fqn in tensors]
    failure = None
    for index, place in sorted(chunks, key=lambda chunk: (chunk[1].relative_path, chunk[1].offset)):
        content = io.BytesIO(read(place.relative_path, place.offset, place.length))
        try:
            chunk = torch.load(content, "cpu", weights_only=True)
            spans = tuple(slice(start, start + size) for start, size in zip(index.offset, chunk.shape, strict=True))
            tensors[index.fqn][spans] = chunk
        except (pickle.UnpicklingError, RuntimeError) as error:
            failure = failure or error  # `read` may be a collective, which the other ranks go on calling.
    if failure:
        raise UserError(f"cannot read the tensors of {location}: {failure}")
    return tensors


def _empty_tensors(metadata: Metadata, kinds: Collection[str]) -> dict[str, Tensor]:
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata) and key.partition("/")[0] in kinds
    }
