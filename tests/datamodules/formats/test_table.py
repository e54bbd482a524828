import csv
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Label, Question, Record, Score
from datamodules.formats import read_annotations

CLEAN = 'video,caption,start,end\n007,"stir, then wait",62.5,70\nb/c.mp4,café,,\n007,chop,1.125,2\n'
RECORDS = [
    Record("007", (Caption("chop", 1.125, 2), Caption("stir, then wait", 62.5, 70))),
    Record("b/c", (Caption("café"),)),
]
ROWS = [
    {"video": "007", "caption": "stir, then wait", "start": 62.5, "end": 70},
    {"video": "b/c.mp4", "caption": "café", "start": None, "end": None},
    {"video": "007", "caption": "chop", "start": 1.125, "end": 2},
]
SEMICOLONS = "video;caption;start;end\n007;stir, then wait;62,5;70\nb\\c.mp4;café;;\n007;chop;1,125;2\n"
AS_SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "title.csv": 'My "video" captions, 2024\n\n' + CLEAN,
    "header.csv": CLEAN.replace("video,caption,start,end", " Video , CAPTION,Start ,End,,"),
    "gaps.csv": CLEAN.replace("\n", "\n,,,\n\n"),
    "joined.csv": CLEAN.replace("b/c", "video,caption,start,end\nb/c"),
    "clock.csv": CLEAN.replace("62.5,70", '"00:01:02,500",1:10'),
    "blanks.csv": CLEAN.replace("café,,", " café ,NA,NA").replace("then wait", "then\xa0wait"),
    "list.json": json.dumps(ROWS, indent=1),
    "long cell.tsv": SEMICOLONS.replace(";", "\t").replace("end\n", "end\tx\n").replace("70", "70\t" + "x" * 2**18),
    "rows.jsonl": "\n\n".join(map(json.dumps, ROWS)),
}


@pytest.fixture
def read(write, videos):
    return lambda text, name="t.csv", split=None: list(read_annotations("table", write(name, text), videos, split))


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name, read):
    assert [source.record for source in read(AS_SAVED[name], name)] == RECORDS


