"""A stored run goes on with the records, clips and masks that the released loader would have drawn."""

import json
import sys

import pytest

from datamodules.core import skimming
from tests.compatibility.batches import CASES, PINNED, digests, micro_batches_of, write_shards
from tests.every_model import MODELS

RELEASED = json.loads(PINNED.read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("batches"))


def test_every_released_model_is_pinned():
    assert set(MODELS) <= CASES.keys() == RELEASED.keys() - {"fields"}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_the_batches_keys_and_skips_are_the_released_ones(folder, name, workers):
    micro_batches = micro_batches_of(CASES[name], folder, workers)
    assert any(one.skips for one in micro_batches)
    assert digests(micro_batches, dict(RELEASED["fields"])) == RELEASED[name]


@pytest.mark.parametrize("name", ["univl bags", "vlm many clips"])
def test_so_they_are_on_a_host_without_msgspec(folder, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    monkeypatch.setattr(skimming, "_DECODERS", skimming._decoders())
    assert digests(micro_batches_of(CASES[name], folder), dict(RELEASED["fields"])) == RELEASED[name]
