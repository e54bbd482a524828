"""Every model on every core task, from real videos."""

import math

import numpy as np
import pytest
import torch

import pipeline
from datamodules import ShardSet
from pipeline.jobs.stage import trainable_network
from pipeline.layers.joining import all_pairs
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskCollator
from pipeline.tasks.common.matching import Matcher
from pipeline.tasks.language.beam_search import BeamSearch
from pipeline.tasks.language.writers import Decoding, writer_for
from pipeline.training.starting import initialised_model, recipe_for
from tests.downstream import CORE_TASKS, KINDS, QUIET, FineTune, score
from tests.every_model import MODELS
from tests.support import curve


@pytest.mark.parametrize("task", CORE_TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_it_fine_tunes_and_is_scored(model, task, stories, untrained, tmp_path):
    init = untrained(model, stories)
    both_ways = {"stages.all.objectives.pairs": 1} if task == "retrieval" else {}
    run = FineTune(task, init, stories, tmp_path, both_ways)()
    assert [math.isfinite(row["loss"]) and row["gradient_norm"] > 0 for row in curve(run)] == [True, True]
    before, after = pipeline.load(init).weights, pipeline.load(run).weights
    assert any(not torch.equal(after[name], tensor) for name, tensor in before.items())
    result = score(task, run, stories, {"method": "rerank", "top_k": 3} if task == "retrieval" else None)
    assert result.queries == len(result.predictions) >= 5 and not result.unreadable
    assert result.scores.keys() >= result.chance.keys() and all(map(math.isfinite, result.scores.values()))


def set_up(model, task, stories, untrained, overrides=None):
    """A network with a new head, set to train, and one case of each record."""
    kinds = {"task.kinds": KINDS[task]} if task in KINDS else {}
    init, shards = untrained(model, stories), ShardSet(stories)
    recipe = recipe_for(f"finetune/{task}", QUIET | kinds | {"model.dropout": 0} | (overrides or {}), init, None)
    saved = initialised_model(pipeline.load(init), recipe, shards)
    network = trainable_network(saved, recipe, "finetune")
    collator = TaskCollator(network.task, network.task.viewer(open_reader(saved.spec, shards)))
    return network, [collator.sample(stored, np.random.default_rng(n)) for n, stored in enumerate(shards)]


@pytest.mark.parametrize("task", [*CORE_TASKS, "retrieval_pairs"])
@pytest.mark.parametrize("model", MODELS)
def test_a_groups_loss_ignores_its_company_and_every_part_that_it_uses_is_trained(model, task, stories, untrained):
    speaks = model != "vatt" and (task != "captioning" or model not in ("vlm", "decembert"))
    network, cases = set_up(model, task, stories, untrained, {"task.subtitles": speaks and task != "classification"})
    trained = {name for name, parameter in network.named_parameters() if parameter.requires_grad}
    network.requires_grad_(True)

    def losses(some, groups):
        found = network(network.task.collate(some, groups), network.task.trained)
        contrasted = [
            network.task.contrast(n, *(e.view(groups, 2, -1) for e in two)) for n, two in found.embeddings.items()
        ]
        return sum([*found.by_group.values(), *contrasted])

    together = losses(cases[:4], 2)
    torch.testing.assert_close(together, torch.cat([losses(cases[:2], 1), losses(cases[2:4], 1)]), atol=1e-4, rtol=1e-4)
    together.sum().backward()
    used = {
        name for name, parameter in network.named_parameters() if parameter.grad is not None and parameter.grad.any()
    }
    assert used and used <= trained


@pytest.mark.parametrize("model", ["videobert", "hero", "clipbert", "decembert", "cbt", "actbert"])
@torch.no_grad()
def test_the_score_that_is_fine_tuned_is_the_one_that_ranks(model, stories, untrained):
    network, cases = set_up(model, "retrieval_pairs", stories, untrained)
    downstream, seen = network.task.downstream, [case.seen[0] for case in cases]
    texts = [downstream.sentence(case.example.target[0]) for case in cases]
    listed = Matcher(network.task.spec, downstream).listed(network.eval(), texts, seen, all_pairs(1, len(cases)))
    torch.testing.assert_close(
        listed, network.score_pairs(texts, [one.clip for one in seen]).flatten(), atol=1e-5, rtol=1e-4
    )


class History:
    """Stands where a cache would, and keeps only the tokens."""

    ids = None

    def follow(self, parents):
        self.ids = self.ids[parents]


@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_cached_beam_search_equals_the_uncached(model, stories, untrained):
    network, cases = set_up(model, "captioning", stories, untrained)
    for parameter in network.eval().parameters():  # So that captions differ with the clip and end at different lengths.
        parameter += (
            0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)) * (parameter.ndim > 1)
        )
    downstream, seen, history, beams = network.task.downstream, [case.seen[0] for case in cases], History(), 3
    writer, repeated = writer_for(downstream), downstream.clips([one for one in seen for _ in range(beams)])
    cached, logits = writer.start(network, downstream.clips(seen), beams), {"cached": [], "whole": []}

    def whole(ids, position):
        history.ids = torch.cat([history.ids, ids[:, None]], 1) if position else ids[:, None]
        layout = writer.lay_out(repeated, list(history.ids.numpy()))
        return writer.logits(network, writer.states(network, repeated, layout)).view(len(ids), position + 1, -1)[:, -1]

    def search(name, step, caches):
        def noting(ids, position):
            logits[name].append(step(ids, position))
            return logits[name][-1]

        return BeamSearch(downstream.tokenizer, beams, 6, 1.0).run(Decoding(noting, caches), len(seen), network.device)

    assert search("cached", *cached) == search("whole", whole, [history])
    torch.testing.assert_close(logits["cached"], logits["whole"], atol=1e-3, rtol=1e-4)
    assert len(logits["cached"]) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("task", CORE_TASKS)
@pytest.mark.parametrize("model", MODELS)
def test_a_gpu_follows_the_cpu(model, task, stories, untrained, tmp_path):
    settings = {"model.dropout": 0, "trainer.precision": "fp32"}
    on_cpu = FineTune(task, untrained(model, stories), stories, tmp_path / "cpu", settings)
    run = on_cpu.into(tmp_path / "cuda", {"trainer.accelerator": "cuda"})()
    assert [row["loss"] for row in curve(run)] == pytest.approx([row["loss"] for row in curve(on_cpu())], rel=0.02)
    assert score(task, run, stories, device="cuda").queries == score(task, run, stories).queries
