"""Every real annotation file gives the counts that were computed from it independently."""

import csv
import json
import shutil
from collections import Counter

import pytest

from datamodules.core.errors import UserError
from datamodules.core.record import ITEM_FIELDS, Caption, Label, Question, Record, Score, Segment
from datamodules.formats import read_annotations

# The format is the path's first folder. Labels are counted by kind.
COUNTS = [
    ("howto100m/HowTo100M_v1.csv", None, 4, {"category": 4, "subcategory": 4, "task": 4}),
    ("webvid/test_webvid.csv", None, 20, {"captions": 20}),
    ("webvid", "test", 20, {"captions": 20}),
    ("msrvtt/train_val_videodatainfo.json", "val", 5, {"captions": 100, "category": 5}),
    ("msrvtt/MSRVTT_train.9k.csv", None, 10, {"captions": 200, "category": 10}),
    ("msrvtt/MSRVTT_train.9k.csv", "train", 10, {"captions": 200, "category": 10}),
    ("msrvtt", "9K", 10, {"captions": 200, "category": 10}),
    ("msrvtt", "1k-A", 1000, {"captions": 1000}),
    ("msrvtt/qa_val.jsonl", "val", 3, {"questions": 60}),
    ("youcook2/youcookii_annotations_trainval.json", None, 18, {"captions": 104, "recipe": 18}),
    ("youcook2", "train", 11, {"captions": 62, "recipe": 11}),
    ("youcook2", "val", 7, {"captions": 42, "recipe": 7}),
    ("youcook2/validation_youcook.csv", "val", 7, {"captions": 40, "recipe": 7}),
    ("didemo/val_data.json", None, 12, {"captions": 51}),
    ("activitynet_captions/val_1.json", None, 15, {"captions": 54}),
    ("activitynet_captions", "val_2", 15, {"captions": 55}),
    ("activitynet_captions", "val", 15, {"captions": 109}),
    ("activitynet_captions/train.json", None, 15, {"captions": 60, "dropped": 3}),
    ("charades/Charades_v1_test.csv", None, 21, {"captions": 55, "action": 175}),
    ("charades/charades_sta_test.txt", "test", 14, {"captions": 40}),
    ("tgif/tgif-v1.0.tsv", None, 10, {"captions": 10}),
    ("tgif", "test", 10, {}),
    ("tgif_qa/Test_action_question.csv", None, 25, {"questions": 25}),
    ("tgif_qa/Test_count_question.csv", None, 25, {"questions": 25}),
    ("tgif_qa", "test_frameqa", 25, {"questions": 25}),
    ("tgif_qa", "test_transition", 13, {"questions": 25}),
    ("how2r/how2R_val_release.csv", None, 16, {"captions": 33, "segments": 31}),
    ("how2qa/how2QA_val_release.csv", None, 15, {"questions": 30}),
    ("how2qa/how2qa_val_release.jsonl", None, 25, {"questions": 25}),
    ("tvr/tvr_val_release.jsonl", None, 40, {"captions": 40}),
    ("tvc", "test", 20, {"segments": 20}),
    ("tvc/sample_val_predictions.jsonl", None, 20, {"captions": 20, "segments": 20}),
    ("tvqa/tvqa_test_public.jsonl", None, 27, {"questions": 27}),
    ("tvqa/tvqa_plus_val.json", None, 4, {"questions": 15}),
    ("violin", "test", 5, {"questions": 30}),
    ("coin/COIN.json", None, 20, {"task": 20, "action": 81}),
    ("coin", "test", 19, {"task": 19, "action": 79}),
    ("crosstask", None, 15, {"task": 15, "step": 90}),
    ("crosstask/videos.csv", "related", 2, {"task": 2}),
    ("ucf101/trainlist01.txt", None, 28, {"action": 28}),
    ("ucf101", "test1", 29, {"action": 29}),
    *(
        ("hmdb51/wave_test_split1.txt", split, n, {"action": n})
        for split, n in [("train", 70), ("test", 30), ("unused", 4)]
    ),
    *(("hmdb51", split, n, {"action": n}) for split, n in [("train1", 140), ("test", 60), ("unused", 11)]),
    ("kinetics/kinetics-400_val.csv", "val", 33, {"action": 33}),
    ("ava/ava_sample.csv", None, 2, {"action": 8}),
    ("ava/ava_val_7col.csv", None, 1, {"action": 30}),
    ("cmu_mosi", None, 2, {"scores": 50}),
    ("esc50/esc50.csv", None, 50, {"sound": 50}),
    *(("esc50", f"test{fold}", n, {"sound": n}) for fold, n in enumerate([25, 8, 6, 7, 4], 1)),
    ("esc50", "train2", 42, {"sound": 42}),
    ("audioset", "eval", 30, {"sound": 76}),
]


