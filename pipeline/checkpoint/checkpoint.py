"""One checkpoint: verifying its files and reading its tensors, alone or with all ranks."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

from torch import Tensor

from datamodules.core.errors import BadSample, StorageError
from datamodules.io import storage
from pipeline.checkpoint.format import AVERAGED, CALLBACKS, WEIGHTS, decode_tensors, parse_metadata, read_tensors
from pipeline.checkpoint.state import METADATA_NAME, TOKENIZER_NAME, CheckpointState, DamagedCheckpoint
from pipeline.core.weights import MOMENTS
from pipeline.distributed.cluster import Cluster
from pipeline.distributed.spread_files import BLOCK_BYTES, SpreadFiles
from pipeline.models.common.saved_model import ModelSpec, SavedModel
from pipeline.tokenizer import TextTokenizer

_KINDS = WEIGHTS, AVERAGED, CALLBACKS


def checksum(location: str) -> int:
    value, size = 0, storage.stat(location).size
    for start in range(0, size, BLOCK_BYTES):
        try:
            value = zlib.crc32(storage.read_range(location, start, min(BLOCK_BYTES, size - start)), value)
        except BadSample as error:
            raise OSError(f"{location} was cut short while it was read") from error
    return value


class Checkpoint(CheckpointState):
    def verified(self) -> Checkpoint:
        for name, expected in self.fields["checksums"].items():
            try:
                fault = None if checksum(storage.join(self.location, name)) == expected else "has changed"
            except FileNotFoundError:
                fault = "is missing"
            if fault:
                raise DamagedCheckpoint(f"{self.location} is damaged: {name} {fault}")
        return self

    def spec(self) -> ModelSpec:
        return ModelSpec.from_dict(self.fields["model"])

    def model(self, averaged: bool = True) -> SavedModel:
        """With the averaged weights if it has any. Training goes on from the others."""
        weights = self.tensors(WEIGHTS) | (self.tensors(AVERAGED) if averaged else {})
        return SavedModel(self.spec(), weights, TextTokenizer(self._tokenizer()))

    def tensors(self, kind: str) -> dict[str, Tensor]:
        """By name."""
        return _of_kind(kind, read_tensors(self.location, [kind]))

    def _tokenizer(self) -> str:
        return storage.read_file(storage.join(self.location, TOKENIZER_NAME)).decode()

    def take_moments(self) -> dict[str, Tensor]:
        """The optimiser's, by checkpoint key."""
        return read_tensors(self.location, MOMENTS)


@dataclass(frozen=True)
class LoadedCheckpoint(Checkpoint):
    """Verified and in memory, so that nothing more is read from the store."""

    by_kind: dict[str, dict[str, Tensor]] = field(repr=False)
    moments: dict[str, Tensor] = field(repr=False)
    tokenizer: str = field(repr=False)

    @classmethod
    def read(cls, location: str, cluster: Cluster, with_moments: bool = False) -> LoadedCheckpoint:
        """Each rank reads an equal share of the bytes, once. All must call it, and all get the same result or error."""
        fields = cluster.on_first_rank(lambda: Checkpoint.open(location).fields)
        # In the order in which they are needed.
        names = list(dict.fromkeys([TOKENIZER_NAME, METADATA_NAME, *sorted(fields["checksums"])]))
        # Only rank 0 may call a file missing. A host that does not see it yet must not cost the run a checkpoint.
        files = SpreadFiles(location, cluster.on_first_rank(lambda: _sizes(location, names)), cluster)

        def decode() -> LoadedCheckpoint:
            for name, expected in fields["checksums"].items():
                if files.checksums[name] != expected:
                    raise DamagedCheckpoint(f"{location} is damaged: {name} has changed")
            tokenizer, metadata = files.read(TOKENIZER_NAME), parse_metadata(files.read(METADATA_NAME), location)
            tensors = decode_tensors(location, metadata, [*_KINDS, *(MOMENTS if with_moments else ())], files.read)
            moments = {key: value for key, value in tensors.items() if key.partition("/")[0] in MOMENTS}
            return cls(
                location, fields, {kind: _of_kind(kind, tensors) for kind in _KINDS}, moments, tokenizer.decode()
            )

        return cluster.on_every_rank(decode)

    def tensors(self, kind: str) -> dict[str, Tensor]:
        return self.by_kind[kind]

    def _tokenizer(self) -> str:
        return self.tokenizer

    def take_moments(self) -> dict[str, Tensor]:
        """They are not kept here, being twice the size of the weights. A second call reads them from the store."""
        moments = self.moments.copy()
        self.moments.clear()
        return moments or super().take_moments()


def _sizes(location: str, names: list[str]) -> dict[str, int]:
    sizes = {}
    for name in names:
        try:
            sizes[name] = storage.stat(storage.join(location, name)).size
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{location} is damaged: {name} is missing") from None
        except OSError as error:
            raise StorageError(f"could not read {storage.join(location, name)}: {error!r}") from error
    return sizes


def _of_kind(kind: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.partition("/")[2]: value for key, value in tensors.items() if key.partition("/")[0] == kind}
