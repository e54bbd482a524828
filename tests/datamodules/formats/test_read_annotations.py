import subprocess
import sys

import pytest

from datamodules.core.errors import UserError
from datamodules.formats import FORMATS, read_annotations


def test_import_loads_no_heavy_library(pytestconfig):
    code = "import sys, datamodules.formats; print(sorted({'pyarrow', 'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True) == "[]\n"


def test_unknown_format_lists_the_known_ones(videos):
    with pytest.raises(UserError, match=r"'csv'.*msrvtt.*table"):
        read_annotations("csv", videos, videos)


def test_missing_paths_are_named_before_iteration(videos):
    with pytest.raises(UserError, match=r"nope\.csv does not exist.*--annotations"):
        read_annotations("table", videos / "nope.csv", videos)
    with pytest.raises(UserError, match=r"nope does not exist.*--videos"):
        read_annotations("table", videos, videos / "nope")
    with pytest.raises(UserError, match="needs an annotation file"):
        read_annotations("table", None, videos)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.json.gz", "a.jsonl", "a.parquet", "a.srt"])
@pytest.mark.parametrize("content", [b"[1, 2]", b"caf\xe9\x00"])
def test_a_file_of_another_kind_is_a_user_error_that_names_it(format, name, content, tmp_path, videos):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        list(read_annotations(format, tmp_path / name, videos))


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_folder_is_a_user_error(format, videos):
    with pytest.raises(UserError, match="videos"):
        read_annotations(format, videos, videos)


@pytest.mark.parametrize("format", ["howto100m", "subtitles"])
def test_a_format_without_splits_refuses_one(format, videos):
    with pytest.raises(UserError, match="leave out --split"):
        read_annotations(format, videos, videos, "train")
