"""On each task, a tiny model clearly beats the baseline on held-out generated data."""

import itertools
import wave
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from datamodules import ShardSet, prepare
from datamodules.shards.format.manifest import Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from launch.subcommands.demo_clips import COLOURS, DIRECTIONS, GROUNDS, SAMPLE_RATE, Scene, draw, sound
from tests.downstream import CODED, FineTune, score, write_coded


def steps(count, rate=0.002):
    sizes = {"global_batch_size": 32, "group_size": 8, "groups_per_micro_batch": 4, "learning_rate": rate}
    plain = {
        "trainer.steps": count,
        "trainer.log_every": 100,
        "model.dropout": 0,
        "stages.all.learning_rate_scales": {},
    }
    return plain | {f"stages.all.{key}": value for key, value in sizes.items()}


@pytest.fixture(scope="module")
def retriever(untrained, coded, tmp_path_factory):
    overrides = steps(150) | {
        "stages.all.objectives.pairs": 1,
        "stages.all.group_size": 4,
        "stages.all.groups_per_micro_batch": 8,
    }
    return FineTune("retrieval", untrained("univl", coded), coded, tmp_path_factory.mktemp("retriever"), overrides)()


def test_retrieval_both_ways_by_each_method(retriever, coded, tmp_path):
    few = write_coded(tmp_path, 20, seed=3)
    results = {
        way: score("retrieval", retriever, few, {"method": way, "top_k": 5})
        for way in ("embeddings", "pairs", "rerank")
    }
    for result in results.values():
        assert all(result.scores[name] > 5 * result.chance[name] for name in ("R@1", "R@5", "video_to_text/R@5"))
    # Re-ranking all is ranking by pairs, and re-ranking the first five changes nothing below them.
    assert score("retrieval", retriever, few, {"method": "rerank", "top_k": 60}).scores == results["pairs"].scores
    assert results["rerank"].scores["R@10"] == results["embeddings"].scores["R@10"]


def test_a_retrieval_model_classifies_localises_and_chooses_zero_shot(retriever, held_out, tmp_path):
    prompted = score("classification", retriever, held_out, {"kinds": ["step"], "prompt": "a {} square on grey"})
    assert prompted.scores["top1"] > 2 * prompted.chance["top1"] and prompted.protocol["fine_tuned_for"] == "retrieval"

    def in_sentences(record):
        (choice, *_), wording = record.questions, "a {} square on grey".format
        choice = replace(choice, text="", options=tuple(map(wording, choice.options)))
        return replace(record, steps=tuple(map(wording, record.steps)), questions=(choice,))

    worded = write_coded(tmp_path, 61, 2, in_sentences)
    for task, name in (("localisation", "recall"), ("qa", "accuracy")):
        result = score(task, retriever, worded)
        assert result.scores[name] > result.chance[name] + 20


def long(*values):
    return pytest.param(*values, marks=pytest.mark.acceptance)


@pytest.mark.parametrize(
    ("recipe", "model", "overrides", "least"),
    [
        ("classification", "vlm", steps(25) | {"task.clip_seconds": 2, "task.test_clips": 3}, {"top1": 90}),
        ("segmentation", "univl", steps(50), {"frame_accuracy": 90}),
        ("localisation", "vlm", steps(60), {"recall": 85}),
        ("captioning", "univl", steps(100), {"CIDEr": 6}),
        long("retrieval", "cbt", steps(60), {"R@10": 70}),
        long("classification", "victor", steps(80) | {"task.kinds": ["step"], "task.multi_label": True}, {"mAP": 80}),
        long(
            "multi_level",
            "victor",
            steps(25) | {"task.kinds": ["shade", "ground"]},
            {"shade/top1": 90, "ground/top1": 90},
        ),
        long("captioning", "vlm", steps(120), {"CIDEr": 6}),
        long("moments", "hero", steps(150), {"R@1 IoU 0.7": 50, "corpus/R@10 IoU 0.7": 50}),
        long("anticipation", "cbt", steps(80) | {"task.observed_seconds": 1, "task.gap_seconds": 0}, {"top1": 55}),
        long("recommendation", "victor", steps(80), {"R@5": 60}),
    ],
)
def test_a_tiny_model_learns(recipe, model, overrides, least, untrained, coded, held_out, tmp_path):
    run = FineTune(recipe, untrained(model, coded), coded, tmp_path, overrides)()
    result = score(recipe.replace("multi_level", "classification"), run, held_out)
    assert all(result.scores[name] >= bound > 1.4 * result.chance[name] for name, bound in least.items())


