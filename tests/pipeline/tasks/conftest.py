from functools import cache

import pytest

from tests.downstream import export_new, write_coded, write_synthetic


@pytest.fixture(autouse=True)
def _quick_captions(without_java): ...


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("stories"), 5, seed=0)


@pytest.fixture(scope="session")
def coded(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("coded"), 300, seed=1)


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    """61 records, a number that neither the ranks nor the batch sizes of any test divide."""
    return write_coded(tmp_path_factory.mktemp("held_out"), 61, seed=2)


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """Gives the export of a new tiny model for some shards."""
    return cache(lambda model, shards: export_new(model, shards, tmp_path_factory.mktemp(model)))
