"""Gathered and cached contrastive gradients are the full batch's."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, Case, launch
from tests.support import curve, saved_tensors, train_toy

# After one unclipped step with beta1 = 0, the first moment is the gradient itself.
ONE_STEP = {"trainer.steps": 1, "optimizer.beta1": 0, "optimizer.max_gradient_norm": 0}
AS_ONE_GROUP = {"stages.encoders.group_size": 10, "stages.encoders.global_negatives": []}


def gradients(run):
    return {key: tensor for key, tensor in saved_tensors(run).items() if key.startswith("exp_avg/")}


@pytest.fixture(scope="module")
def full_batch(features, tmp_path_factory):
    out = tmp_path_factory.mktemp("full_batch")
    train_toy(features, out, ONE_STEP | NO_DROPOUT | AS_ONE_GROUP)
    assert all(gradient.any() for gradient in gradients(out).values())
    return out


def test_cached_gradients_equal_the_full_batch(features, tmp_path, full_batch):
    train_toy(features, tmp_path, ONE_STEP | NO_DROPOUT | ACCUMULATE)
    torch.testing.assert_close(gradients(tmp_path), gradients(full_batch), rtol=1e-4, atol=1e-5)


def test_negatives_stay_in_the_group_unless_the_recipe_says_otherwise(features, tmp_path, full_batch):
    train_toy(features, tmp_path, ONE_STEP | NO_DROPOUT | {"stages.encoders.global_negatives": []})
    assert curve(tmp_path)[0]["loss"] < curve(full_batch)[0]["loss"] - 1


@pytest.mark.slow
def test_gathered_and_cached_gradients_equal_the_full_batch_under_every_strategy(features, tmp_path, full_batch):
    cases = [
        Case(features, tmp_path / f"{name}-{len(micro_batches)}", ONE_STEP | NO_DROPOUT | strategy | micro_batches)
        for name, strategy in STRATEGIES.items()
        for micro_batches in ({}, ACCUMULATE)
    ]
    launch(2, *cases)
    for case in cases:
        torch.testing.assert_close(gradients(case.out), gradients(full_batch), rtol=1e-4, atol=1e-5)


def test_both_rounds_of_caching_use_the_same_dropout(features, tmp_path):
    seen = {False: [], True: []}

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            def note(network, inputs, output):
                seen[torch.is_grad_enabled()].append(torch.cat(output.embeddings["mil_nce"]).detach())

            module.network.register_forward_hook(note)

    overrides = {"trainer.steps": 2, "model.dropout": 0.3, "stages.all.global_negatives": ["mil_nce"]}
    train_toy(features, tmp_path, overrides | ACCUMULATE, callbacks=[Watch()])
    assert len(seen[True]) == 10
    torch.testing.assert_close(seen[False], seen[True], rtol=0, atol=1e-6)
