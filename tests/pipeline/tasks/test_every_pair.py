"""Every model on every core task, from real videos."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import Caption, ShardSet, UserError
from pipeline.layers.joining import all_pairs
from pipeline.models.common import scoring
from pipeline.models.common.pairs import score_in_chunks
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskCollator
from pipeline.tasks.language.beam_search import BeamSearch
from pipeline.tasks.language.writers import Decoding, writer_for
from pipeline.training.assembly import trainable_network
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


@pytest.mark.parametrize("subtitles", [False, True])
@pytest.mark.parametrize("model", ["videobert", "hero", "clipbert", "decembert", "cbt", "actbert", "univl"])
@torch.no_grad()
def test_the_score_that_is_fine_tuned_is_the_one_that_ranks(model, subtitles, stories, untrained, monkeypatch):
    network, cases = set_up(model, "retrieval_pairs", stories, untrained, {"task.subtitles": subtitles})
    downstream, seen = network.eval().task.downstream, [case.seen[0] for case in cases[:3]]
    texts = [downstream.sentence(case.example.target[0]) for case in cases[:3]]
    trained = downstream.match(network, downstream.matches(texts, seen, all_pairs(1, 3))).view(3, 3)

    # The smallest chunks, so that each clip is in three of them and is encoded alone.
    monkeypatch.setattr(type(downstream), "texts_at_once", lambda *_: 0)
    monkeypatch.setattr(scoring, "_VALUES_AT_ONCE", 1)
    encoder = getattr(network, "cnn", network.backbone)
    rows = []
    encoder.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    ranked = network.task.matcher.matrix(network, "pairs", texts, seen)
    torch.testing.assert_close(ranked, trained, atol=1e-5, rtol=1e-4)
    frames_a_row = seen[0].video.shape[1] if model == "clipbert" else 1
    assert sum(rows) == frames_a_row * sum(len(one.video) for one in seen)


@torch.no_grad()
def test_a_network_that_only_defines_score_pairs_ranks_and_reranks_with_it(stories, untrained):
    network, cases = set_up("vlm", "retrieval", stories, untrained)

    def score_pairs(texts, clips):
        def score(pairs):
            return pairs.text.queries.mean(pairs.ids[:, None].float())[pairs.text_of, 0] * means[pairs.clip_of]

        means = torch.tensor([clip.mean() for clip in clips])
        return score_in_chunks(texts, [len(clip) for clip in clips], network.device, score)

    network.score_pairs = score_pairs
    matcher, seen = network.task.matcher, [case.seen[0] for case in cases[:3]]
    texts = [matcher.downstream.sentence(case.example.target[0]) for case in cases[:3]]
    expected = torch.tensor([[text.mean() * one.clip.mean() for one in seen] for text in texts]).float()
    torch.testing.assert_close(matcher.matrix(network, "pairs", texts, seen), expected)
    members = np.array([2, 0, 1, 2]), np.array([0, 2, 0, 2])
    torch.testing.assert_close(matcher.listed(network, texts, seen, members), expected[members])
    with pytest.raises(UserError, match=r"without subtitles; use --task\.subtitles false"):
        matcher.matrix(network, "pairs", texts, [replace(seen[0], speech=(Caption("hello"),))])


@torch.no_grad()
def test_a_subclass_of_a_shipped_downstream_still_gets_the_video_when_it_ranks(stories, untrained):
    network, cases = set_up("univl", "retrieval_pairs", stories, untrained)
    shipped, seen = network.task.downstream, [case.seen[0] for case in cases[:3]]

    class Brightness(type(shipped)):
        def match(self, network, inputs):
            return inputs.frames.queries.mean(inputs.video.float().flatten(1)).mean(1)[inputs.pairs.clip_of]

    matcher = replace(network.task.matcher, downstream=Brightness(**vars(shipped)))
    expected = torch.tensor([[one.video.mean() for one in seen]]).float()
    torch.testing.assert_close(matcher.matrix(network, "pairs", [shipped.sentence("a")], seen), expected)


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
