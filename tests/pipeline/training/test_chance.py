"""Each objective's accuracy and chance level, and the objectives that take a matching loss off its plateau."""

import json
import math

import numpy as np
import pytest
import torch

import pipeline
from pipeline.core import chance
from pipeline.layers.vocabulary import word_scores
from pipeline.models.common.added.matching import hardest_clips
from pipeline.models.common.downstream import Seen
from pipeline.objectives.completion import classification_loss, frame_regression
from pipeline.objectives.hinge import HardNegatives, ranking_hinges
from pipeline.objectives.matching import (
    bag_mil_nce,
    diagonal_cross_entropy,
    distillation_loss,
    last_candidate_loss,
    mil_nce,
    ranking_loss,
)
from pipeline.objectives.one_hot import one_hot_loss
from pipeline.objectives.targets import Targets
from tests.downstream import FineTune, export_new, score, write_coded
from tests.every_model import MODELS, Bench, ShortRun, our_losses
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import assert_identical_runs, cli, events, lines, train_toy

N, EYE = 4, torch.eye(4)
TARGETS = Targets.for_samples(range(N), 1)
KINDS = ("chance/", "accuracy/", "chance_accuracy/")

# Each is perfect if `sure` is large, and knows nothing if it is 0.
LOSSES = {
    "classes": lambda sure: classification_loss(sure * EYE, TARGETS),
    "one_hot": lambda sure: one_hot_loss(sure * (2 * EYE - 1), TARGETS),
    "words": lambda sure: TARGETS.group_means(word_scores(sure * EYE, EYE, None, TARGETS.labels, 0.1).cross_entropy),
    "mil_nce": lambda sure: mil_nce(sure * EYE[None], EYE[None, :, None].repeat(1, 1, 2, 1)),
    "bags": lambda sure: bag_mil_nce(*[sure * EYE[None, :, None].repeat(1, 1, 3, 1)] * 2),
    "diagonal": lambda sure: diagonal_cross_entropy(sure * EYE[None]),
    "softmax": lambda sure: ranking_loss(sure * EYE[None], 0.5),
    "margin": lambda sure: ranking_loss(sure * EYE[None], 1, 0.2),
    "distil": lambda sure: distillation_loss(sure * EYE[None], 3 * EYE[None]),
    "last": lambda sure: last_candidate_loss(sure * EYE[None, -1:].repeat(1, 2, 1)),
    "hinges": lambda sure: chance.added_up(
        *ranking_hinges(sure * EYE[None, :, None], torch.ones(1, N, dtype=torch.bool), 0.1, HardNegatives(1, 10, 0.1))
    ),
}


def measured(loss_of):
    with chance.tallying() as tally:
        loss = loss_of()
    return loss.mean().item(), chance.readable(tally.figures_of(loss).mean(0).tolist())


@pytest.mark.parametrize("name", LOSSES)
def test_the_chance_level_is_the_loss_of_a_model_that_knows_nothing(name):
    (blind_loss, blind), (_, perfect) = (measured(lambda sure=sure: LOSSES[name](sure)) for sure in (0.0, 9.0))
    assert blind_loss == pytest.approx(blind["chance"]) == pytest.approx(perfect["chance"])
    assert blind["accuracy"] <= blind["chance_accuracy"] == pytest.approx(1 / N) and perfect["accuracy"] == 1


def test_always_naming_the_commonest_class_is_no_better_than_chance():
    labels = np.random.default_rng(0).choice(5, 64, p=[0.8, 0.05, 0.05, 0.05, 0.05])
    _, found = measured(lambda: classification_loss(torch.eye(5)[[0] * 64], Targets.for_samples(labels, 4)))
    assert found["accuracy"] == pytest.approx(found["chance_accuracy"]) == pytest.approx((labels == 0).mean())


def test_predicting_the_mean_frame_is_chance_in_regression():
    frames, targets = (
        torch.randn(400, 8, generator=torch.Generator().manual_seed(0)) + 5,
        Targets.for_samples(range(400), 4),
    )
    loss, found = measured(lambda: frame_regression(torch.full_like(frames, 5), frames, targets))
    assert loss == pytest.approx(found["chance"], rel=0.02) and found["accuracy"] == pytest.approx(0.01)
    assert measured(lambda: frame_regression(frames, frames, targets))[1]["accuracy"] == pytest.approx(1)


@pytest.mark.parametrize("model", MODELS)
def test_every_objective_of_every_model_has_a_chance_level_and_an_accuracy(model, narrated):
    added = {"stages.all.objectives.state_nce": 1, "stages.all.objectives.som": 1} if model != "vatt" else {}
    added |= {"stages.all.objectives.hard_align": 1} if model not in ("vatt", "vlm", "victor") else {}
    bench = Bench.new(model, narrated, added | {"added.sentence_shuffle_rate": 1})
    collator, network, sums = bench.collator(), bench.saved.build(), {}
    for group in bench.groups(collator, 6):
        with torch.no_grad(), chance.tallying() as tally:
            our_losses(network, bench.objectives, collator.collate([group]))
        sums = {name: sums.get(name, 0) + figures[0] / 2 for name, figures in tally.by_objective.items()}
    assert sums.keys() == set(bench.objectives)
    for name, figures in sums.items():
        found = chance.readable(figures.tolist())
        assert all(map(math.isfinite, found.values())), name
        assert name == "constrained_attention" or (0 <= found["accuracy"] <= 1 and 0 < found["chance_accuracy"] <= 1)