@pytest.fixture
def real(shared, records):
    return lambda name, split=None: records(name.partition("/")[0], shared / "data/annotations" / name, split)


def items(records, field):
    return [item for record in records.values() for item in getattr(record, field)]


def names(records, kind):
    return {label.name for label in items(records, "classes") if label.kind == kind}


@pytest.mark.parametrize(("name", "split", "count", "expected"), COUNTS, ids=[f"{row[0]}:{row[1]}" for row in COUNTS])
def test_true_counts(name, split, count, expected, shared, videos):
    sources = list(read_annotations(name.partition("/")[0], shared / "data/annotations" / name, videos, split))
    found = Counter(dropped=sum(len(source.dropped) for source in sources))
    for record in (source.record for source in sources):
        found.update({field: len(getattr(record, field)) for field in ITEM_FIELDS if field != "classes"})
        found.update(label.kind for label in record.classes)
        assert Record.from_json(record.to_json()) == record
    assert len({source.record.video_id for source in sources}) == len(sources) == count
    assert dict(+found) == expected


@pytest.mark.parametrize(
    ("format", "name", "folder", "count", "captions"),
    [
        ("msvd", "videos/msvd/testing_label.json", "videos/msvd/clips", 89, 1493),
        ("coco", "images/coco/captions_val2017.json", "images/coco", 50, 250),
    ],
)
def test_sets_with_their_files_find_every_one(format, name, folder, count, captions, shared):
    sources = list(read_annotations(format, shared / "data" / name, shared / "data" / folder))
    assert sum(source.path.is_file() for source in sources) == len(sources) == count
    texts = [caption.text for source in sources for caption in source.record.captions]
    assert len(texts) == captions and all(text == text.strip() for text in texts)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (
            "ucf101",
            {"v_ApplyEyeMakeup_g01_c01": ("ApplyEyeMakeup", 0), "v_BaseballPitch_g01_c01": ("BaseballPitch", 6)},
        ),
        (
            "hmdb51",
            {
                "RATRACE_wave_f_nm_np1_fr_goo_37": ("wave", None),
                "Turnk_r_Pippi_Michel_cartwheel_f_cm_np2_le_med_6": ("cartwheel", None),
            },
        ),
        ("kinetics", {"SOX5yA1l24A": ("using segway", 375)}),
    ],
)
def test_real_videos_get_their_class(format, expected, shared):
    sources = read_annotations(format, shared / "data/annotations" / format, shared / "data/videos" / format)
    found = {
        source.record.video_id: source.record.fitted_to(11.08)[0].classes for source in sources if source.path.exists()
    }
    assert found.items() >= {key: (Label(name, "action", index),) for key, (name, index) in expected.items()}.items()


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        *(("coin", "task", 18), ("ucf101/trainlist01.txt", "action", 27), ("ucf101/testlist01.txt", "action", 29)),
        *(("kinetics", "action", 15), ("esc50", "sound", 22)),
    ],
)
def test_true_numbers_of_classes(name, kind, count, real):
    assert len(names(real(name), kind)) == count


@pytest.mark.parametrize(
    ("name", "video_id", "item"),
    [
        ("msrvtt", "video0", Label("vehicles/autos", "category", 9)),
        ("msrvtt/qa_val.jsonl", "video6513", Question("what is a family having?", answer="coversation", kind="what")),
        ("youcook2/validation_youcook.csv", "xHr8X2Wpmno", Caption("pick the ends off the verdalago", 47, 60)),
        ("charades", "YSKX3", Label("c077", "action", 77, 12.1, 18)),
        ("how2r", "z0r8QCIuHaM", Segment(180, 240)),
        ("how2r", "z0r8QCIuHaM", Caption("The woman placed the design on the fabric", 180, 187.07)),
        ("tvc", "s08e06_seg02_clip_05", Segment(12.61, 15.01, "102867")),
        ("coin", "LtRSn-ntcLY", Label("take out the laptop CD drive", "action", 211, 60, 69)),
        ("ava/ava_sample.csv", "0f39OWEqJ24", Label("stand", "action", 11, 2, 2, (0.031, 0.162, 0.67, 0.995), 0)),
        ("cmu_mosi", "_dI--eQ6qVU", Score(-0.2, "sentiment", 47.78390023, 59.24784581)),
        ("esc50", "1-100038-A-14", Label("chirping_birds", "sound", 14)),
        ("audioset", "--4gqARaEJE", Label("Domestic animals, pets", "sound", 73)),
    ],
)
def test_an_item_is_read_as_its_file_gives_it(name, video_id, item, real):
    record = real(name)[video_id]
    assert item in [each for field in ITEM_FIELDS for each in getattr(record, field)]


