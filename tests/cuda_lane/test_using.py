"""Evaluation, inference and extraction take their CUDA branches. Values mean nothing here; shapes and files do."""

import json
from functools import cache, partial

import pytest
import torch

import pipeline
from datamodules import ShardSet
from pipeline.config.task import TASKS
from pipeline.hub.exporting import write_export
from pipeline.training.starting import initialised_model, recipe_for
from tests import cuda_lane
from tests.downstream import KINDS, export_new, write_synthetic
from tests.every_model import MODELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=cuda_lane.unavailable() or ""),
]

VIDEOS = 3
TEXTS = ["a red circle", "a blue cross on black"]
BOTH_WAYS = {"stages.all.objectives.pairs": 1}


@pytest.fixture(scope="module")
def stories(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("stories"), VIDEOS, seed=0)


@pytest.fixture(scope="module")
def untrained(stories, tmp_path_factory):
    return cache(lambda model: export_new(model, stories, tmp_path_factory.mktemp(model)))


def with_head(export, task, shards, folder, overrides=None):
    """The export as fine-tuning would find it before its first step."""
    kinds = {"task.kinds": KINDS[task]} if task in KINDS else {}
    recipe = recipe_for(f"finetune/{task}", kinds | (overrides or {}), export, None)
    write_export(initialised_model(pipeline.load(export), recipe, ShardSet(shards)), folder)
    return folder


def _with_products(case):
    """What the case returns, and how many matrix products and convolutions it launched on the device."""
    from pipeline.tasks.language import captioning

    captioning.has_java = lambda: False  # METEOR takes ten seconds to start.
    with cuda_lane.trace() as calls:
        result = case()
    return result, sum(call.name.startswith(("cublas", "cudnn")) for call in calls)


def on_the_device(*cases):
    """What each case returns on the lane, where each must have run a network on the device."""
    results = [outcome.value for outcome in cuda_lane.attempt(*(partial(_with_products, case) for case in cases))]
    assert all(products for _, products in results)
    return [result for result, _ in results]


def _used(export, method, *arguments, **options):
    return getattr(pipeline.load(export, workers=0), method)(*arguments, **options)


def _texts_of(shards):
    return sum(len(stored.record.captions) for stored in ShardSet(shards))


@pytest.mark.parametrize("model", MODELS)
def test_every_model_retrieves_embeds_and_scores(model, stories, untrained, tmp_path):
    export = with_head(untrained(model), "retrieval", stories, tmp_path / "model", BOTH_WAYS)
    shards, reranking = ShardSet(stories), {"method": "rerank", "top_k": 2}
    result, texts, videos, scores, zero_shot = on_the_device(
        partial(
            pipeline.evaluate,
            "retrieval",
            export,
            stories,
            reranking,
            workers=0,
            out=tmp_path / "result",
            wandb={"mode": "disabled"},
        ),
        partial(_used, export, "embed_texts", TEXTS),
        partial(_used, export, "embed_videos", shards),
        partial(_used, export, "score", TEXTS, shards, "pairs"),
        partial(_used, untrained(model), "score", TEXTS, shards),
    )
    assert result.queries == len(result.predictions) == _texts_of(stories) and not result.unreadable
    assert json.loads((tmp_path / "result" / "result.json").read_text()) == result.to_dict()
    assert (len(texts), videos.shape, scores.shape) == (2, (VIDEOS, texts.shape[1]), (2, VIDEOS))
    assert zero_shot.shape == scores.shape
    assert {(one.device.type, one.dtype) for one in (texts, videos, scores, zero_shot)} == {("cpu", torch.float32)}


@pytest.mark.parametrize("model", ["univl", "vlm"])
def test_a_decoder_and_a_causal_encoder_write_captions(model, stories, untrained, tmp_path):
    export = with_head(untrained(model), "captioning", stories, tmp_path / "model")
    result, captions, sampled = on_the_device(
        partial(pipeline.evaluate, "captioning", export, stories, workers=1),
        partial(_used, export, "caption", ShardSet(stories), beams=2),
        partial(_used, export, "caption", ShardSet(stories), samples=2),
    )
    assert (len(result.predictions), len(captions), len(sampled)) == (_texts_of(stories), VIDEOS, VIDEOS)


OTHER_TASKS = [task for task in TASKS if task not in ("retrieval", "image_retrieval", "moments")]


@pytest.mark.acceptance
@pytest.mark.parametrize("model", MODELS)
def test_the_other_tasks_score_what_they_score_on_the_cpu(model, stories, untrained, tmp_path, without_java):
    cases = [
        partial(
            pipeline.evaluate, task, with_head(untrained(model), task, stories, tmp_path / task), stories, workers=0
        )
        for task in OTHER_TASKS + ["moments"] * (model == "hero")
    ]
    for case, result in zip(cases, on_the_device(*cases), strict=True):
        expected = case(device="cpu")
        assert (result.queries, result.scores.keys()) == (expected.queries, expected.scores.keys())
        assert len(result.predictions) == len(expected.predictions)


def test_two_ranks_evaluate_each_on_its_own_device(stories, untrained):
    case = partial(pipeline.evaluate, "retrieval", untrained("univl"), stories, workers=0, batch_size=2)
    results, counts = (outcome.values for outcome in cuda_lane.attempt(case, cuda_lane.counts, ranks=2))
    assert [result.queries for result in results] == [_texts_of(stories)] * 2
    assert [(one.contexts, one.launches > 0) for one in counts] == [({0}, True), ({1}, True)]


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        ("tiny", {"weights": "random"}),
        ("colours", {}),
        ("colour_regions", {}),
        pytest.param("resnet18", {"weights": "random", "size": 32}, marks=pytest.mark.acceptance),
        pytest.param("s3d", {"weights": "random", "size": 64}, marks=pytest.mark.acceptance),
    ],
)
def test_extraction_stores_the_rows_that_it_stores_on_the_cpu(backbone, options, stories, tmp_path):
    extract = partial(pipeline.extract, stories, backbone, **options)
    extracted, counted = cuda_lane.attempt(partial(extract, tmp_path / "cuda", workers=1), cuda_lane.counts)
    assert extracted.value == extract(tmp_path / "cpu", device="cpu", workers=0) and extracted.value.videos == VIDEOS
    assert counted.value.launches and counted.value.contexts == {0}
    rows = [[stored.features(backbone) for stored in ShardSet(tmp_path / name)] for name in ("cuda", "cpu")]
    shapes = [[one.read(0, len(one)).shape for one in some] for some in rows]
    assert shapes[0] == shapes[1]