def figures(run):
    return [{k: v for k, v in line.items() if k.startswith(KINDS)} for line in lines(run / "metrics.jsonl")]


def test_measuring_changes_nothing_and_fine_tuning_is_measured_too(features, tmp_path, monkeypatch):
    train_toy(features, tmp_path / "measured", {"trainer.steps": 4})
    last = figures(tmp_path / "measured")[-1]
    assert last["chance/align"] == pytest.approx(math.log(4)) and last["chance_accuracy/align"] == pytest.approx(1 / 4)
    FineTune("captioning", tmp_path / "measured", features, tmp_path / "tuned")()
    assert figures(tmp_path / "tuned")[-1].keys() == {f"{kind}words" for kind in KINDS}

    monkeypatch.setattr(pipeline.ChanceMonitor, "on_train_batch_start", lambda *_: None)
    train_toy(features, tmp_path / "plain", {"trainer.steps": 4})
    assert not figures(tmp_path / "plain")[-1]
    assert_identical_runs(tmp_path / "measured", tmp_path / "plain")


@pytest.mark.slow
def test_two_ranks_log_the_same_figures_as_one(narrated, tmp_path):
    keys = NO_DROPOUT | {"trainer.steps": 2, "stages.all.objectives.som": 1, "added.sentence_shuffle_rate": 1}
    ShortRun("univl", narrated, tmp_path / "one", keys)()
    launch(2, ShortRun("univl", narrated, tmp_path / "two", keys | ACCUMULATE | STRATEGIES["zero3"]))
    assert len(figures(tmp_path / "one")[-1]) == 3 * 6
    torch.testing.assert_close(figures(tmp_path / "two"), figures(tmp_path / "one"), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coded")
    return write_coded(folder / "train", 60, 0), write_coded(folder / "held-out", 24, 1)


def test_a_run_names_the_objective_that_stays_at_chance_and_no_other(coded, tmp_path, capfd):
    keys = {"trainer.steps": 70, "stages.all.global_batch_size": 16, "stages.all.group_size": 8}
    keys |= {"stages.all.objectives": {"align": 1e-9, "state_nce": 1}, "stages.all.learning_rate": 0.003}
    keys |= {"stages.all.learning_rate_scales": {"cross_encoder": 0, "pair_scorer": 0}, "model.width": 16}
    ShortRun("cbt", coded[0], tmp_path, keys)()
    (event,) = events(tmp_path, "at_chance")
    assert "the objective align has done no better than chance" in event["message"]

    status, out, _ = cli(
        capfd, "objectives", tmp_path, "--shards", coded[1], "--records", 256, "--workers", 0, "--json"
    )
    align, contrast = json.loads(out)["objectives"]
    assert status == 0 and align["loss"] == pytest.approx(math.log(8), abs=0.05)
    assert contrast["loss"] < contrast["chance"] - 0.3 and contrast["accuracy"] > 2 * contrast["chance_accuracy"]
    result = score("retrieval", tmp_path, coded[1])
    assert result.protocol["method"] == "embeddings" and result.scores["R@5"] > 2 * result.chance["R@5"]


def test_hard_negatives_are_the_most_alike_clips_of_the_same_group():
    angles = np.array([0, 0.2, 3, 3.3, 0, 3, 0.1, 3.1])
    seen = [Seen(np.array([[np.cos(a), np.sin(a)]] * 2), np.empty((0, 2))) for a in angles]
    text_of, clip_of = hardest_clips(seen, groups=2, negatives=1)
    assert text_of.tolist() == np.repeat(range(8), 2).tolist()
    assert clip_of.reshape(8, 2).tolist() == [[1, 0], [0, 1], [3, 2], [2, 3], [6, 4], [7, 5], [4, 6], [5, 7]]
    assert hardest_clips(seen, groups=4, negatives=3)[1].tolist()[:4] == [1, 0, 0, 1]


def test_reranking_runs_from_the_first_ranking_to_the_pairs_own_as_their_weight_grows(coded, tmp_path):
    model = export_new("univl", coded[0], tmp_path)

    def recall(**settings):
        return score("retrieval", model, coded[1], {"top_k": 1000} | settings).scores["R@10"]

    assert recall(method="rerank", pair_weight=0) == recall(method="embeddings") != recall(method="pairs")
    assert recall(method="rerank", pair_weight=1e6) == pytest.approx(recall(method="pairs"), abs=1)
