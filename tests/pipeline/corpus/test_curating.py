"""`curate`, on videos of coloured scenes and with a tiny CLIP that knows their colours."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from datamodules import Caption, Encoding, Record, ShardSet, UserError, check, prepare
from datamodules.media import open_video, transcode, write_video
from datamodules.shards.format.manifest import Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from pipeline.corpus.curation import duplicates, fit, scorers
from pipeline.corpus.curation.fingerprints import WIDTH, are_copies, fingerprint
from tests.every_model import ShortRun
from tests.image_text import COLOURS, FPS, SIDE, scene, write_clip_model
from tests.support import TOY_EXTRACTOR, cli, curve, files_in, lines

HOSTILE = '<script>alert("红")</script>'
TABLE = f"""video,caption,start,end,category
story.mp4,a blue scene,1,4,Stories
story.mp4,a green scene,3,6,Stories
story.mp4,a red scene,5,8,Stories
story.mp4,a cyan scene,9,12,Stories
red.mp4,a red scene,,,Warm
red.mp4,a green scene,,,Warm
red-trimmed.mp4,a red scene,,,Warm
pink.mp4,a pink scene,,,Warm
cyan.mp4,a cyan scene,,,Cold
green.mp4,a green scene,,,Cold
blue.mp4,"{HOSTILE.replace('"', '""')} a red scene",,,Cold
"""
COLUMNS = {"caption": "caption", "label.category": "category"}
EXACT = {"precision": "fp32", "workers": 0}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip_model(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Three shards. The story's scenes are red, green, blue and yellow, of 3 s each."""
    folder = tmp_path_factory.mktemp("noisy")
    story = [scene(colour, 3, number) for number, colour in enumerate(["red", "green", "blue", "yellow"])]
    write_video(folder / "story.mp4", np.concatenate(story), FPS)
    for number, colour in enumerate(["red", "pink", "cyan", "green", "blue"], 10):
        write_video(folder / f"{colour}.mp4", scene(colour, 4, number), FPS)
    write_video(folder / "trimmed.mp4", scene("red", 4, 10)[7:33], FPS)
    transcode(folder / "trimmed.mp4", folder / "red-trimmed.mp4", Encoding(short_side=32, crf=30))
    (folder / "t.csv").write_text(TABLE)
    prepare("table", folder / "t.csv", folder, folder / "shards", columns=COLUMNS, shard_records=3, workers=0)
    return folder / "shards"


@pytest.fixture(scope="module")
def curated(noisy, clip, tmp_path_factory):
    out = tmp_path_factory.mktemp("curated")
    return out, pipeline.curate(noisy, out, scorer=clip, min_score=0.7, **EXACT)


def again(curated, clip, shards, out, **options):
    """With the measurements of `curated`."""
    options = EXACT | {"scorer": clip, "min_score": 0.7, "measurements": curated[0] / "measurements"} | options
    pipeline.curate(shards, out, **options)
    return captions_in(out)


def captions_in(shards):
    return {one.record.video_id: [(c.text, c.start, c.end) for c in one.captions] for one in ShardSet(shards)}


def reasons(out):
    return {line["key"]: line["reason"] for line in lines(out / "left_out.jsonl")}


def test_the_view_has_what_fits_where_it_fits_and_each_video_once(curated):
    out, report = curated
    story = [("a red scene", 0, 3), ("a green scene", 3, 6), ("a blue scene", 6, 9)]
    whole = {colour: [(f"a {colour} scene", None, None)] for colour in ("red", "pink", "cyan", "green")}
    assert captions_in(out) == {"story": story} | whole
    assert reasons(out) == {"red-trimmed": "it is a copy of red", "blue": "all of its captions score under 0.7"}
    assert (report.videos, report.kept_videos, report.captions, report.kept_captions) == (7, 5, 11, 7)
    assert (report.moved_captions, report.dropped_videos) == (2, {"low_scores": 1, "duplicate": 1})


