import pytest

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Label, Record
from datamodules.formats import read_annotations


def captioned(video_id, *texts):
    return {video_id: Record(video_id, tuple(map(Caption, texts)))}


def test_each_table_names_the_files_beside_it(write, videos, records):
    import pyarrow.parquet

    write("videos/train/metadata.csv", 'file_name,text\n0001.mp4,"A dog, running"\n')
    write("videos/data/dev-1/metadata.jsonl", '{"video_file_name": "a/0001.mp4", "captions": ["一只猫", "A cat"]}\n')
    paths = [write(f"videos/{folder}/0001.mp4") for folder in ("data/dev-1/a", "test", "train")]
    cow = pyarrow.table({"file_name": ["0001.mp4"], "prompt": ["A cow"]})
    pyarrow.parquet.write_table(cow, videos / "test/metadata.parquet")
    assert [source.path for source in read_annotations("videofolder", None, videos)] == paths
    assert records("videofolder", None, "train") == captioned("train/0001", "A dog, running")
    assert records("videofolder", None, "val") == captioned("data/dev-1/a/0001", "一只猫", "A cat")
    assert records("videofolder", videos / "test/metadata.parquet") == captioned("test/0001", "A cow")


@pytest.mark.parametrize(
    ("table", "kept"),
    [
        ("file_name,text\ntrain/a.mp4,x\neval/b.mp4,y\n", "eval/b"),
        ("file_name,text,split\ntrain/a.mp4,x,train\ntrain/b.mp4,y,test\n", "train/b"),
    ],
)
def test_one_table_is_split_by_its_column_or_else_by_folder(table, kept, write, records):
    write("videos/metadata.csv", table)
    assert records("videofolder", None, "test") == captioned(kept, "y")
    with pytest.raises(UserError, match="use one of test, train"):
        records("videofolder", None, "val")


def test_columns_map_other_names_and_tables_may_lie_apart(write, videos, tmp_path):
    video = write("videos/train/a.mp4")
    write("notes/train/metadata.csv", "input_file_name,summary,text,label\na.mp4,x,ignored,dog\n")
    columns = {"video": "input_file_name", "caption": "summary"}
    [source] = read_annotations("videofolder", tmp_path / "notes", videos, columns=columns)
    assert (source.record, source.path) == (Record("train/a", (Caption("x"),), classes=(Label("dog"),)), video)


def test_without_a_table_the_folder_is_the_class(write, records):
    for name in ("data/train/car/a.mp4", "data/train/train/a.mp4", "data/test/train/a.mp4", "README.md"):
        write(f"videos/{name}")
    name = "data/test/train/a"
    assert records("videofolder", None, "test") == {name: Record(name, classes=(Label("train", index=1),))}
    assert len(records("videofolder", None, "train")) == 2


TABLE = "file_name,text\na.mp4,x\n"


@pytest.mark.parametrize(
    ("files", "split", "message"),
    [
        ({"metadata.csv": TABLE}, "train", "has no splits"),
        ({"metadata.csv": "path,text\na.mp4,x\n"}, None, "metadata.csv.*file_name"),
        ({"metadata.csv": TABLE.replace("a.mp4", "../a.mp4")}, None, "line 2: .* is not inside"),
        ({"metadata.csv": TABLE.replace("a.mp4", "b/a.mp4"), "b/metadata.csv": TABLE}, None, "two tables"),
        ({"train/a.mp4": "", "test/b.mp4": ""}, None, "nor a folder of videos for each class"),
    ],
)
def test_a_bad_folder_is_refused(files, split, message, write, records):
    for name, text in files.items():
        write(f"videos/{name}", text)
    with pytest.raises(UserError, match=message):
        records("videofolder", None, split)