def test_parquet_reads_the_same_as_csv(tmp_path, videos):
    import pyarrow.parquet

    rows = [{"notes": b"x"} | {name.title(): value for name, value in row.items()} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert [source.record for source in read_annotations("table", tmp_path / "t.parquet", videos)] == RECORDS


@given(st.lists(st.text("ab ,;|'\"\né", min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_any_caption_survives_a_csv_writer(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("video", "caption"), *(("a", text) for text in texts)])
    [source] = read_annotations("table", path, path.parent)
    assert source.record.captions == tuple(Caption(text.strip()) for text in texts)


@pytest.mark.parametrize("texts", [['"Hi" she says', "b"], ['"opens', 'closes"']])
def test_stray_quotes_in_a_tsv_are_text(texts, read):
    [source] = read("video\tcaption\n" + "".join(f"a\t{text}\n" for text in texts), "t.tsv")
    assert [caption.text for caption in source.record.captions] == texts


def test_a_list_of_captions_is_several_captions(read):
    [source] = read('{"video": 7, "caption": ["a", "b"]}', "t.jsonl")
    assert source.record == Record("7", (Caption("a"), Caption("b")))


def test_unusable_captions_are_dropped_with_a_reason_each(read):
    [source] = read("video,caption,start,end\na, ,0,1\na,x,2,1\na,x,2,2\na,x,-1,2\na,kept,0,1\n")
    assert source.record.captions == (Caption("kept", 0, 1),)
    reasons = ["2: the caption is empty", "3: the caption ends", "4: the caption has zero", "5: the caption starts"]
    assert all(f"t.csv, line {reason}" in dropped for reason, dropped in zip(reasons, source.dropped, strict=True))


def test_spellings_of_one_file_make_one_record(read, write, videos):
    path = write("videos/d/a.MP4")
    [source] = read(f"video,caption\nd/a,1\n./d/a.MP4,2\nd//a,3\n{path},4\n")
    assert (source.record.video_id, source.path, len(source.record.captions)) == ("d/a", path, 4)


def test_ids_keep_their_extension_only_where_they_would_collide(read, write, videos):
    for name in ["a.mp4", "b.mp4", "c.dv"]:
        write(f"videos/{name}")
    sources = read("video,caption\na.mp4,x\na.avi,x\nb.avi,x\nc.dv,x\nd.v2,x\n")
    found = {source.record.video_id: source.path.name for source in sources}
    assert found == {"a.mp4": "a.mp4", "a.avi": "a.avi", "b": "b.mp4", "c": "c.dv", "d.v2": "d.v2"}


@pytest.mark.parametrize("video", ["../a.mp4", "d/../../a.mp4", "/elsewhere/a.mp4", "C:\\a.mp4", "s3://bucket/a.mp4"])
def test_a_path_outside_the_videos_folder_is_refused(video, read):
    with pytest.raises(UserError, match=r"line 2.*is not inside"):
        read(f"video,caption\n{video},x\n")


def test_a_split_selects_its_rows(read):
    text = "video,caption,split\na,x,Train\nb,x,val\nc,x,train\n"
    assert [source.record.video_id for source in read(text, split="train")] == ["a", "c"]
    assert [source.record.video_id for source in read(text, split="validation")] == ["b"]
    with pytest.raises(UserError, match="use one of train, val"):
        read(text, split="test")
    with pytest.raises(UserError, match="has no splits"):
        read(CLEAN, split="train")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,caption\n", "no records"),
        ("file,caption\na,x\n", "closest line is 'file,caption'"),
        ("video,caption,Caption\na,x,y\n", "'caption' appears 2 times"),
        ("title\nvideo,caption\na,stir, then wait\n", "line 3.*double quotes"),
        ('video,caption\na,"never closed\nb,x\n', "line 2.*not closed"),
        ("video,caption\n,x\n", "line 2: the video is ''"),
        ("video,caption,start\na,x,1\n", "line 2.*no end"),
        ("video,caption,start_time,end_time\na,x,1,2\n", "rename them"),
        ("video;caption;start;end\na;x;1,500;2000\n", "line 2: '1,500' could be"),
        ("video;caption;start;end\na;x;0,5;1.500\n", "line 2: '1.500' could be"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, message, read):
    with pytest.raises(UserError, match=message):
        read(text)


CHOICE = Question("who?", "choice", ("Ann", "Bo"), 1)


@pytest.mark.parametrize(
    ("text", "columns", "fields"),
    [
        ("Video\nvideo,label\na,dog\na,cat\na,dog\n", {}, {"classes": (Label("dog"), Label("cat"))}),
        (
            '{"video": "a", "label": [3, "x"], "score": 0}',
            {},
            {"classes": (Label("3"), Label("x")), "scores": (Score(0),)},
        ),
        ("video;mood\na;-0,5\na;NA\n", {"score.mood": "Mood"}, {"scores": (Score(-0.5, "mood"),)}),
        (
            "video,question,answer\na,who?,Bo\na,why?,\n",
            {},
            {"questions": (Question("who?", answer="Bo"), Question("why?"))},
        ),
        ('{"video": "a", "question": "who?", "options": ["Ann", "Bo"], "answer": "bo"}', {}, {"questions": (CHOICE,)}),
        (
            "video,question,x,y,z,n\na,who?,Ann,Bo,,1\n",
            {"options.2": "y", "options.1": "x", "options.10": "z", "answer_index": "n"},
            {"questions": (CHOICE,)},
        ),
        (
            "video,statement,answer\na,it rains,FALSE\n",
            {},
            {"questions": (Question("it rains", "statement", answer=False),)},
        ),
        ("video,caption,subtitle\na,x,\na,,y\n", {}, {"captions": (Caption("x"),), "subtitles": (Caption("y"),)}),
        ("video,caption\na,x\n", {"subtitle": "caption"}, {"subtitles": (Caption("x"),)}),
        (
            "video,caption,score,t_start,t_end\na,x,good,1,2\n",
            {"score": "-", "start": "-", "end": "-"},
            {"captions": (Caption("x"),)},
        ),
        ("video,caption,start_frame,end_frame,fps\na,x,11,20,10\n", {}, {"captions": (Caption("x", 1, 2),)}),
        (
            "x;a;1,5;2\n",
            {"video": "2", "caption": "1", "start": "3", "end": "4"},
            {"captions": (Caption("x", 1.5, 2),)},
        ),
    ],
)
def test_columns_fill_the_record(text, columns, fields, write, videos):
    path = write("t.jsonl" if text.startswith("{") else "t.csv", text)
    [source] = read_annotations("table", path, videos, columns=columns)
    assert (source.record, source.dropped) == (Record("a", **fields), ())


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("video,caption\na,x\n", {"text": "caption"}, "no field 'text'"),
        ("video,caption\na,x\n", {"label": "kind"}, "names the columns video, kind"),
        ("a,x\n", {"video": "1", "caption": "text"}, "every field by its column's number"),
        ("a,x\nb,stir, then wait\n", {"video": "1", "caption": "2"}, "line 2.*double quotes"),
        ("video,caption,start_frame,end_frame\na,x,1,2\n", {}, "need the frame rate"),
        ("video,caption,start_frame,end_frame\na,x,0,2\n", {"fps": "5"}, "count frames from 1"),
        ("video,x,y,answer\na,p,q,1\n", {"options.1": "x", "options.2": "y"}, "none of the options"),
        ("video,x,y,answer_index\na,,q,1\n", {"options.1": "x", "options.2": "y"}, r"options\.1 is empty"),
        ("video,question,answer_index\na,who?,1\n", {}, "no options"),
        ("video,score\na,good\n", {}, "'good' is not a number"),
        ("video,caption,record_id\na,x,1\nb,x,1\n", {}, "line 3.*one id of its own"),
    ],
)
def test_a_doubtful_mapping_is_refused_with_its_cause(text, columns, message, write, records):
    with pytest.raises(UserError, match=message):
        records("table", write("t.csv", text), columns=columns)


def test_only_a_table_takes_columns(write, records):
    with pytest.raises(UserError, match="leave out --columns"):
        records("webvid", write("t.csv"), columns={"caption": "name"})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["tabs.tsv", "list.json", "clean.csv.gz"])