def test_each_caption_has_a_line_whose_score_is_that_of_transformers(curated, noisy, clip):
    import transformers

    written = lines(curated[0] / "scores.jsonl")
    assert len(written) == 11 and "红" in (curated[0] / "scores.jsonl").read_text()
    assert all(line["kept"] == (line["score"] >= 0.7 and line["video"] != "red-trimmed") for line in written)
    model, tokenizer = transformers.CLIPModel.from_pretrained(clip), transformers.AutoTokenizer.from_pretrained(clip)
    processor, stored = transformers.CLIPImageProcessor.from_pretrained(clip), {s.key: s for s in ShardSet(noisy)}
    for line in (line for line in written if line["video"] in ("story", "red")):
        with open_video(stored[line["video"]].video_file()) as video:
            frames = video.frames_at(np.arange(line["start"] or 0, line["end"] or 4) + 0.5, SIDE)
        ids = tokenizer(line["caption"], return_tensors="pt").input_ids
        embedded = model(ids, processor(list(frames), return_tensors="pt").pixel_values)
        expected = torch.cosine_similarity(embedded.text_embeds, embedded.image_embeds.mean(0))
        assert line["score"] == pytest.approx(expected.item(), abs=1e-3)


def test_the_page_shows_pictures_and_keeps_text_as_text(curated):
    page = (curated[0] / "curation.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "<svg" in page and "Duplicates (1)" in page
    assert page.count("<img") == 3 * (5 + 2 * 2 + 4 + 2)  # Kept, moved, low (one of them moved), and a copy.


def test_the_view_copies_no_video_and_other_commands_take_it(curated, tmp_path):
    out = curated[0]
    assert all(list(stored.members) == ["json"] for stored in ShardSet(out)) and not ShardSet(out).streams
    assert (check(out, workers=0).videos, check(out, workers=0).bad) == (5, [])
    assert pipeline.extract(out, "colours", tmp_path / "features", workers=0).videos == 5
    ShortRun("univl", out, tmp_path / "run", {"trainer.steps": 2})()
    assert len(curve(tmp_path / "run")) == 2
    assert pipeline.curate(out, tmp_path / "twice", scorer="none", workers=0).kept_captions == 7


def test_other_choices_reuse_the_measurements(curated, noisy, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(scorers, "TextTower", None)
    monkeypatch.setattr("pipeline.corpus.curation.fingerprints.open_video", None)
    assert sum(map(len, again(curated, clip, noisy, tmp_path / "all", min_score=-1).values())) == 10
    assert list(again(curated, clip, noisy, tmp_path / "cold", categories=" COLD")) == ["cyan", "green"]
    assert "red-trimmed" in again(curated, clip, noisy, tmp_path / "copies", keep_duplicates=True)
    assert pipeline.curate(noisy, curated[0], scorer=clip, min_score=0.7) == curated[1]
    with pytest.raises(UserError, match=r"choose another --out\. With --measurements"):
        pipeline.curate(noisy, curated[0], scorer=clip)


def test_a_query_selects_a_domain_and_no_shift_leaves_the_times(curated, noisy, clip, tmp_path):
    asked = {"queries": ["a pink scene", "a cyan scene"], "keep_share": 0.3}
    assert list(again(curated, clip, noisy, tmp_path / "asked", **asked)) == ["pink", "cyan"]
    assert again(curated, clip, noisy, tmp_path / "still", max_shift=0)["story"] == [("a green scene", 3, 6)]


def test_the_default_threshold_parts_a_clips_own_caption_from_those_of_other_videos(clip, tmp_path):
    rows = ["video,caption"]
    for number, colour in enumerate([*COLOURS, "red"]):
        write_video(tmp_path / f"{number}.mp4", scene(colour, 1, number), FPS)
        rows.append(f"{number}.mp4,a {colour if number < 6 else 'cyan'} scene")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    prepare("table", tmp_path / "t.csv", tmp_path, tmp_path / "shards", workers=0)
    pipeline.curate(tmp_path / "shards", tmp_path / "out", scorer=clip, **EXACT)
    assert list(reasons(tmp_path / "out")) == ["6"]


def test_a_video_that_holds_a_test_clip_is_dropped(curated, noisy, clip, tmp_path):
    write_video(tmp_path / "exam.mp4", scene("blue", 3, 2)[4:], FPS)
    write_video(tmp_path / "other.mp4", scene("pink", 3, 99), FPS)
    prepare("videos", None, tmp_path, tmp_path / "test", encoding=Encoding(short_side=40, fps=5), workers=0)
    kept = again(curated, clip, noisy, tmp_path / "out", test_shards=tmp_path / "test", keep_duplicates=True)
    assert list(kept) == ["red", "red-trimmed", "pink", "cyan", "green"]
    assert reasons(tmp_path / "out")["story"] == f"it is a copy of exam in {tmp_path / 'test'}"


def test_hosts_that_share_the_work_and_small_batches_give_the_same_view(curated, noisy, clip, tmp_path, monkeypatch):
    options = EXACT | {"scorer": clip, "min_score": 0.7}
    with pytest.raises(UserError, match="several hosts need the frames' embeddings first"):
        pipeline.curate(noisy, tmp_path / "out", rank=0, world_size=2, **options)
    pipeline.extract(noisy, str(clip), tmp_path / "embedded", stream="clip", workers=0)
    monkeypatch.setattr(fit, "_STORED_SPANS", 3)
    for rank in (1, 0):
        assert not pipeline.curate(
            tmp_path / "embedded", tmp_path / "out", rank=rank, world_size=2, **options
        ).is_finished
    monkeypatch.setattr(scorers, "TextTower", None)
    assert pipeline.curate(tmp_path / "embedded", tmp_path / "out", **options) == curated[1]
    assert captions_in(tmp_path / "out") == captions_in(curated[0])


@pytest.mark.slow
def test_the_command_on_two_devices_writes_the_same(curated, noisy, clip, tmp_path_factory, capfd):
    out, flags = tmp_path_factory.mktemp("two"), ["--min_score", 0.7, "--precision", "fp32", "--devices", 2]
    shutil.copytree(frames := next(curated[0].glob("measurements/frames-*")), out / "measurements" / frames.name)
    status, printed, _ = cli(capfd, "curate", noisy, "--out", out, "--scorer", clip, "--json", *flags)
    assert (status, json.loads(printed)["kept_captions"]) == (0, 7)
    assert "scores.jsonl" in files_in(out) and files_in(out).items() <= files_in(curated[0]).items()


@pytest.mark.parametrize("model", ["univl", "clipbert", "videobert"])
def test_any_export_scores_as_it_does_alone(model, noisy, tmp_path):
    ShortRun(model, noisy, tmp_path / "run", {"trainer.steps": 2})()
    loaded = pipeline.export(tmp_path / "run", tmp_path / "export") and pipeline.load(tmp_path / "export", workers=0)
    pipeline.curate(noisy, tmp_path / "out", scorer=tmp_path / "export", min_score=-1e9, max_shift=2)
    (line,) = (line for line in lines(tmp_path / "out" / "scores.jsonl") if line["video"] == "pink")
    number = [stored.key for stored in ShardSet(noisy)].index("pink")
    expected = loaded.score(line["caption"], ShardSet(noisy))[0, number]
    if model == "univl":
        sides = loaded.embed_texts(line["caption"]), loaded.embed_videos(ShardSet(noisy))[number]
        expected = torch.cosine_similarity(*sides)
    assert line["score"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_video_that_cannot_be_read_is_named_and_the_others_keep_their_scores(curated, noisy, clip, tmp_path):
    shutil.copytree(noisy, shards := tmp_path / "shards")
    with (shards / "shard-000001.tar").open("r+b") as tar:
        tar.seek(ShardSet(shards)[3].members["mp4"][0] + 50)
        tar.write(b"damage")
    pipeline.curate(shards, tmp_path / "out", scorer=clip, min_score=0.7, **EXACT)
    assert "damaged" in reasons(tmp_path / "out")["pink"]
    assert captions_in(tmp_path / "out") == {key: c for key, c in captions_in(curated[0]).items() if key != "pink"}


def write_rows(folder, videos):
    folder.mkdir()
    records = [
        (Record(f"v{n}", (Caption("text"),), duration=len(rows)), {"toy.npy": encode_features(rows)})
        for n, rows in enumerate(videos)
    ]
    entries = [write_shard(folder / f"shard-{n:06d}.tar", records[n::2]) for n in range(2)]
    Manifest(entries, streams={"toy": replace(TOY_EXTRACTOR, width=64)}).write(folder)
    return folder


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9)), min_size=1, max_size=30), st.sampled_from([40, 2**24]))
def test_of_stored_features_exactly_the_longest_of_each_original_stays(tmp_path_factory, copies, keys_in_memory):
    folder, rng = tmp_path_factory.mktemp("copies"), np.random.default_rng(0)
    originals = 3 + rng.normal(size=(20, 30, 64))
    cuts = [originals[n, cut + 1 : 30 - cut] + 0.01 * rng.normal(size=(29 - 2 * cut, 64)) for n, cut in copies]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(duplicates, "_KEYS_IN_MEMORY", keys_in_memory)
        pipeline.curate(write_rows(folder / "shards", [*cuts, *originals]), folder / "out", scorer="none", workers=0)
    assert set(captions_in(folder / "out")) == {f"v{len(cuts) + n}" for n in range(20)}


