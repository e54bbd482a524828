"""The `category` objective, which any model can add."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import ShardSet, UserError
from datamodules.core.record import Label
from datamodules.shards.format.job import Made, Share
from pipeline.corpus.extraction.storing import mirroring
from pipeline.models.common.pairs import Pairs
from pipeline.training.assembly import trainable_network
from tests.every_model import MODELS, Bench, ShortRun, forget_steps_after, our_losses
from tests.support import assert_identical_runs, curve, saved_tensors

ADDED = {"stages.all.objectives.category": 1, "stages.all.tasks": {}}
ALONE = {"stages.all.objectives": {"category": 1}, "stages.all.tasks": {}, "stages.all.global_negatives": []}


def labelled(shards, out, labels_of):
    source = ShardSet(shards)

    def make(numbers):
        records = (source.read(shard, n).record for shard in numbers for n in range(source.counts[shard]))
        return (Made(replace(one, classes=tuple(labels_of(one))), {}) for one in records)

    mirroring(source, out, {}, make).run(Share(), "Labelling")
    return out


@pytest.fixture(scope="module")
def categorised(narrated, tmp_path_factory):
    """v0 has no label, and the others one category and up to two tags."""

    def labels_of(record):
        number = int(record.video_id[1:])
        tags = [Label(f"tag {n}", "tag") for n in range(number % 3)]
        return [Label("abc"[number % 3], "category"), *tags] if number else []

    return labelled(narrated, tmp_path_factory.mktemp("categorised"), labels_of)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_takes_it_beside_its_own_and_alone(model, categorised, tmp_path):
    bench = Bench.new(model, categorised, ADDED)
    network, collator = trainable_network(bench.saved, bench.recipe, bench.stage), bench.collator()
    batch = collator.collate(bench.groups(collator, 6)[:1])
    losses = our_losses(network, bench.objectives, batch)
    assert len(losses) > 1 and 0 < losses["category"] < np.inf
    losses["category"].backward()
    assert any(p.grad is not None and p.grad.any() for n, p in network.named_parameters() if "added" not in n)
    if model in ("vatt", "victor"):  # They update a memory from their own objectives.
        ShortRun(model, categorised, tmp_path, ALONE | {"trainer.steps": 2})()
        assert np.isfinite([row["loss/category"] for row in curve(tmp_path)]).sum() == 2


def test_its_loss_is_its_formula(categorised):
    bench = Bench.new("univl", categorised, ALONE | {"added.category_kinds": ["category", "tag"]})
    network, collator = bench.saved.build(), bench.collator()
    network.added["category"].head.weight.data *= 20
    samples, terms = bench.groups(collator, 6)[0], []
    for number, sample in enumerate(samples[1:], 1):
        no_words = Pairs.of([bench.saved.tokenizer.sentence("", 2)], [len(sample.video)])
        state = network.encode_pairs(no_words, network.features(torch.from_numpy(sample.video))).summary[0]
        categories, tags = (some.log_softmax(0) for some in network.added["category"].head(state).split([3, 2]))
        terms.append(-categories[number % 3] - (tags[: number % 3].mean() if number % 3 else 0))
    loss = network(collator.collate([samples]), ["category"]).by_group["category"]
    torch.testing.assert_close(loss, torch.stack(terms).mean()[None], rtol=1e-4, atol=1e-5)


def test_it_learns_what_the_video_shows_and_not_what_it_does_not(features, tmp_path):
    def final_loss(name, labels_of):
        shards = labelled(features, tmp_path / name, labels_of)
        settings = {"trainer.steps": 30, "stages.all.learning_rate": 3e-3, "stages.all.global_batch_size": 30}
        ShortRun("univl", shards, tmp_path / f"run-{name}", ALONE | settings | {"added.min_clip_seconds": 100})()
        return np.mean([row["loss"] for row in curve(tmp_path / f"run-{name}")[5:10]])

    signs = {
        one.key: str(one.features("toy").read(0, len(one.features("toy")))[:, 0].mean() > 0)
        for one in ShardSet(features)
    }
    shuffled = dict(zip(signs, np.random.default_rng(0).permutation(list(signs.values())).tolist(), strict=True))
    shown = final_loss("shown", lambda record: [Label(signs[record.video_id], "category")])
    assert shown < final_loss("shuffled", lambda record: [Label(shuffled[record.video_id], "category")]) - 0.05


def test_the_head_resumes_exactly_and_starts_afresh_for_other_categories(categorised, narrated, tmp_path):
    settings = ADDED | {"checkpoint.every": 2, "checkpoint.keep_last": 3, "stages.encoders.steps": 0}
    for name in ("unbroken", "resumed"):
        ShortRun("univl", categorised, tmp_path / name, settings)()
    forget_steps_after(tmp_path / "resumed", 2)
    ShortRun("univl", categorised, tmp_path / "resumed", settings)()
    assert_identical_runs(tmp_path / "resumed", tmp_path / "unbroken")
    pipeline.export(tmp_path / "unbroken", tmp_path / "export")
    assert pipeline.load(tmp_path / "export").spec.categories == {"category": ["a", "b", "c"]}

    others = labelled(narrated, tmp_path / "others", lambda record: [Label(record.video_id[:2], "category")])
    short = {"trainer.steps": 1, "trainer.workers": 0, "wandb.mode": "disabled"}
    pipeline.train("univl/tiny", others, tmp_path / "next", settings | short, init=tmp_path / "export")
    assert {len(t) for name, t in saved_tensors(tmp_path / "next").items() if "category.head" in name} == {10}


def test_shards_without_categories_are_refused(categorised):
    with pytest.raises(UserError, match=r"of the kind genre.*its kinds: category, tag"):
        Bench.new("univl", categorised, ADDED | {"added.category_kinds": ["genre"]})
