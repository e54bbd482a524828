import io
import json
import re
import shutil

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Caption, Record, ShardSet, UserError
from datamodules.shards.format.manifest import Manifest
from datamodules.shards.format.writer import key_for, write_shard
from tests.support import write_feature_shards


def test_the_webdataset_library_reads_what_the_index_points_at(videos, features):
    for folder in (videos, features):
        tars = sorted(map(str, folder.glob("*.tar")))
        for sample, ours in zip(webdataset.WebDataset(tars, shardshuffle=False), ShardSet(folder), strict=True):
            assert sample["__key__"] == ours.key and Record.from_json(sample["json"]) == ours.record
            if "mp4" in sample:
                assert sample["mp4"] == ours.video_file().read()
            else:
                assert np.array_equal(np.load(io.BytesIO(sample["toy.npy"]))[1:3], ours.features("toy").read(1, 3))


@given(st.lists(st.text(min_size=1), unique=True))
def test_distinct_ids_get_distinct_keys_without_dots(ids):
    keys = {key_for(video_id) for video_id in ids}
    assert len(keys) == len(ids) and all(re.fullmatch(r"[\w%-]+", key, re.ASCII) for key in keys)


def test_long_and_odd_ids_survive(tmp_path):
    records = [Record(name, (Caption('naïve "text"\n切'),)) for name in ("a.b/c d", "视频" * 40, "a%2Eb")]
    Manifest([write_shard(tmp_path / "s.tar", [(record, {"mp4": b"x" * 512}) for record in records])]).write(tmp_path)
    assert [(s.record, s.video_file().read()) for s in ShardSet(tmp_path)] == [(r, b"x" * 512) for r in records]


def test_brace_patterns_choose_tars_and_join_folders(features, tmp_path):
    assert ShardSet(f"{features}/shard-{{000001..000003}}.tar").counts.tolist() == [14, 7, 1]
    for name in ("a", "b"):
        write_feature_shards(tmp_path / name, [2, 3])
    assert ShardSet(f"{tmp_path}/{{a,b}}").counts.tolist() == [2, 3, 2, 3]
    for pattern, message in (
        (f"{features}/shard-{{000006..000007}}.tar", "lists no shard"),
        (f"{tmp_path}/{{a,a}}", "twice"),
    ):
        with pytest.raises(UserError, match=message):
            ShardSet(pattern)


def test_a_newer_format_and_a_stale_index_are_refused(features, tmp_path):
    folder = shutil.copytree(features, tmp_path / "copy")
    shutil.copy(folder / "shard-000001.index.json", folder / "shard-000000.index.json")
    with pytest.raises(UserError, match="does not belong"):
        ShardSet(folder)[0]
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        ShardSet(folder)