def test_one_background_or_one_opening_does_not_make_two_videos_copies():
    rng = np.random.default_rng(0)
    background, (one, other) = 5 * rng.normal(size=WIDTH), rng.normal(size=(2, 80, WIDTH))

    def copies(*videos):
        return are_copies(*(fingerprint(video)["vectors"] for video in videos))

    assert not copies(background + one, background + other) and copies(background + one, background + one[30:])
    assert not copies(one, np.concatenate([one[:20], other])) and copies(one[:70], np.concatenate([one[10:], other]))
    assert copies(background + 0 * one, background + 0.05 * other) and not copies(0 * one, 0 * one)


def test_mistakes_are_named_before_any_work(noisy, features, clip, tmp_path):
    for shards, options, message in (
        (noisy, {"categories": ["Warm", "Tepid"]}, "has the category 'Tepid'. It has: Stories, Warm, Cold"),
        (noisy, {"queries": "cooking"}, "--query and --keep_share go together"),
        (noisy, {"queries": "cooking", "keep_share": 25}, "above 0 and at most 1"),
        (noisy, {"scorer": "none", "min_score": 0.1}, "need scores"),
        (noisy, {"max_shift": 10_000}, "give 0 to 120"),
        (noisy, {"scorer": tmp_path / "nowhere"}, "is not an export"),
        (noisy, {"test_shards": features}, "neither video nor the same features"),
        (features, {}, "judges frames"),
        (f"pipe:cat {noisy}/shard-000000.tar", {}, "cannot hold a command"),
    ):
        with pytest.raises(UserError, match=message):
            pipeline.curate(shards, tmp_path, **{"scorer": clip} | options)
    assert not list(tmp_path.iterdir())


def test_videos_that_differ_only_in_colour_are_not_copies(tmp_path):
    for colour in COLOURS:
        write_video(tmp_path / f"{colour}.mp4", scene(colour, 2, 0), FPS)
    prepare("videos", None, tmp_path, tmp_path / "shards", workers=0)
    assert pipeline.curate(tmp_path / "shards", tmp_path / "out", scorer="none", workers=0).kept_videos == len(COLOURS)
