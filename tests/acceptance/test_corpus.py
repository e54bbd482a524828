"""`transcribe` and `curate` on real recordings and videos. Their pages in docs/ quote the figures."""

import json
import shutil
import statistics
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchmetrics.functional.classification import binary_auroc

import pipeline
from benchmarks import curation_scale, transcription
from datamodules import ShardSet, prepare
from datamodules.media import write_video
from datamodules.shards.format.job import Made, Share
from pipeline.config.corpus import DEFAULT_SCORER
from pipeline.core.devices import fastest_precision, pick_device
from pipeline.corpus.extraction.storing import mirroring
from tests.copies import frames_of, write_copy
from tests.image_text import write_clip_model
from tests.speech import RATE, WHISPER, said
from tests.support import curve, lines, vidlang

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3 * 3600)]

# The first stage of univl/small, on the two-layer BERT of recipes/plans/msrvtt.yaml.
SMALL_UNIVL = {
    "model.text_weights": "google/bert_uncased_L-2_H-128_A-2",
    **{"model.width": 128, "model.heads": 2, "model.feedforward_width": 512, "model.text_layers": 2},
    **{"model.temperature": 0.12, "optimizer.weight_decay": 0.1, "stages.joint.steps": 0},
    **{"stages.encoders.learning_rate": 0.002, "stages.encoders.learning_rate_scales.text_encoder": 1},
    **{"trainer.workers": 0, "wandb.mode": "disabled"},
}


def test_from_a_recording_to_a_trained_model(shared, tmp_path):
    shutil.copy(shared / "data" / "subtitles" / "manifesto.mp4", tmp_path)
    vidlang("prepare", "videos", "--videos", ".", "--out", "shards", cwd=tmp_path)
    vidlang("transcribe", "shards", "--out", "narrated", cwd=tmp_path)
    assert (
        "manifesto of the communist party"
        in " ".join(c.text for c in ShardSet(tmp_path / "narrated")[0].captions).lower()
    )
    smaller = ["--stages.all.global_batch_size", 16, "--stages.all.group_size", 4, "--steps", 6]
    vidlang("train", "univl/small", "--shards", "narrated", "--out", "run", *smaller, cwd=tmp_path)
    assert curve(tmp_path / "run")[-1]["step"] == 6