def test_didemo_takes_the_chunks_that_most_annotators_chose(real):
    records = real("didemo")
    caption = next(caption for caption in items(records, "captions") if caption.id == "49152")
    assert (caption.start, caption.end, caption.votes) == (5, 10, ((5, 10), (5, 10), (5, 10), (0, 5)))
    assert "79785633@N03_7901361222_8bb0dfc88f" in records and not any("." in video_id for video_id in records)


def test_spans_that_overrun_the_video_stay(real, shared):
    entries = json.loads((shared / "data/annotations/activitynet_captions/train.json").read_text())
    fitted = [
        record.fitted_to(entries[key]["duration"])[0] for key, record in real("activitynet_captions", "train").items()
    ]
    assert sum(caption.end > record.duration for record in fitted for caption in record.captions) == 3


def test_how2qa_moves_the_right_answer_and_keeps_track_of_it(real, shared):
    with (shared / "data/annotations/how2qa/how2QA_val_release.csv").open() as file:
        expected = sorted((row[5].strip(), row[6].strip(), sorted(row[2:5] + row[6:])) for row in csv.reader(file))
    questions = items(real("how2qa"), "questions")
    assert sorted((each.text, each.options[each.answer], sorted(each.options)) for each in questions) == expected
    assert {each.answer for each in questions} == {0, 1, 2, 3}


def test_answers_have_the_type_of_their_form(real):
    tgif = {each.id: each for each in items(real("tgif_qa"), "questions")}
    assert tgif["ACTION4"].options[tgif["ACTION4"].answer] == "flap wings" and tgif["COUNT12"].answer == "3"
    kinds = {("action", "choice"), ("transition", "choice"), ("count", "open"), ("frameqa", "open")}
    assert Counter((each.kind, each.form) for each in tgif.values()) == dict.fromkeys(kinds, 25)
    assert next(each for each in items(real("tvqa/tvqa_plus_val.json"), "questions") if each.id == "133290").answer == 3
    withheld = items(real("tvqa"), "questions")
    assert {each.answer for each in withheld} == {None} and sum(each.start is None for each in withheld) == 2
    assert Counter(repr(each.answer) for each in items(real("violin"), "questions")) == {"True": 15, "False": 15}


def test_other_true_counts(real):
    assert Counter(each.kind for each in items(real("tvr"), "captions")) == {"v": 26, "t": 7, "vt": 7}
    signs = Counter((each.value > 0) - (each.value < 0) for each in items(real("cmu_mosi"), "scores"))
    assert signs == {1: 34, -1: 14, 0: 2}
    assert len({each.index for each in items(real("coin"), "classes") if each.kind == "action"}) == 54
    assert len({(each.start, each.box) for each in items(real("ava/ava_sample.csv"), "classes")}) == 3
    assert sum(not record.classes for record in real("charades").values()) == 2


def test_crosstask_steps_point_into_their_task(real, shared, write, records):
    assert len(real("crosstask", "train")) == 7 and real("crosstask", "val") == real("crosstask/videos_val.csv")
    assert len(real("crosstask", "val")) == 6
    for record in real("crosstask").values():
        assert all(record.steps[label.index] == label.name for label in record.classes if label.kind == "step")
    tasks = (shared / "data/annotations/crosstask/tasks_primary.txt").read_text()
    write("all/tasks_primary.txt", tasks)
    numbers = [block.split()[0] for block in tasks.strip().split("\n\n")]
    every = records("crosstask", write("all/videos.csv", "".join(f"{number},v{number},url\n" for number in numbers)))
    assert (len(every), len(items(every, "steps"))) == (18, 133)


def test_50salads_needs_each_frames_clock_value(shared, tmp_path, records):
    folder = shutil.copytree(shared / "data/annotations/50salads", tmp_path / "salads")
    folder.chmod(0o755)
    with pytest.raises(UserError, match=r"needs the dataset's timestamps-01-1\.txt"):
        records("50salads", folder)
    for session in ["01-1", "01-2"]:
        clock = range(53704269 - 90 * 33337, 450_000_000, 33337)
        (folder / f"timestamps-{session}.txt").write_text("".join(f"{value} frame.png\n" for value in clock))
    found = records("50salads", folder)
    kinds = [Counter(label.kind for label in record.classes) for record in found.values()]
    assert [(each["activity"], each["activity"] + each["phase"]) for each in kinds] == [(2, 37), (5, 54)]
    first = next(label for label in found["rgb-01-1"].classes if label.kind == "action")
    assert first == Label("cut_tomato", "action", 8, 3, pytest.approx(3 + (106878578 - 53704269) / 1e6, abs=0.05))
