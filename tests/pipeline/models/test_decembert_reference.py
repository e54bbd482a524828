"""DeCEMBERT against the authors' code. They published no weights, so there is no `import` to go through."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline.layers.pretrained import (
    attention_keys,
    encoder_keys,
    feedforward_keys,
    head_keys,
    module_keys,
    position_keys,
    translate,
)
from pipeline.models.decembert.batch import DeCEMBERTCollator, Sample
from pipeline.models.decembert.config import DeCEMBERTConfig, DeCEMBERTData
from pipeline.models.decembert.network import DeCEMBERT
from pipeline.objectives.constrained_attention import Focus
from pipeline.objectives.corruption import MaskedText
from tests.every_model import watch

OBJECTIVES = ("mlm", "match", "constrained_attention")
PAPER = pipeline.load_recipe("decembert/paper")
FRAME_SLOTS, THEIR_DENSE_TYPE = 10, 3


def network_from(folder):
    sizes, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "weights.safetensors")
    config = DeCEMBERTConfig(
        width=sizes["hidden_size"],
        heads=sizes["num_attention_heads"],
        feedforward_width=sizes["intermediate_size"],
        text_layers=sizes["num_hidden_layers"],
        text_positions=sizes["max_position_embeddings"],
        video_positions=sizes["max_position_embeddings"],
        projection_width=sizes["video_projection_size"],
    )
    for name in tensors:
        if ".query." in name:  # They scale attention scores twice.
            tensors[name] = tensors[name] / math.sqrt(config.width / config.heads)
    for side, rows in ("text", [THEIR_DENSE_TYPE, 1]), ("video", [0]):
        name = f"{side}_encoder.embeddings.token_type_embeddings.weight"
        tensors[name] = tensors[name][rows]

    ours, theirs = "video_encoder.encoder.layers.0", "video_encoder.encoder"
    keys = attention_keys(f"{ours}.attention", f"{theirs}.attention.self", f"{theirs}.attention.output")
    keys |= feedforward_keys(f"{ours}.feedforward", theirs)
    keys |= position_keys("video_encoder.placement", "video_encoder.embeddings", types=True)
    keys |= position_keys("bert.placement", "text_encoder.embeddings", types=True)
    keys |= dict.fromkeys(
        ["bert.words.weight", "word_head.weight"], ("text_encoder.embeddings.word_embeddings.weight",)
    )
    keys |= encoder_keys("bert.encoder", "bert.encoder", config.text_layers) | head_keys(
        "word_head.", "cls.predictions"
    )
    keys |= module_keys("match_head.0", "bert.pooler.dense") | module_keys("match_head.2", "cls.seq_relationship")
    for number in range(3):
        keys |= module_keys(f"video_encoder.projection.{number}", f"video_encoder.new_video_embeddings.{number}")
    for number in range(2):
        keys |= module_keys(f"text_projection.{number}", f"text_encoder.new_text_embeddings.{number}")
    network = DeCEMBERT(config, sizes["vocab_size"], sizes["video_dim"])
    network.load_state_dict(translate(tensors, keys))
    return network.eval()


class Case:
    """The reference's weights in our network, and its inputs as our samples."""

    def __init__(self, folder):
        self.tensors, self.network = load_file(folder / "case.safetensors"), network_from(folder)
        self.frames, self.words = self["in.video_mask"].bool(), self["in.text_mask"].bool()
        self.dense = self["in.types"][:, FRAME_SLOTS:] == THEIR_DENSE_TYPE
        self.narration = self.words & ~self.dense

    def __getitem__(self, name):
        return self.tensors[name]

    def sample(self, n, is_matched):
        columns = self["in.ids"], self["in.ids_masked"], self["in.mlm_labels"] >= 0
        dense, narration = (
            MaskedText(*(column[n, part[n]].numpy() for column in columns)) for part in (self.dense, self.narration)
        )
        spans = self["in.attention_spans"][n].numpy()
        edges = spans[2:] - FRAME_SLOTS - len(dense.ids)
        focus = Focus(np.arange(*spans[:2]), [np.arange(*edges[number : number + 2]) for number in range(3)])
        video = self["in.video"][n, self.frames[n]].numpy()
        return Sample(f"v{n}", video, dense, narration, focus, None, None if is_matched else narration)

    def batch(self, data=PAPER.data, all_matched=False):
        samples = [self.sample(n, all_matched or label) for n, label in enumerate(self["in.match_labels"])]
        return DeCEMBERTCollator(data, None, None, OBJECTIVES).collate([samples])

    def matches(self, ours, name, mask=None):
        torch.testing.assert_close(ours, self[name] if mask is None else self[name][mask], rtol=0, atol=1e-4)