def test_a_video_of_ten_hours_takes_little_more_memory_than_one_of_a_minute(tmp_path):
    def peaks(name, seconds):
        (folder := tmp_path / name).mkdir()
        sentence, sound = said("Now pour in the water and wait.")[::3], np.zeros(seconds * RATE // 3, np.float32)
        sound[-2 * len(sentence) : -len(sentence)] = sentence
        slides = np.random.default_rng(0).integers(0, 255, (seconds // 10, 32, 32, 3), np.uint8)
        write_video(folder / "talk.mp4", slides, 0.1, sound, RATE // 3)
        scorer = write_clip_model(folder / ".scorer", steps=0)
        commands = [
            ["prepare", "videos", "--videos", folder, "--out", folder / "raw"],
            ["transcribe", folder / "raw", "--out", folder / "narrated", "--model", WHISPER],
            ["curate", folder / "narrated", "--out", folder / "curated", "--scorer", scorer],
        ]
        measured = [curation_scale.run_measured(command)[1]["peak_gigabytes"] for command in commands]
        (caption,) = ShardSet(folder / "curated")[0].captions
        assert "water" in caption.text and caption.start > seconds - 20
        return np.array(measured)

    short, long = peaks("short", 60), peaks("long", 36_000)
    print(short, long)
    assert (long < short + 0.5).all()


def test_transcribing_is_as_right_as_the_librarys_pipeline_and_faster(shared):
    folder = shared / "data" / "subtitles"
    figures = transcription.measure(folder / "manifesto.mp4", folder / "manifesto.srt", WHISPER)
    print(figures)
    assert figures["vidlang"]["word_error_rate"] <= figures["pipeline"]["word_error_rate"] + 2
    assert figures["pipeline"]["speed_up"] >= 1.5


@pytest.fixture(scope="module")
def key_frames(shared, demo_folder):
    """MSR-VTT's training clips with the scorer's embeddings and ResNet-18's, and its validation clips with those."""
    frames, folder = shared / "data" / "videos" / "msrvtt_keyframes", demo_folder / "curation"
    fast = {"precision": fastest_precision("auto", pick_device())}
    for split in ("train", "validate"):
        with tarfile.open(frames / f"{split}.tar.gz") as archive:
            archive.extractall(folder / "videos", filter="data")
        options = {"split": split, "encoding": None, "shard_records": 200}
        prepare("msrvtt", frames / "videodatainfo.json.gz", folder / "videos", folder / "shards" / split, **options)
    pipeline.extract(folder / "shards" / "train", DEFAULT_SCORER, folder / "embedded", **fast)
    pipeline.extract(folder / "embedded", "resnet18", folder / "train", **fast)
    pipeline.extract(folder / "shards" / "validate", "resnet18", folder / "validate", **fast)
    return folder


def with_captions(shards, out, captions):
    source = ShardSet(shards)

    def make(numbers):
        records = (source.read(shard, n).record for shard in numbers for n in range(source.counts[shard]))
        return (Made(replace(one, captions=tuple(captions[one.video_id])), {}) for one in records)

    mirroring(source, out, {}, make).run(Share(), "Writing")
    return out


def test_swapped_captions_are_found_and_dropping_them_wins_back_half_the_loss(key_frames):
    rng, records = np.random.default_rng(0), [stored.record for stored in ShardSet(key_frames / "train")]
    clean = np.array([[one.captions[n] for n in rng.permutation(len(one.captions))[:5]] for one in records], object)
    chosen, origins = rng.permutation(clean.size)[: round(0.3 * clean.size)], np.arange(clean.size)
    origins[chosen] = np.roll(chosen, 1)
    is_swapped, ids = origins // 5 != np.arange(clean.size) // 5, [one.video_id for one in records]
    for name, captions in (("clean", clean), ("noisy", clean.ravel()[origins].reshape(clean.shape))):
        with_captions(key_frames / "train", key_frames / name, dict(zip(ids, captions, strict=True)))

    report = pipeline.curate(key_frames / "noisy", key_frames / "curated")
    written = lines(key_frames / "curated" / "scores.jsonl")
    scores, kept = (np.array([line[key] for line in written]) for key in ("score", "kept"))
    area = float(binary_auroc(torch.from_numpy(scores).sigmoid(), torch.from_numpy(~is_swapped).long()))
    print(
        report, f"AUC {area}; kept {kept[~is_swapped].mean()} of the right and {kept[is_swapped].mean()} of the wrong"
    )

    def recall(name, seed):
        run = key_frames / "runs" / f"{name}-{seed}"
        pipeline.train("univl/small", key_frames / name, run, SMALL_UNIVL | {"trainer.seed": seed})
        return pipeline.evaluate("retrieval", run, key_frames / "validate").scores["R@10"]

    recalls = {name: [recall(name, seed) for seed in range(3)] for name in ("clean", "noisy", "curated")}
    print(recalls)
    best, worst, cured = map(statistics.mean, recalls.values())
    assert area >= 0.9 and best > worst + 1 and cured - worst >= (best - worst) / 2


def overlap(span, other):
    return max(0, min(span[1], other[1]) - max(span[0], other[0])) / (max(span[1], other[1]) - min(span[0], other[0]))


def test_captions_that_were_moved_go_back_to_their_clips(shared, demo_folder):
    msvd, folder, rng = shared / "data" / "videos" / "msvd", demo_folder / "joined", np.random.default_rng(0)
    clips, rows, truth = rng.permutation(json.loads((msvd / "testing_label.json").read_text())), [], {}
    folder.mkdir(exist_ok=True)
    for number, some in enumerate(np.array_split(clips, 6)):
        parts = [torch.from_numpy(frames_of(msvd / "clips" / f"{one['id'][:-4]}.mp4")[0]) for one in some]
        parts = [F.interpolate(part.permute(0, 3, 1, 2), (128, 170), mode="bilinear") for part in parts]
        write_video(folder / f"{number}.mp4", torch.cat(parts).permute(0, 2, 3, 1).numpy(), 8)
        edges = np.cumsum([0, *map(len, parts)]) / 8
        for one, start, end in zip(some, edges, edges[1:], strict=False):
            for text in [text for text in dict.fromkeys(one["caption"]) if (str(number), text) not in truth][:3]:
                shift = np.clip(rng.uniform(-10, 10), -start, edges[-1] - end)
                rows.append({"video": f"{number}.mp4", "caption": text, "start": start + shift, "end": end + shift})
                truth[str(number), text] = start, end
    (folder / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prepare("table", folder / "t.jsonl", folder, folder / "shards")
    print(pipeline.curate(folder / "shards", folder / "curated"))

    def share_in_place(shards):
        """A caption that was dropped counts as out of place."""
        found = [(one.record.video_id, caption) for one in ShardSet(shards) for caption in one.captions]
        return sum(overlap((c.start, c.end), truth[video, c.text.strip()]) >= 0.5 for video, c in found) / len(truth)

    truth = {(video, text.strip()): span for (video, text), span in truth.items()}
    before, after = share_in_place(folder / "shards"), share_in_place(folder / "curated")
    print(f"{len(truth)} captions: {before} in place before, and {after} after")
    assert before < 0.5 and after >= 0.7


def test_copies_are_found_and_other_videos_are_not(shared, tmp_path):
    rng, clips = np.random.default_rng(0), sorted((shared / "data" / "videos" / "msvd" / "clips").iterdir())
    for number, clip in enumerate(clips):
        shutil.copy(clip, tmp_path / f"{number}-original.mp4")
        for copy in range(2):
            write_copy(tmp_path / f"{number}-copy{copy}.mp4", *frames_of(clip), rng)
    prepare("videos", None, tmp_path, tmp_path / ".shards")
    pipeline.curate(tmp_path / ".shards", tmp_path / ".view", scorer="none")
    pairs = [(line["key"], line["reason"].split()[-1]) for line in lines(tmp_path / ".view" / "left_out.jsonl")]
    right = sum(one.split("-")[0] == other.split("-")[0] for one, other in pairs)
    print(f"{right} of {2 * len(clips)} copies found; wrong: {len(pairs) - right}")
    assert right >= 0.95 * 2 * len(clips) and len(pairs) - right < 0.01 * len(pairs)


def test_a_million_records_fit_in_4_gb_and_take_time_in_proportion():
    figures = curation_scale.measure([100_000, 1_000_000])
    print(figures)
    small, large = figures.values()
    assert large["peak_gigabytes"] < 4 and large["cpu_seconds"] < 1.3 * 10 * small["cpu_seconds"]
    assert 0.008 < large["duplicates"] / large["kept_videos"] < 0.0102
