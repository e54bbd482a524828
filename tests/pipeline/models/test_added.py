"""Objectives that a recipe adds to a model, and one task a step."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import pipeline
from datamodules import UserError
from pipeline.models.common.pairs import Pairs
from tests.every_model import Bench, ShortRun, forget_steps_after
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import TOY, assert_close_curves, assert_identical_runs, cli, curve, saved_tensors, train_toy

RATES = {f"added.{key}_rate": 0.5 for key in ("word_mask", "frame_mask", "sentence_shuffle", "frame_shuffle")}
EVERYTHING = ("mlm", "lr", "som", "match", "align", "fom", "mfm_regression", "mfm_nce", "intra_mfm")
MIXED = RATES | {
    "stages.encoders.steps": 0,
    "stages.joint.objectives": {"mil_nce": 1, "mlm": 1, "fom": 1, "match": 1, "som": 1},
    "stages.joint.global_negatives": ["mil_nce"],
    "stages.joint.tasks": {"mil_nce": 1, "mlm+fom": 1, "match+som": 1},
    "trainer.steps": 8,
}


def batch_and_samples(model, features, objectives):
    bench = Bench.new(
        model,
        features,
        RATES | {"stages.all.objectives": dict.fromkeys(objectives, 1), "stages.all.global_negatives": []},
    )
    collator = bench.collator()
    samples = bench.groups(collator, 5)[0]
    network = bench.saved.build()
    with torch.no_grad():  # Fresh heads give nearly the same loss for any label.
        for parameter in network.added.parameters():
            parameter *= 5
    return network, collator.collate([samples]), samples


def encode(network, ids, video, hidden=None):
    return network.encode_pairs(Pairs.of([ids], [len(video)], hidden=hidden), torch.from_numpy(video).float())


def test_each_loss_is_its_formula(features):
    # CBT has its own `align` and `mfm_nce`, so VideoBERT, which has neither, takes those.
    for model, objectives in (("cbt", set(EVERYTHING) - {"align", "mfm_nce"}), ("videobert", {"align", "mfm_nce"})):
        network, batch, samples = batch_and_samples(model, features, sorted(objectives))
        expected = {name: torch.stack(FORMULAS[name](network, samples, batch)).mean()[None] for name in objectives}
        torch.testing.assert_close(network(batch, objectives).by_group, expected, rtol=1e-4, atol=1e-5)


def each(formula):
    return lambda network, samples, _: [term for sample in samples for term in formula(network, sample)]


def masked_words(network, sample):
    ids, selected = sample.draws["mlm"]
    logits = network.added["mlm"].head(encode(network, ids, sample.video).words)
    return [-logits[i].log_softmax(0)[sample.pair.ids[i]] for i in np.flatnonzero(selected)]


def reconstruction(network, sample):
    ids, shown = sample.draws["lr"]
    states, decoder, terms = encode(network, ids, sample.video), network.added["lr"].decoder, []
    memory = torch.cat([states.words, states.frames])
    for length in range(1, len(shown) + 1):  # Each word from a prefix alone, so no later one can have leaked.
        prefix, tokens = pipeline.pack([shown[:length]])
        to_memory = pipeline.AttentionMask.full(tokens, pipeline.pack([np.zeros(len(memory))])[1])
        last = decoder(prefix, pipeline.AttentionMask.causal(tokens), memory, to_memory)[-1]
        terms.append(-decoder.head(last).log_softmax(0)[sample.pair.ids[length]])
    return terms


def sentence_order(network, sample):
    order, label = sample.draws["som"]
    logits = network.added["som"].head(encode(network, sample.pair.ids[order], sample.video).summary[0])
    return [] if label is None else [-logits.log_softmax(0)[label]]


def frame_order(network, sample):
    selected, order = sample.draws["fom"]
    logits = network.added["fom"].head(encode(network, sample.pair.ids, sample.video[order]).frames)
    return [-logits[slot].log_softmax(0)[order[slot]] for slot in np.flatnonzero(selected)]


def predicted_frames(network, sample, name):
    hidden = sample.draws[name]
    noisy = sample.video + 9 * hidden[:, None]  # What a hidden frame held cannot matter.
    predictions = network.added[name].head(encode(network, sample.pair.ids, noisy, hidden).frames)
    return [(i, predictions[i], torch.from_numpy(sample.video).float()) for i in np.flatnonzero(hidden)]


def frame_contrast(network, samples, _):
    everything = torch.from_numpy(np.concatenate([sample.video for sample in samples])).float()
    predicted = [one for sample in samples for one in predicted_frames(network, sample, "mfm_nce")]
    return [(everything @ query).logsumexp(0) - clean[i] @ query for i, query, clean in predicted]


def match(network, samples, batch):
    text_of = batch.views["match"].pairs.text_of.tolist()
    assert [text != own for own, text in enumerate(text_of)] == [s.draws["match"] is not None for s in samples]
    states = [
        encode(network, samples[text].pair.ids, s.video).summary[0] for text, s in zip(text_of, samples, strict=True)
    ]
    return [
        -network.added["match"].head(state).log_softmax(0)[int(text_of[own] == own)] for own, state in enumerate(states)
    ]


def align(network, samples, _):
    rows = [torch.cat([encode(network, text.pair.ids, clip.video).summary for clip in samples]) for text in samples]
    return [-network.added["align"].head(row).log_softmax(0)[own] for own, row in enumerate(rows)]


FORMULAS = {
    "mlm": each(masked_words),
    "lr": each(reconstruction),
    "som": each(sentence_order),
    "fom": each(frame_order),
    "mfm_regression": each(
        lambda n, s: [(q - v[i]).square().sum() for i, q, v in predicted_frames(n, s, "mfm_regression")]
    ),
    "intra_mfm": each(lambda n, s: [-(v @ q).log_softmax(0)[i] for i, q, v in predicted_frames(n, s, "intra_mfm")]),
    "mfm_nce": frame_contrast,
    "match": match,
    "align": align,
}


def test_adding_frame_ordering_to_univl_leaves_its_own_losses_as_they_were(features, tmp_path):
    joint = NO_DROPOUT | {"stages.encoders.steps": 0, "trainer.steps": 1}
    train_toy(features, tmp_path / "plain", joint)
    added = joint | RATES | {"stages.joint.objectives.fom": 0.5}
    train_toy(features, tmp_path / "added", added | {"stages.joint.learning_rate": 0}, init=tmp_path / "plain")
    train_toy(features, tmp_path / "again", joint | {"stages.joint.learning_rate": 0}, init=tmp_path / "plain")
    (with_order,), (without,) = curve(tmp_path / "added"), curve(tmp_path / "again")
    assert with_order["loss"] == pytest.approx(without["loss"] + 0.5 * with_order["loss/fom"]) != without["loss"]
    pipeline.export(tmp_path / "added", tmp_path / "export")
    assert "fom" in pipeline.load(tmp_path / "export").build().added


def test_an_impossible_pairing_is_refused_with_the_reason(capfd):
    status, _, errors = cli(capfd, "train", "univl/tiny", "--stages.joint.objectives.mom", 1, "--print_config")
    assert status == 2 and "univl cannot train mom, which needs a stream of detected regions" in errors
    with pytest.raises(UserError, match=r"stages\.joint\.tasks, fom"):
        pipeline.load_recipe("univl/tiny", {"stages.joint.tasks": {"mlm+fom": 1}})


def test_tasks_are_drawn_by_their_shares_and_other_objectives_always_train():
    stage = pipeline.load_recipe("univl/tiny", {"stages.joint.tasks": {"mlm": 3, "lr+align": 1, "mfm_nce": 0}}).stages[
        "joint"
    ]
    drawn = Counter(tuple(stage.weights_at(0, step)) for step in range(2000))
    assert drawn.keys() == {("mil_nce", "mlm"), ("mil_nce", "lr", "align")}
    assert drawn["mil_nce", "mlm"] == pytest.approx(1500, abs=60) and "mfm_nce" not in stage.weights
    without_mlm = replace(stage, objectives=stage.objectives | {"mlm": 0})
    assert {tuple(without_mlm.weights_at(0, step)) for step in range(20)} == {("mil_nce", "lr", "align")}


def test_a_run_of_one_task_a_step_resumes_exactly(features, tmp_path):
    settings = MIXED | {"checkpoint.every": 3}
    for name in ("unbroken", "resumed"):
        train_toy(features, tmp_path / name, settings)
    forget_steps_after(tmp_path / "resumed", 3)
    train_toy(features, tmp_path / "resumed", settings | {"trainer.workers": 1})
    assert len({tuple(row) for row in curve(tmp_path / "unbroken")}) == 3
    assert_identical_runs(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.acceptance
def test_added_objectives_and_idle_heads_mean_the_same_under_every_strategy(features, tmp_path):
    settings = TOY | MIXED | NO_DROPOUT
    ShortRun("univl", features, tmp_path / "one", settings)()
    cases = [ShortRun("univl", features, tmp_path / n, settings | s | ACCUMULATE) for n, s in STRATEGIES.items()]
    launch(2, *cases)
    for case in cases:
        assert_close_curves(case.out, tmp_path / "one")
        torch.testing.assert_close(saved_tensors(case.out), saved_tensors(tmp_path / "one"), rtol=0, atol=1e-4)
