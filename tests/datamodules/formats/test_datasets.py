"""Layouts, side files and faults of the datasets, on files written here."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Label, Question, Record, Score, Segment
from datamodules.formats import read_annotations


def lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


CLIP = "0001_Film_00.00.51.926-00.00.54.129"
LSMDC = f"{CLIP}\t00.00.51.926\t00.00.54.129\t00.00.51.926\t00.00.54.129"
SPOKEN = {"vid_name": "a", "sub": [{"text": " Ann : hello", "start": 1, "end": 2}]}
HELLO = (Caption("Ann : hello", 1, 2),)
SRT = "1\n00:00:01,000 --> 00:00:02,000\nAnn : hello\n"
QUERY = {"vid_name": "a", "ts": [0, 3], "desc": "Ann greets", "desc_id": 7}
TVQA = {"vid_name": "a", "q": "who?", "ts": "0-3", "qid": 1, "answer_idx": 1} | {f"a{n}": str(n) for n in range(5)}
INFO = {
    "videos": [{"video_id": f"video{n}", "category": 0, "split": "train"} for n in (0, 1)],
    "sentences": [{"video_id": "video1", "caption": "x"}],
}
TASK = "5\nMake tea\nurl\n2\nboil water,pour water\n"

# The format, its split, the files of which the first is named to the reader as well as their folder, and the record.
LAYOUTS = {
    "lsmdc": (
        *("lsmdc", "train", {"LSMDC16_annos_training.csv": f'{LSMDC}\t"Hi," SOMEONE says.\n{LSMDC}\tAgain.\n'}),
        Record(CLIP, (Caption('"Hi," SOMEONE says.'), Caption("Again."))),
    ),
    "lsmdc blind": ("lsmdc", "blindtest", {"LSMDC16_annos_blindtest.csv": LSMDC}, Record(CLIP, segments=(Segment(),))),
    "msvd text": (
        *(
            "msvd",
            "val",
            {"AllVideoDescriptions.txt": "# a note\n\na_b_1_2 a bird\nc_1_2 a cat\n", "val_list.txt": "a_b_1_2"},
        ),
        Record("a_b_1_2", (Caption("a bird"),)),
    ),
    "msvd table": (
        *("msvd", None, {"video_corpus.csv": "VideoID,Start,End,Language,Description\na,1,2,English,x\na,1,2,Tamil,y"}),
        Record("a_1_2", (Caption("x"),)),
    ),
    "msrvtt 7k": (
        *("msrvtt", "7k", {"MSRVTT_data.json": json.dumps(INFO), "MSRVTT_train.7k.csv": "video_id\nvideo1\nvideo1\n"}),
        Record("video1", (Caption("x"),), {"category": 0}, classes=(Label("0", "category", 0),)),
    ),
    "msrvtt_qa": (
        *("msrvtt_qa", "test", {"test_qa.json": json.dumps([{"answer": 2, "id": 4, "question": "n?", "video_id": 9}])}),
        Record("video9", questions=(Question("n?", answer="2", id="4"),)),
    ),
    "msrvtt_mc": (
        *(
            "msrvtt_mc",
            "test",
            {"msrvtt_mc_test.jsonl": lines({"qid": "mc1", "clip_name": "video9", "options": ["x", "y"], "answer": 0})},
        ),
        Record("video9", questions=(Question("", "choice", ("x", "y"), 0, id="mc1"),)),
    ),
    "tv_subtitles": ("tv_subtitles", None, {"tv_subtitles.jsonl": lines(SPOKEN, SPOKEN)}, Record("a", HELLO)),
    "tvr": (
        *(
            "tvr",
            "val",
            {
                "tvr_val_release.jsonl": lines(QUERY),
                "tvqa_preprocessed_subtitles.jsonl": lines(SPOKEN, SPOKEN | {"vid_name": "b"}),
            },
        ),
        Record("a", (Caption("Ann greets", 0, 3, id="7"),), subtitles=HELLO),
    ),
    "how2r": (
        *("how2r", "val", {"how2r_val_release.jsonl": lines(QUERY), "subtitles/a.en.srt": SRT}),
        Record("a", (Caption("Ann greets", 0, 3, id="7"),), subtitles=HELLO),
    ),
    "tvc": (
        *(
            "tvc",
            "val",
            {"tvc_val_release.jsonl": lines(QUERY | {"clip_id": 5, "descs": [{"desc": "x"}, {"desc": "y"}]})},
        ),
        Record("a", (Caption("x", 0, 3), Caption("y", 0, 3)), segments=(Segment(0, 3, "5"),)),
    ),
    "tvqa": (
        *("tvqa", "train", {"tvqa_train.jsonl": lines(TVQA), "tvqa_subtitles/a.srt": SRT}),
        Record("a", subtitles=HELLO, questions=(Question("who?", "choice", tuple("01234"), 1, 0, 3, id="1"),)),
    ),
    "violin": (
        *(
            "violin",
            "val",
            {
                "violin_annotation.json": json.dumps(
                    {"a": {"split": "validate", "statement": [["x", "y"]], "sub": [["hi", [0, 900]]]}}
                )
            },
        ),
        Record(
            "a",
            subtitles=(Caption("hi"),),
            questions=(Question("x", "statement", answer=True), Question("y", "statement", answer=False)),
        ),
    ),
    "youcook2 test": (
        *(
            "youcook2",
            "test",
            {
                "youcookii_annotations_test.json": json.dumps(
                    {
                        "database": {
                            "a": {
                                "subset": "testing",
                                "recipe_type": "101",
                                "annotations": [{"segment": [1, 2], "id": 0, "sentence": ""}],
                            }
                        }
                    }
                ),
                "label_foodtype.csv": "101,BLT\n",
            },
        ),
        Record("a", classes=(Label("BLT", "recipe"),), segments=(Segment(1, 2, "0"),)),
    ),
    "visual_genome": (
        *(
            "visual_genome",
            None,
            {"region_descriptions.json": json.dumps([{"id": 1, "regions": [{"phrase": "a clock "}]}])},
        ),
        Record("1", (Caption("a clock"),)),
    ),
    "tgif": (
        *(
            "tgif",
            "val",
            {"tgif-v1.0.tsv": "https://h/a.gif\tx, y\nhttps://h/b.gif\tz\n", "splits/val.txt": "https://h/a.gif\n"},
        ),
        Record("a", (Caption("x, y"),)),
    ),
    "webvid repeats": (
        *("webvid", "val", {"results_2M_val.csv": "videoid,name\n1,x\n1,y\n"}),
        Record("1", (Caption("x"), Caption("y"))),
    ),
    "charades": (
        *(
            "charades",
            "train",
            {
                "Charades_v1_train.csv": "id,descriptions,actions\nA,x;y,c001 0 2;c001 3 1\n",
                "Charades_v1_classes.txt": "c001 Holding a cup\n",
            },
        ),
        Record("A", (Caption("x"), Caption("y")), classes=(Label("Holding a cup", "action", 1, 0, 2),)),
    ),
    "charades_sta": (
        "charades_sta",
        "train",
        {"charades_sta_train.txt": "A 1 2.5##x ## y\n"},
        Record("A", (Caption("x ## y", 1, 2.5),)),
    ),
    "ucf101 folds": (
        *(
            "ucf101",
            None,
            {
                "trainlist01.txt": "Pushups/v_PushUps.avi 2\n",
                "testlist02.txt": "Pushups/v_PushUps.avi\n",
                "classInd.txt": "2 PushUps\n",
            },
        ),
        Record("v_PushUps", classes=(Label("PushUps", "action", 1),)),
    ),
    "hmdb51": (
        "hmdb51",
        "test2",
        {"brush_hair_test_split2.txt": "#1.b.avi 2 \nc.avi 1\n"},
        Record("#1.b", classes=(Label("brush_hair", "action"),)),
    ),
    "kinetics editions": (
        *(
            "kinetics",
            "val",
            {
                "val.csv": "label,youtube_id,time_start,time_end\nb,a,5,15\n",
                "label_map_k400.txt": "a\n",
                "label_map_k600.txt": "a\nb\n",
                "label_map_k700.txt": "a\nc\nb\n",
            },
        ),
        Record("a", classes=(Label("b", "action", 1),), excerpt=(5, 15)),
    ),
    "kinetics test": (
        "kinetics",
        "test",
        {"test.csv": "youtube_id,time_start,time_end\na,5,15\n"},
        Record("a", segments=(Segment(),), excerpt=(5, 15)),
    ),
    "ava": (
        *(
            "ava",
            "val",
            {
                "ava_val_v2.2.csv": "a,0902,0,0,1,1,2,0\na,0903,0.5,0,0.4,1,2,0\na,12,0,0,1,1,2,0\n",
                "ava_action_list_v2.2.pbtxt": 'label {\n name: "crawl"\n label_id: 2\n}',
            },
        ),
        Record("a", classes=(Label("crawl", "action", 1, 2, 2, (0, 0, 1, 1), 0),), excerpt=(900, 1801)),
    ),
    "50salads frames": (
        *(
            "50salads",
            "test1",
            {
                "rgb-01-1.txt": "action_start\n" * 15 + "add_oil\n" * 45,
                "rgb-01-2.txt": "add_oil\n",
                "test.split1.bundle": "rgb-01-1.txt\n",
            },
        ),
        Record(
            "rgb-01-1",
            classes=(Label("action_start", "action", None, 0, 0.5), Label("add_oil", "action", None, 0.5, 2)),
        ),
    ),
    "cmu_mosi semicolons": (
        *("cmu_mosi", "test", {"OpinionLevelSentiment.csv": "1,500;2,5;a;1;-0,2\n1;2;b;1;3\n", "test_list.txt": "a\n"}),
        Record("a", scores=(Score(-0.2, "sentiment", 1.5, 2.5),)),
    ),
    "audioset from a spreadsheet": (
        *(
            "audioset",
            "test",
            {"eval_segments.csv": 'sep=,\nMy sounds,,,\n# note,,,\n-a, 0, 10," ""/m/1",/m/2,"/m/3"""\n'},
        ),
        Record("-a", classes=tuple(Label(f"/m/{n}", "sound") for n in (1, 2, 3)), excerpt=(0, 10)),
    ),
    "crosstask": (
        *(
            "crosstask",
            None,
            {"videos.csv": "5,a_b,url\n", "tasks_primary.txt": TASK, "annotations/5_a_b.csv": "2,1,3\n"},
        ),
        Record(
            "a_b",
            classes=(Label("Make tea", "task"), Label("pour water", "step", 1, 1, 3)),
            steps=("boil water", "pour water"),
        ),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("is_from_windows", [False, True])
def test_a_layout_gives_its_record_from_the_file_and_from_the_folder(name, is_from_windows, write, records):
    format, split, files, record = LAYOUTS[name]
    saved = {path: "\ufeff" + text.replace("\n", "\r\n") if is_from_windows else text for path, text in files.items()}
    first, *_ = [write(f"notes/{path}", text) for path, text in saved.items()]
    assert records(format, first, split) == records(format, first.parent, split) == {record.video_id: record}
    with pytest.raises(UserError, match=r"split|videos_val"):
        records(format, first.parent, "holdout")


@pytest.mark.parametrize(
    ("format", "files", "message"),
    [
        ("activitynet_captions", {"train.json": '{"a": {"timestamps": [], "sentences": ["x"]}}'}, "0 timestamps and 1"),
        ("activitynet_captions", {"train.json": '{"a": {"timestamps": [[1]], "sentences": ["x"]}}'}, "is not a span"),
        ("tvqa", {"a.jsonl": lines(TVQA | {"answer_idx": 5})}, "count the 5 options from 0"),
        ("tvqa", {"a.jsonl": lines(TVQA | {"ts": "1-NaN"})}, "'NaN' is not a time"),
        ("violin", {"a.jsonl": lines({"vid_name": "a", "statement": "x", "answer": 2})}, "write true or false"),
        ("how2r", {"a.csv": "a,[0:60],[1:2],x\na,[0:60],[1:2],stir, then wait\n"}, "line 2.*double quotes"),
        ("how2r", {"a.csv": "a man sits,[1:2],[0:60],a\n"}, "not a YouTube id"),
        ("webvid", {"a.csv": 'videoid,name\n"1,000",x\n'}, "write a whole number"),
        ("how2qa", {"a.csv": "a,[0:60],[1:2],x\n"}, "line 1.*does not fit"),
        ("charades", {"a.csv": "id,descriptions,actions\nA,x,c001 2\n"}, "cannot read the action"),
        ("msrvtt", {"a.csv": "video_id\nvideo7\n", "videodatainfo.json": json.dumps(INFO)}, "video7 is not described"),
        ("ucf101", {"a.txt": "A/a.avi 2\n", "classInd.txt": "1 A\n"}, "numbers A 1"),
        ("ucf101", {"a.txt": "B/a.avi\n", "classInd.txt": "1 A\n"}, "'B' is not in"),
        ("hmdb51", {"list.txt": "a.avi 1\n"}, "does not tell its class"),
        ("crosstask", {"videos.csv": "5,a,url\n"}, r"needs the dataset's tasks_primary\.txt"),
        (
            "crosstask",
            {"videos.csv": "5,a,url\n", "tasks_primary.txt": TASK.replace("2", "3")},
            "cannot read this task",
        ),
        ("crosstask", {"videos.csv": "5,a,url\n", "tasks_primary.txt": TASK, "5_a.csv": "0,1,2"}, "count them from 1"),
        ("50salads", {"01-1-activityAnnotation.txt": "5 900 x", "timestamps-01-1.txt": "1\n9\n"}, "lie outside"),
        ("coco", {"a.json": '{"images": [], "annotations": [{"image_id": 1}]}'}, "1 is not listed"),
        ("visual_genome", {"a.json": json.dumps([{"id": 1, "regions": []}] * 2)}, "the id 1 is repeated"),
    ],
)
def test_a_fault_is_refused_with_its_cause(format, files, message, write, records):
    first, *_ = [write(f"notes/{path}", text) for path, text in files.items()]
    with pytest.raises(UserError, match=message):
        records(format, first)


VALUE = re.compile(r'"[^"\n]*"|[\w.]+|\[[^\[\]]*\]|\{[^{}]*\}')
JUNK = ["", '""', "null", "NaN", "true", "-1", "0", "1e999", "9" * 400, "[]", "[[]]", "[null, {}]", "{}", '"x y"', "\0"]


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=15)
@given(data=st.data())
def test_a_damaged_value_is_read_or_refused_and_never_a_crash(name, data, tmp_path_factory):
    format, split, files, _ = LAYOUTS[name]
    damaged = data.draw(st.sampled_from(list(files)))
    text = files[damaged]
    values = [found.span() for start in range(len(text)) if (found := VALUE.match(text, start))]
    start, end = data.draw(st.sampled_from(values))
    folder = tmp_path_factory.getbasetemp() / "damaged" / name
    for path, content in (files | {damaged: text[:start] + data.draw(st.sampled_from(JUNK)) + text[end:]}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content)
    try:
        sources = list(read_annotations(format, folder, folder, split))
    except UserError as error:
        assert str(folder) in str(error)
    else:
        assert all(Record.from_json(source.record.to_json()) == source.record for source in sources)


