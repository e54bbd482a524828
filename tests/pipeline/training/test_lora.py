"""LoRA adapters: what trains, what is exported, and that every strategy agrees."""

import pytest
import torch

import pipeline
from datamodules.core.errors import UserError
from pipeline.layers.adapters import is_adapter, unadapted_name
from pipeline.training.starting import initialised_model
from tests.downstream import FineTune, export_new
from tests.every_model import MODELS, Bench, Rewind, ShortRun, our_losses
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import assert_identical_runs, curve, saved_tensors

LORA = {"lora.rank": 2, "lora.alpha": 8, "stages.all.learning_rate": 0.01}


@pytest.mark.parametrize("model", MODELS)
@torch.no_grad()
def test_adapters_start_as_nothing_and_merge_into_the_weights(model, narrated):
    bench = Bench.new(model, narrated)
    collator = bench.collator()
    batch = collator.collate(bench.groups(collator, 4)[:1])

    def losses(saved):
        return our_losses(saved.build(), bench.objectives, batch)

    adapted = initialised_model(bench.saved, pipeline.load_recipe(f"{model}/tiny", LORA), bench.shards)
    torch.testing.assert_close(losses(adapted), plain := losses(bench.saved))
    for name in filter(is_adapter, adapted.weights):
        adapted.weights[name].normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    assert losses(adapted) != plain and adapted.merged().weights.keys() == bench.saved.weights.keys()
    torch.testing.assert_close(losses(adapted.merged()), losses(adapted), rtol=1e-4, atol=1e-4)


def test_only_the_adapters_of_a_named_part_train_and_the_export_has_none(features, tmp_path):
    start = export_new("univl", features, tmp_path / "start")
    FineTune("retrieval", start, features, tmp_path / "run", LORA | {"lora.parts": ["text_encoder"]})()
    before, after = pipeline.load(start).weights, pipeline.load(tmp_path / "run").weights
    moved = {n for n, t in after.items() if not is_adapter(n) and not torch.equal(t, before[unadapted_name(n)])}
    assert {name.partition(".")[0] for name in moved} == {"video_encoder"}
    assert all(name.startswith("text_encoder.") and after[name].any() for name in filter(is_adapter, after))

    assert pipeline.export(tmp_path / "run", tmp_path / "export").weights.keys() == before.keys()
    texts = [pipeline.load(tmp_path / name, device="cpu").embed_texts("stir it") for name in ("run", "export", "start")]
    torch.testing.assert_close(texts[0], texts[1], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(texts[1], texts[2], atol=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "some of a new model's are random"),
        ({"lora.parts": ["text"]}, "unknown part with layers that LoRA can adapt"),
    ],
)
def test_parts_that_cannot_be_adapted_are_named(keys, message, features):
    with pytest.raises(UserError, match=message):
        Bench.new("univl", features, LORA | keys)


@pytest.mark.slow
def test_adapters_layer_rates_and_averages_agree_under_every_strategy_and_resume_exactly(narrated, tmp_path):
    """VICTOR's momentum copy has adapters too."""
    keys = NO_DROPOUT | LORA | {"lora.parts": ["encoder.bert"], "stages.all.learning_rate": 1e-3}
    keys |= {"stages.all.layer_decay": 0.5, "optimizer.average_decay": 0.6, "checkpoint.every": 2, "trainer.steps": 4}
    ShortRun("victor", narrated, tmp_path / "one", keys)()
    names = ("ddp", "fsdp", "zero3")

    def cases(ending):
        return [
            ShortRun("victor", narrated, tmp_path / f"{n}{ending}", keys | STRATEGIES[n] | ACCUMULATE) for n in names
        ]

    launch(2, *cases(""), Rewind(tmp_path, names), *cases("-again"))
    assert any(
        tensor.any()
        for name, tensor in saved_tensors(tmp_path / "one").items()
        if "memory" in name and "lora_B" in name
    )
    for name in names:
        torch.testing.assert_close(curve(tmp_path / name), curve(tmp_path / "one"), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(
            saved_tensors(tmp_path / name), saved_tensors(tmp_path / "one"), rtol=1e-3, atol=2e-4
        )
        assert_identical_runs(tmp_path / f"{name}-again", tmp_path / name)
        averages = [pipeline.load(tmp_path / run).weights for run in (name, f"{name}-again", "one")]
        torch.testing.assert_close(averages[0], averages[1], rtol=0, atol=0)
        torch.testing.assert_close(averages[0], averages[2], rtol=1e-3, atol=2e-4)
