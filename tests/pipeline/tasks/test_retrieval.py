import pytest
import torch

import pipeline
from pipeline.tasks import retrieval
from pipeline.tasks.ranking import chance_scores, ranking_scores
from tests.support import write_feature_shards


def test_ranks_worked_out_by_hand():
    # The right item ranks 1st, 3rd and 12th, and then ties with one other for 5th.
    scores = torch.arange(12.0, 0, -1).repeat(4, 1)
    scores[3, 5] = scores[3, 4]
    result = ranking_scores(scores, torch.eye(12), torch.tensor([0, 2, 11, 4]))
    assert result == pytest.approx({"R@1": 25, "R@5": 62.5, "R@10": 75, "MedR": 4.25})


@pytest.mark.parametrize("value", [0.37, torch.nan])
def test_a_constant_model_scores_chance(value):
    embeddings = torch.full((53, 7), value)
    assert ranking_scores(embeddings, embeddings, torch.arange(53)) == pytest.approx(chance_scores(53))


def test_a_run_its_export_and_any_batch_size_score_alike(features, unbroken, tmp_path, monkeypatch):
    of_run = pipeline.evaluate_retrieval(unbroken, features, workers=0)
    pipeline.export(unbroken, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "config.json", "tokenizer.json"}
    monkeypatch.setattr(retrieval, "_BATCH_CLIPS", 7)
    assert pipeline.evaluate_retrieval(tmp_path, features, workers=2) == of_run
    assert of_run.clips == of_run.queries > 60 and of_run.scores != of_run.chance


def test_an_unreadable_clip_is_counted_and_named(unbroken, tmp_path):
    result = pipeline.evaluate_retrieval(unbroken, write_feature_shards(tmp_path, [9], spoil=("v4",)), workers=0)
    assert [problem.key for problem in result.unreadable] == ["v4"]