def test_a_file_of_one_split_is_not_served_as_another(write, records):
    with pytest.raises(UserError, match="use one of val"):
        records("tvr", write("tvr_val_release.jsonl", lines(QUERY)), "train")


def test_bad_spans_and_repeated_ids_are_named(write, videos):
    spans = ["0-3", "1-3", "3-1", "2-2"]
    path = write("q.jsonl", lines(*(TVQA | {"ts": span, "qid": qid} for span, qid in zip(spans, "1123", strict=True))))
    [source] = read_annotations("tvqa", path, videos)
    assert [question.start for question in source.record.questions] == [0]
    [blank] = read_annotations("tvqa", write("blank.jsonl", lines(TVQA | {"q": " "})), videos)
    assert not blank.record.questions and "the question is empty" in blank.dropped[0]
    reasons = ["line 3: the question ends at 1.0 s", "line 4: the question has zero length", "repeats the id '1'"]
    assert all(reason in dropped for reason, dropped in zip(reasons, source.dropped, strict=True))


def test_a_query_never_comes_back_as_a_subtitle(write, videos, caplog):
    write("tv_subtitles.jsonl", lines(SPOKEN))
    path = write("q.jsonl", lines(QUERY | {"desc": "ann : Hello"}, QUERY | {"vid_name": "b"}))
    source, _ = read_annotations("tvr", path, videos)
    assert not source.record.subtitles and "is also a caption" in source.dropped[0]
    assert "1 of 2 videos, such as b, have no subtitles" in caplog.text