@pytest.fixture
def case(shared):
    return Case(shared / "reference" / "decembert")


def test_states_and_attention_match_the_authors_code(case):
    network, batch = case.network, case.batch(all_matched=True)  # Only those have their attention read.
    frames, words = watch(network.video_encoder.placement), watch(network.text_projection)
    frame_states = network.video_encoder(batch.video, batch.frames)
    states, attention = network.encode(frame_states, batch.sequences, batch.blocks)
    dense_tokens = int(case.dense.sum())
    case.matches(frames[0], "out.video_tokens", case.frames)
    case.matches(frame_states, "out.video_states", case.frames)
    case.matches(words[0][:dense_tokens], "out.text_tokens", case.dense)
    case.matches(words[0][dense_tokens:], "out.text_tokens", case.narration)
    case.matches(states, "out.states", torch.cat([case.frames, case.words], 1))
    to_words, to_frames = torch.stack(attention, 2).mT.unbind(1)
    case.matches(to_words, "out.attention_to_words")
    case.matches(to_frames, "out.attention_to_frames")


def test_logits_and_losses_match_the_authors_code(case):
    network = case.network
    words, pooled, matches = map(watch, (network.word_head, network.match_head[1], network.match_head))
    losses = network(case.batch(), OBJECTIVES).by_group
    case.matches(words[0], "out.alone.mlm_logits")
    case.matches(pooled[0], "out.alone.pooled")
    case.matches(matches[0], "out.alone.match_logits")
    case.matches(losses["mlm"][0], "loss.alone.mlm_selected")
    case.matches(losses["match"][0], "loss.alone.match")
    case.matches(network(case.batch(DeCEMBERTData()), ["mlm"]).by_group["mlm"][0], "loss.alone.mlm_selected_matched")


def test_the_papers_mlm_is_the_smoothed_loss_of_the_authors_logits(case):
    case.network.config = replace(case.network.config, label_smoothing=PAPER.model.label_smoothing)
    surprises, labels = -case["out.alone.mlm_logits"].log_softmax(1), case["in.mlm_labels"]
    expected = 0.9 * surprises.gather(1, labels[labels >= 0][:, None]).mean() + 0.1 * surprises.mean()
    torch.testing.assert_close(case.network(case.batch(), ["mlm"]).by_group["mlm"][0], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("normalisation", ["softmax", "sum"])
def test_the_attention_loss_is_the_entropy_of_the_authors_attention(case, normalisation):
    """Their code lacks the entropy. Under `softmax` it is always near ln 3, hence the closer tolerance."""
    matched = case["in.match_labels"].bool()

    def entropy(name):
        strengths = case[name][matched]
        shares = strengths.softmax(-1) if normalisation == "softmax" else strengths / strengths.sum(-1, keepdim=True)
        return -(shares * shares.log()).sum(-1).mean()

    case.network.config = replace(case.network.config, attention_normalisation=normalisation)
    (loss,) = case.network(case.batch(), OBJECTIVES).by_group["constrained_attention"]
    expected = entropy("out.attention_to_words") / 2 + entropy("out.attention_to_frames") / 2
    torch.testing.assert_close(loss, expected, rtol=0, atol=2e-6)
    assert math.log(3) - expected > 1e-4
