"""The baseline is fair only if it computes the same losses and gradients as the product."""

import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.setting import BERT_WORDS
from benchmarks.stock_univl import StockUniVL, pad_groups
from benchmarks.univl_step import FEATURE_WIDTH, GROUPS, PAPER_SLOTS, collator_for, narrated_group
from pipeline import load_recipe
from pipeline.core.weights import load_matching
from pipeline.layers.pretrained import translate
from pipeline.models.univl.authors import _keys
from pipeline.models.univl.network import UniVL
from pipeline.training.performance.bare_loop import mean_losses

AS_THE_AUTHORS_NAME_THEM = {
    r"^text\.": "bert.",
    r"^input_norm": "normalize_video.visual_norm2d",
    r"^projection": "visual.embeddings.word_embeddings",
    r"^video\.(?!embeddings\.word)": "visual.",
    r"^score": "similarity_dense",
    r"^word_head\.predictions\.(decoder\.(?=bias)|(?=transform))": "cls.predictions.",
    r"^frame_transform": "cls_visual.predictions.transform",
    r"^frame_bias": "cls_visual.predictions.bias",
    r"^decoder\.cls\.predictions\.(decoder\.(?=bias)|(?=transform))": "decoder.classifier.cls.predictions.",
    r"^decoder\.bert\.embeddings": "decoder.embeddings",
    r"^decoder\.bert\.encoder": "decoder.decoder",
    r"(?<=decoder\.layer\.\d\.)attention": "slf_attn",
    r"crossattention": "enc_attn",
    r"_attn\.self": "_attn.att",
}


def renamed(key):
    for pattern, name in AS_THE_AUTHORS_NAME_THEM.items():
        key = re.sub(pattern, name, key)
    return key


@pytest.mark.parametrize(("slots", "attention"), [(PAPER_SLOTS, "sdpa"), (None, "eager")])
@pytest.mark.parametrize("stage", ["encoders", "joint"])
def test_the_baseline_computes_our_losses_and_gradients(stage, slots, attention):
    sizes = {"width": 16, "heads": 2, "feedforward_width": 24, "text_layers": 2, "video_layers": 1, "decoder_layers": 2}
    recipe = load_recipe("univl/paper", {f"model.{key}": size for key, size in sizes.items()})
    torch.manual_seed(0)
    ours, stock = UniVL(recipe.model, 50, 12).eval(), StockUniVL(recipe.model, 50, 12, attention).eval()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.normal_(std=0.3)
        for part in (stock.video, stock.decoder.bert):  # Stock embeddings add a type that UniVL does not have here.
            part.embeddings.token_type_embeddings.weight.zero_()
    tensors = {renamed(key): tensor for key, tensor in stock.state_dict().items()}
    assert load_matching(ours, translate(tensors, _keys(recipe.model))) == []

    collator = collator_for(recipe, stage)
    groups = [narrated_group(collator, 2, 50, 12, np.random.default_rng(seed)) for seed in range(3)]
    losses = mean_losses(ours, ours(collator.collate(groups), collator.objectives), 2), stock(pad_groups(groups, slots))
    assert losses[0].keys() == recipe.stages[stage].objectives.keys()
    torch.testing.assert_close(*losses, rtol=0, atol=1e-4)
    for named in losses:
        sum(named.values()).backward()
    torch.testing.assert_close(
        ours.video_encoder.projection.weight.grad, stock.projection.weight.grad, rtol=0, atol=1e-4
    )
    words = ours.text_encoder.words.weight.grad, stock.text.embeddings.word_embeddings.weight.grad
    torch.testing.assert_close(*words, rtol=0, atol=1e-4)


@pytest.mark.parametrize("stage", ["encoders", "joint"])
@torch.no_grad()
def test_the_baseline_does_three_times_our_arithmetic_and_still_more_with_the_least_padding(stage):
    """Every width is a 32nd of the paper's, which leaves the ratio of the linear layers' FLOPs as it is."""
    recipe = load_recipe("univl/paper", {"model.width": 24, "model.heads": 2, "model.feedforward_width": 96})
    sizes, collator, rng = (
        (BERT_WORDS // 32, FEATURE_WIDTH // 32),
        collator_for(recipe, stage),
        np.random.default_rng(0),
    )
    size = recipe.stages[stage].group_size
    groups = [narrated_group(collator, size, *sizes, rng) for _ in range(GROUPS["bf16"][stage])]

    def flops(network, *inputs):
        with FlopCounterMode(display=False) as counter:
            network.eval()(*inputs)
        return sum(counter.get_flop_counts()["Global"].get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))

    ours = flops(UniVL(recipe.model, *sizes), collator.collate(groups), collator.objectives)
    stock = StockUniVL(recipe.model, *sizes, "sdpa")
    assert flops(stock, pad_groups(groups, PAPER_SLOTS)) >= 3 * ours
    assert flops(stock, pad_groups(groups, None)) >= 1.3 * ours
