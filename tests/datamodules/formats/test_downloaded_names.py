"""Files are found under the names that downloaders give them, and timed rightly whether cut or whole."""

import json

import pytest

from datamodules.core.record import Label, Score
from datamodules.formats import read_annotations

ID = "-ab_cd-EF12"
KINETICS = f"label,youtube_id,time_start,time_end\nrun,{ID},30,40\n"
AUDIOSET = f'# YTID, start_seconds, end_seconds, positive_labels\n{ID}, 30.000, 40.000, "/m/1"\n'
CUT = ["{}_000030_000040.mp4", "run/{}_30_40.mkv", "{}_30000_40000.mp4", "Y{}_30.000_40.000.mp4", "{}_30.mp4"]
UNMARKED = ["{}.mp4", "Y{}.webm", "A title [{}].webm", "A title-{}.mp4"]


@pytest.mark.parametrize(("format", "text"), [("kinetics", KINETICS), ("audioset", AUDIOSET)])
@pytest.mark.parametrize("name", CUT + UNMARKED)
def test_an_excerpt_is_found_and_timed(format, text, name, write, videos):
    path = write("videos/" + name.format(ID))
    [source] = read_annotations(format, write("list.csv", text), videos)
    spans = [
        [(label.start, label.end) for label in source.record.fitted_to(seconds)[0].classes]
        for seconds in (10.4, 25, 90)
    ]
    assert (source.record.video_id, source.path) == (ID, path)
    assert spans == ([[(None, None)]] * 3 if name in CUT else [[(None, None)], [], [(30, 40)]])


def test_audioset_takes_the_sound_file_only_without_a_video(write, videos):
    for name in [f"{ID}.wav", f"{ID}.mp4"]:
        path = write(f"videos/{name}")
        assert next(read_annotations("audioset", write("list.csv", AUDIOSET), videos)).path == path


def test_excerpts_of_one_upload_are_told_apart(write, videos):
    whole = write(f"videos/{ID}.mp4")
    sources = list(read_annotations("kinetics", write("list.csv", KINETICS + f"sit,{ID},50,60\nx,b,9,2\n"), videos))
    assert [
        (source.record.video_id, source.path, source.record.fitted_to(90)[0].classes) for source in sources[:2]
    ] == [
        (f"{ID}_000030_000040", whole, (Label("run", "action", None, 30, 40),)),
        (f"{ID}_000050_000060", whole, (Label("sit", "action", None, 50, 60),)),
    ]
    assert not sources[2].record.is_annotated and "before its start" in sources[2].dropped[0]


@pytest.mark.parametrize(("seconds", "instant"), [(901, 2), (5400, 902)])
def test_ava_is_timed_in_the_cut_and_in_the_film(seconds, instant, write, records):
    [label] = records("ava", write("list.csv", "a,0902,0,0,1,1,12\n"))["a"].fitted_to(seconds)[0].classes
    assert label.start == label.end == instant


def test_an_opinion_uses_its_own_file_if_there_is_one(write, records):
    write("videos/Segmented/a_2.mp4")
    found = records("cmu_mosi", write("list.csv", "1,2,a,1,0.5\n3,4,a,2,-1\n"))
    assert {key: record.scores for key, record in found.items()} == {
        "a": (Score(0.5, "sentiment", 1, 2),),
        "a_2": (Score(-1, "sentiment"),),
    }


DIDEMO = json.dumps([{"video": "1@N0_a.mov", "description": "x", "times": [[0, 0]]}])
ACTIVITYNET = json.dumps({f"v_{ID}": {"timestamps": [], "sentences": []}})


@pytest.mark.parametrize(
    ("format", "list_name", "text", "name"),
    [
        *(("didemo", "a.json", DIDEMO, name) for name in ["1@N0_a.mov", "1@N0_a.mp4", "1@N0_a.mov.mp4", "1@N0_a."]),
        *(
            ("activitynet_captions", "a.json", ACTIVITYNET, name)
            for name in [f"v_{ID}.mkv", f"{ID}.mp4", f"x [{ID}].mp4"]
        ),
        ("webvid", "a.csv", "videoid,name\n12,x\n", "000001_000050/12.mp4"),
        ("lsmdc", "a.csv", "f_0.0.1.0-0.0.2.0" + "\t0.0.1.0" * 4 + "\tx\n", "f/f_0.0.1.0-0.0.2.0.avi"),
        ("esc50", "a.csv", "filename,fold,target,category\n1-A.wav,1,0,dog\n", "audio/1-A.ogg"),
        ("visual_genome", "a.json", '[{"id": 1, "regions": []}]', "VG_100K_2/1.jpg"),
    ],
)
def test_a_file_is_found(format, list_name, text, name, write, videos):
    path = write(f"videos/{name}")
    assert [source.path for source in read_annotations(format, write(list_name, text), videos)] == [path]


def test_files_numbered_by_video2dataset_are_found_by_address_and_never_by_number(write, videos):
    path = write("videos/10000/10000012.mp4")
    write("videos/10000/10000012.json", json.dumps({"url": "https://h/b.mp4"}))
    table = write("a.csv", "videoid,name,contentUrl\n10000012,x,https://h/a.mp4\n7,y,https://h/b.mp4\n")
    absent, found = read_annotations("webvid", table, videos)
    assert not absent.path.exists() and found.path == path
    assert next(read_annotations("tgif", write("a.tsv", "https://h/b.mp4\tx\n"), videos)).path == path
