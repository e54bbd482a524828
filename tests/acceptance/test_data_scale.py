"""The bounds of docs/large-datasets.md and docs/speed.md that do not depend on a machine's speed."""

import pytest

from benchmarks import data_scale, retrieval_scale

pytestmark = pytest.mark.acceptance


def test_planning_and_a_worker_keep_to_their_memory(tmp_path):
    assert max(value for name, value in data_scale.planning(tmp_path).items() if name.endswith("megabytes")) < 500
    assert data_scale.worker_growth(tmp_path)["worker_growth"] < 0.1


def test_remote_reads_fetch_little_more_than_is_used(tmp_path):
    assert data_scale.fetched_by_ranks(tmp_path)["fetched_over_stored"] < 1.5
    assert data_scale.remote_clips(tmp_path, rounds=1)["share_of_video_read"] < 0.1


@pytest.mark.timeout(3600)
def test_retrieval_over_100_000_videos_stays_under_2_gb(tmp_path):
    figures = retrieval_scale.measure(tmp_path)
    print(figures)
    assert figures["videos"] == figures["queries"] == 100_000 and figures["gigabytes"] < 2