def test_a_linear_probe_learns_and_changes_nothing_else(untrained, coded, held_out, tmp_path):
    init = untrained("univl", coded)
    run = FineTune("linear_probe", init, coded, tmp_path, steps(30, 0.02))()
    before, after = pipeline.load(init).weights, pipeline.load(run).weights
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)
    assert len(after) == len(before) + 2 and score("classification", run, held_out).scores["top1"] > 90


@pytest.mark.parametrize(
    ("recipe", "model", "kinds", "count"),
    [
        ("qa", "univl", ["open", "blank"], 60),
        long("qa", "hero", ["choice"], 200),
        long("inference", "hero", ["statement"], 200),
    ],
)
def test_questions_are_answered(recipe, model, kinds, count, untrained, coded, held_out, tmp_path):
    init = untrained(model, coded)
    result = score("qa", FineTune(recipe, init, coded, tmp_path, steps(count) | {"task.kinds": kinds})(), held_out)
    assert all(result.scores[f"{kind}/accuracy"] >= result.chance[f"{kind}/accuracy"] + 25 for kind in kinds)


@pytest.mark.acceptance
def test_a_sentiment_is_read_from_the_video_and_its_transcript(untrained, coded, held_out, tmp_path):
    run = FineTune("regression", untrained("univl", coded), coded, tmp_path, steps(70) | {"task.subtitles": True})()
    heard, deaf = (score("regression", run, held_out, {"subtitles": hears}) for hears in (True, False))
    assert heard.scores["MAE"] < heard.chance["MAE"] / 3 and heard.scores["MAE"] < deaf.scores["MAE"] / 2


def write_covers(folder, shards):
    """A cover is a video's last frame with its features in another order, so that only learning can match them."""
    folder.mkdir()

    def cover(stored):
        rows = stored.features("coded")
        last = rows.read(len(rows) - 1, len(rows))
        return replace(stored.record, duration=0.04), {"coded.npy": encode_features(np.roll(last, 5, 1))}

    Manifest([write_shard(folder / "shard-000000.tar", map(cover, ShardSet(shards)))], streams={"coded": CODED}).write(
        folder
    )
    return str(folder)


def test_a_cover_finds_its_video(untrained, coded, held_out, tmp_path):
    init, covers = untrained("victor", coded), {"pictures": write_covers(tmp_path / "held-out", held_out)}
    overrides = steps(60) | {"task.pictures": write_covers(tmp_path / "covers", coded)}
    run = FineTune("image_retrieval", init, coded, tmp_path / "run", overrides)()
    before, after = (score("image_retrieval", model, held_out, covers) for model in (init, run))
    assert after.scores["R@5"] > max(70, 2 * before.scores["R@5"], 5 * after.chance["R@5"])


@pytest.mark.acceptance
def test_vatt_classifies_sound_files_and_pictures(untrained, stories, tmp_path):
    for split, count, seed in (("train", 6, 0), ("test", 3, 1)):
        write_sounds_and_pictures(tmp_path / split, count, seed)
    for recipe, media, count in (("audio", "wav", 150), ("classification", "png", 30)):
        train, test = (tmp_path / f"{split}-{media}" for split in ("train", "test"))
        for shards in (train, test):
            prepare("folders", None, tmp_path / shards.name.partition("-")[0] / media, shards, workers=0)
        overrides = steps(count, 0.001) | {"task.kinds": ["label"], "stages.all.global_batch_size": 16}
        result = score(
            "classification", FineTune(recipe, untrained("vatt", stories), train, tmp_path / media, overrides)(), test
        )
        assert result.scores["top1"] >= 75 and result.chance["top1"] == 25 and result.queries == 12


def write_sounds_and_pictures(folder, count, seed):
    """A folder for each of four classes: a ground's colour, or a tone's pitch under noise."""
    rng = np.random.default_rng(seed)
    for (ground, colour), number in itertools.product(zip(GROUNDS, list(COLOURS)[::2], strict=True), range(count)):
        scene = Scene(colour, "circle", str(rng.choice(list(DIRECTIONS))), ground)
        for media in ("wav", "png"):
            (folder / media / ground).mkdir(parents=True, exist_ok=True)
        picture = draw(scene._replace(colour=str(rng.choice(list(COLOURS)))), rng)[rng.integers(24)]
        Image.fromarray(picture).save(folder / "png" / ground / f"{ground}{number}.png")
        samples = np.roll(sound(scene), rng.integers(SAMPLE_RATE))[:SAMPLE_RATE] + 0.05 * rng.normal(size=SAMPLE_RATE)
        with wave.open(str(folder / "wav" / ground / f"{ground}{number}.wav"), "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes((samples * 30000).astype("<i2").tobytes())