def test_a_folder_per_class(write, videos, records):
    for name in [
        "train/dog/a.1.mp4",
        "train/dog/a.1.jpg",
        "train/cat/x/b.wav",
        "val/dog/c.png",
        "val/lost.mp4",
        "val/n.txt",
    ]:
        write(f"videos/{name}")
    cat, dog = (Label("cat", index=0),), (Label("dog", index=1),)
    assert {key: record.classes for key, record in records("folders", None, "train").items()} == {
        "train/cat/x/b": cat,
        "train/dog/a.1": dog,
    }
    kept, lost = read_annotations("folders", None, videos, "validation")
    assert (kept.record.classes, kept.path) == (dog, videos / "val/dog/c.png") and "no class" in lost.dropped[0]
    assert list(records("folders", videos / "train")) == ["cat/x/b", "dog/a.1"]
    with pytest.raises(UserError, match="no folder for each class"):
        records("folders", videos / "val/dog")


def test_a_class_may_be_called_train(write, records):
    for name in ["train/a.mp4", "train/a.avi", "bus/a.mp4"]:
        write(f"videos/{name}")
    found = {key: record.classes[0].name for key, record in records("folders", None).items()}
    assert found == {"bus/a": "bus", "train/a.avi": "train", "train/a.mp4": "train"}