def test_a_byte_order_mark_is_honoured(encoding, name, tmp_path, videos):
    content = ("\ufeff" + AS_SAVED[name.removesuffix(".gz")]).encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert [source.record for source in read_annotations("table", tmp_path / name, videos)] == RECORDS


TIMED = (Caption("x", 1, 2), Caption("it's", 3, 4.5))


@pytest.mark.parametrize(
    ("rows", "columns", "captions"),
    [
        ("caption\na|['x', \"it's\"]", {}, (Caption("x"), Caption("it's"))),
        ("caption\na|['x' 'y']", {}, (Caption("x"), Caption("y"))),
        ('caption\na|["\\ud83c\\udf72"]', {}, (Caption("\N{POT OF FOOD}"),)),
        ("caption\na|[Music]\na|[1984]\na|[exit()]", {}, tuple(map(Caption, ["[Music]", "[1984]", "[exit()]"]))),
        ("caption|start|end\na|['x', \"it's\"]|[1, 3]|[2, 4.5]", {}, TIMED),
        ("caption|timestamps\na|['x', \"it's\"]|[(1, 2), (3, 4.5)]\na|[]|[]", {}, TIMED),
        ("caption|when\na|x|[1, 2]\na|it's|0:03-0:04.5\na|y|", {"span": "when"}, (Caption("y"), *TIMED)),
        ("caption|start|for\na|x|1|1\na|it's|3|1,5\na|y||9", {"duration": "for"}, (Caption("y"), *TIMED)),
        ("caption|duration|timestamp|restart|gender\na|x|9|1700000000|1|f", {}, (Caption("x"),)),
    ],
)
def test_lists_and_times_in_cells(rows, columns, captions, write, records):
    assert records("table", write("t.csv", f"video|{rows}"), columns=columns)["a"].captions == captions


@pytest.mark.parametrize(
    ("names", "values", "message"),
    [
        ("StartTime|EndTime", "1|2", "start=starttime end=endtime"),
        ("from|to", "1|2", "start=from end=to"),
        ("onset|offset", "1|2", "start=onset end=offset"),
        ("startFrame|endFrame", "1|2", "start_frame=startframe end_frame=endframe"),
        ("offset|clipLength", "1|2", "start=offset duration=cliplength"),
        ("Start (s)|End (s)", "1|2", r"'start=start_\(s\)'"),
        ("segment", "[1, 2]", "span=segment"),
        ("start_sec", "1", "start=start_sec end=COLUMN"),
        ("start|duration", "1|2", "duration=COLUMN"),
        ("timestamp", "[[1, 2]]", "line 2: the caption lists 2 items and the span 1"),
    ],
)
def test_times_are_never_ignored_in_silence(names, values, message, read):
    with pytest.raises(UserError, match=message):
        read(f"video|caption|{names}\na|['x', 'y']|{values}\n")


def test_times_that_only_a_later_object_has_are_noticed(read):
    with pytest.raises(UserError, match="start=from end=to"):
        read(json.dumps([{"video": "a", "caption": "x"}, {"video": "a", "caption": "x", "from": 1, "to": 2}]), "t.json")


@pytest.mark.parametrize(
    ("text", "name", "advice"),
    [
        ("My clips\nPath;Sentence\na;x", "t.csv", "video=path caption=sentence"),
        ('[{"video": "a", "cap": "x"}]', "t.json", "--columns caption=cap"),
        ("p,q\na,x", "t.csv", "video=COLUMN caption=COLUMN"),
    ],
)
def test_other_column_names_are_answered_with_the_flag(text, name, advice, read):
    with pytest.raises(UserError, match=advice):
        read(text, name)


def test_rows_of_different_widths_are_named(read, caplog):
    read("video,caption,notes\na,x,\nb,y,z\n")
    assert not caplog.text
    read("video,caption,notes\na,x,\nb,stir, then wait,\n", "cut.csv")
    assert "1 with 4 cells, such as line 3" in caplog.text


def test_a_video_is_found_by_id_but_never_stands_in_for_another(read, write, videos):
    for name in ["x/y/a.webm", "x/Soup-Qx7mTz0aB1c.mkv", "x/b.mp4", "x/c.mp4", "x/d/e.mp4", "x/f.mp4"]:
        write(f"videos/{name}")
    rows = "".join(f"{name},x,train\n" for name in ["a.mp4", "Qx7mTz0aB1c", "b", "x/b", "z/c", "d/e", "f"])
    sources = read(f"video,caption,split\n{rows}x/f.mp4,x,test", split="train")
    found = {one.record.video_id: one.path.relative_to(videos).as_posix() for one in sources if one.path.exists()}
    assert found == {"a": "x/y/a.webm", "Qx7mTz0aB1c": "x/Soup-Qx7mTz0aB1c.mkv", "x/b": "x/b.mp4", "d/e": "x/d/e.mp4"}
