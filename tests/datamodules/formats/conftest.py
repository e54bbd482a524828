import pytest

from datamodules.formats import read_annotations


@pytest.fixture
def write(tmp_path):
    """Write text, with its line endings untouched, to a path under the test's folder."""

    def write_file(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write_file


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "videos").mkdir()
    return tmp_path / "videos"


@pytest.fixture
def records(videos):
    """Read a format into records by id, none of which may come twice."""

    def read(format, annotations, split=None, **options):
        sources = list(read_annotations(format, annotations, videos, split, **options))
        by_id = {source.record.video_id: source.record for source in sources}
        assert len(by_id) == len(sources)
        return by_id

    return read
