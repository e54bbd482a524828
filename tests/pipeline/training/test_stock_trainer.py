"""A recipe's module under Lightning's own Trainer, strategies, callbacks and loggers."""

import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock
from safetensors.torch import load_file

import pipeline
from datamodules import BatchPlan, ShardSet, UserError, VideoTextDataModule
from pipeline.checkpoint.store import CheckpointStore
from tests.every_model import MODELS, SHORT, ShortRun, without_warm_up
from tests.ranks import NO_DROPOUT, Hang, Poison, RecordKeys, SignalDuring, launch
from tests.stock import ONE_STAGE, Fit, after, logged
from tests.support import TOY, cli, curve, train_toy, write_feature_shards

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*(LeafSpec|exists and is not empty|overrides the configure_model|device under current context)",
)


def saving(folder, **options):
    return stock.ModelCheckpoint(folder, "{step}", save_top_k=-1, **options or {"every_n_train_steps": 1})


def usual_callbacks(folder):
    return [saving(folder, every_n_train_steps=3), stock.LearningRateMonitor(), stock.EarlyStopping("loss", patience=9)]


def losses_of(run):
    return {row["step"]: row["loss"] for row in curve(run)}


@pytest.fixture(scope="module")
def whole(features, tmp_path_factory):
    """Fourteen steps with dropout, with a `.ckpt` of each."""
    out = tmp_path_factory.mktemp("whole")
    Fit(features, out, [saving(out), stock.LearningRateMonitor("step")])()
    return out


def three_ways(model, shards, folder):
    """The same six steps by `vidlang train` and by a stock Trainer, and the second from the middle of an epoch."""
    settings = {"stages.all.groups_per_micro_batch": 1} | ({"stages.joint.steps": 0} if model == "univl" else {})
    fit = Fit(shards, folder / "stock", usual_callbacks(folder / "stock"), SHORT | settings, f"{model}/tiny")
    resumed = replace(fit, out=folder / "resumed", callbacks=usual_callbacks(folder / "resumed"))
    # A module is one stage, and by default not a warm-up that lacks the model's own objectives.
    skipped = {"stages.warm_up.steps": 0} if without_warm_up(model) else {}
    ours = ShortRun(model, shards, folder / "ours", settings | skipped)
    return ours, fit, replace(resumed, ckpt_path=fit.out / "step=3.ckpt")


def assert_three_ways_agree(folder):
    assert list(logged(folder / "stock")) == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(logged(folder / "stock"), losses_of(folder / "ours"), rtol=0, atol=1e-5)
    assert logged(folder / "resumed") == after(3, logged(folder / "stock"))
    assert logged(folder / "stock", "lr-Adam/pg1")


@pytest.mark.filterwarnings("ignore:.*(callbacks used to create|dirpath has changed)")
@pytest.mark.parametrize("model", MODELS)
def test_every_model_trains_as_under_vidlang_train_and_continues_within_an_epoch(model, narrated, tmp_path):
    for case in three_ways(model, narrated, tmp_path):
        case()
    assert_three_ways_agree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "models", [("hero", "victor"), pytest.param(MODELS, marks=pytest.mark.acceptance)], ids=["idle-heads", "all"]
)
def test_so_it_does_on_two_ranks_under_lightnings_ddp(models, narrated, tmp_path):
    launch(2, *(case for model in models for case in three_ways(model, narrated, tmp_path / model)))
    for model in models:
        assert_three_ways_agree(tmp_path / model)


def test_each_objective_and_the_rate_are_logged_as_the_run_folder_has_them(features, whole, tmp_path):
    train_toy(features, tmp_path, ONE_STAGE)
    rows = curve(tmp_path)
    for name in [name for name in rows[0] if name.startswith(("loss/", "gradient_norm"))]:
        assert logged(whole, name) == pytest.approx({row["step"]: row[name] for row in rows}, abs=1e-6)
    rates = [logged(whole, name) for name in ("lr-Adam/pg1", "lr-Adam/pg2")]
    assert {row["step"]: pytest.approx(row["learning_rate"]) for row in rows} in rates


class Counters(Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen[trainer.global_step, batch.index] = trainer.current_epoch, index, trainer.is_last_batch


@pytest.mark.filterwarnings("ignore:.*callbacks used to create")
@pytest.mark.parametrize("step", [1, 5, 6, 7, 12])
def test_ckpt_path_continues_with_the_same_losses_and_counters(features, whole, tmp_path, step):
    Fit(features, tmp_path, [counters := Counters()], ckpt_path=whole / f"step={step}.ckpt")()
    assert logged(tmp_path) == after(step, logged(whole))
    expected = {
        (done + (index == 2), index): (done // 6, done % 6 * 3 + index, (done % 6, index) == (5, 2))
        for done in range(step, 14)
        for index in range(3)
    }
    assert counters.seen == expected


@pytest.mark.parametrize("when", ["validation", "epoch", "within a step"])
def test_so_does_a_checkpoint_from_any_other_hook(features, whole, tmp_path, when):
    class WithinAStep(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if (trainer.global_step, batch.index) == (6, 1):
                trainer.save_checkpoint(tmp_path / "step=6.ckpt")

    saver = saving(tmp_path, save_on_train_epoch_end=when == "epoch") if when != "within a step" else WithinAStep()
    fit = Fit(features, tmp_path / "first", [saver], module={"val_shards": features}, trainer={"max_steps": 8})
    fit()
    replace(fit, out=tmp_path / "second", trainer={}, ckpt_path=tmp_path / "step=6.ckpt")()
    assert logged(tmp_path / "second") == after(6, logged(whole))
    assert list(logged(tmp_path / "second", "val/R@1")) == [12]


def test_a_second_fit_goes_on_where_the_first_stopped(features, whole, tmp_path):
    fit = Fit(features, tmp_path / "first", trainer={"max_steps": 4})
    module = fit().lightning_module
    replace(fit, out=tmp_path / "second", trainer={}).new_trainer().fit(module, datamodule=module.datamodule())
    assert logged(tmp_path / "first") | logged(tmp_path / "second") == logged(whole)


def test_a_later_stage_starts_from_a_ckpt_and_validates_as_evaluate_scores(features, whole, tmp_path, capfd):
    last = whole / "step=14.ckpt"
    fit = Fit(features, tmp_path, overrides=TOY, module={"stage": "joint", "init": last, "val_shards": features})
    module = fit.new_module()
    assert (module.source.stage, len(module.settings.steps)) == ("joint", 8)
    scores = pipeline.evaluate("retrieval", last, features, device="cpu", workers=0).scores
    validated = fit.new_trainer().validate(module, datamodule=module.datamodule(), verbose=False)[0]
    assert validated["val/R@10"] == pytest.approx(scores["R@10"])

    assert cli(capfd, "export", last, "--out", tmp_path / "export")[0] == 0
    saved = torch.load(last, weights_only=True)["state_dict"]
    for name, tensor in load_file(tmp_path / "export/model.safetensors").items():
        assert torch.equal(tensor, saved[f"network.{name}"])


def test_a_ckpt_that_is_not_ours_or_would_run_code_is_refused(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "other.ckpt")
    torch.save({"vidlang": Path.touch}, tmp_path / "code.ckpt")
    for name, why in (("other", "no checkpoint of a vidlang module"), ("code", "never loaded")):
        with pytest.raises(UserError, match=why):
            pipeline.load(tmp_path / f"{name}.ckpt")


def test_a_ckpt_of_another_stage_or_vocabulary_is_refused(features, narrated, whole, tmp_path):
    fit = Fit(features, tmp_path, ckpt_path=whole / "step=3.ckpt")
    with pytest.raises(UserError, match=r"stage encoders.*init="):
        replace(fit, overrides=TOY, module={"stage": "joint"})()
    with pytest.raises(UserError, match="another vocabulary"):
        replace(fit, shards=narrated)()


def test_the_trainers_bf16_is_the_recipes(features, whole, tmp_path):
    Fit(features, tmp_path / "stock", trainer={"precision": "bf16-mixed", "max_steps": 3})()
    train_toy(features, tmp_path / "ours", ONE_STAGE | {"trainer.precision": "bf16"}, callbacks=[SignalDuring(3)])
    assert logged(tmp_path / "stock") == pytest.approx(losses_of(tmp_path / "ours"), abs=1e-5)
    assert logged(tmp_path / "stock")[1] != logged(whole)[1]


def test_fast_dev_run_takes_one_whole_step(features, tmp_path):
    assert Fit(features, tmp_path, trainer={"fast_dev_run": True})().lightning_module.state.position == 10


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer": {"gradient_clip_val": 1.0}}, "gradient_clip_val, set optimizer.max_gradient_norm"),
        ({"trainer": {"accumulate_grad_batches": 2}}, "accumulate_grad_batches is 2"),
        ({"trainer": {"max_steps": 15}}, "max_steps is 15.*steps=15"),
        ({"trainer": {"overfit_batches": 3}}, "overfit_batches"),
        ({"trainer": {"limit_train_batches": 4}}, "limit_train_batches=4.*multiple of 3"),
        ({"trainer": {"val_check_interval": 3}}, "val_check_interval.*val_shards"),
        ({"trainer": {"precision": "bf16-true"}}, "bf16-true"),
        ({"overrides": TOY | {"trainer.precision": "bf16"}}, "precision='bf16-mixed'"),
        ({"overrides": TOY | {"trainer.strategy": "fsdp"}}, "trainer.strategy fsdp"),
        ({"overrides": TOY | {"trainer.callbacks": "Timer"}}, "trainer.callbacks"),
        ({"module": {"stage": "joined"}}, "did you mean joint"),
        ({"callbacks": [stock.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        ({"callbacks": [stock.GradientAccumulationScheduler({0: 2})]}, "GradientAccumulationScheduler"),
        ({"callbacks": [stock.EarlyStopping("val_loss")]}, "EarlyStopping monitors val_loss.*loss/"),
        ({"callbacks": [stock.ModelCheckpoint(monitor="val/R@1")]}, "ModelCheckpoint.*val_shards"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_the_first_step(features, tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        Fit(features, tmp_path, **change)()
    assert not (tmp_path / "metrics.csv").exists()


def test_a_key_of_vidlang_train_is_named_with_its_counterpart(features, caplog):
    pipeline.from_recipe("univl/tiny", features, {"checkpoint.every": 5})
    assert "checkpoint.every has no effect" in caplog.text and "ElasticCheckpoint" in caplog.text


class _Keys:
    def sample(self, stored, rng):
        return None

    def collate(self, samples, *arguments):
        return torch.zeros(1)


def test_a_plain_datamodule_takes_its_rank_from_the_trainer(features):
    class Second:
        world_size, global_rank = 2, 1

    def keys(trainer, **options):
        plan = BatchPlan(4, 2, world_size=options.pop("ranks", 1))
        data = VideoTextDataModule(ShardSet(features), _Keys(), plan, steps=3, **options)
        data.trainer = trainer
        return [batch.keys for batch in data.train_dataloader()]

    assert keys(Second()) == keys(None, rank=1, ranks=2) != keys(None, rank=0, ranks=2)


def test_elastic_checkpoints_and_a_graceful_stop_work_alone(features, whole, tmp_path):
    def fit(name, *callbacks):
        elastic = pipeline.ElasticCheckpoint(tmp_path / "saved", every=2, keep_last=2)
        return Fit(features, tmp_path / name, [*callbacks, elastic])()

    before = signal.getsignal(signal.SIGTERM)
    assert fit("first", SignalDuring(5), pipeline.GracefulStop()).global_step == 5
    assert signal.getsignal(signal.SIGTERM) == before
    assert fit("second").global_step == fit("third").global_step == 14
    assert logged(tmp_path / "first") | logged(tmp_path / "second") == logged(whole)
    assert CheckpointStore(str(tmp_path / "saved")).steps() == [12, 14]
    ours, lightnings = (
        pipeline.export(path, tmp_path / f"{path.stem}-export") for path in (tmp_path / "saved", whole / "step=14.ckpt")
    )
    torch.testing.assert_close(ours.weights, lightnings.weights, rtol=0, atol=0)

    other = Fit(features, tmp_path / "other", [pipeline.ElasticCheckpoint(tmp_path / "saved")], module={"seed": 7})
    with pytest.raises(UserError, match=r"another run: trainer.seed was 0 and is now 7"):
        other()
    assert CheckpointStore(str(tmp_path / "saved")).steps() == [12, 14]


@pytest.mark.slow
def test_a_signal_to_one_of_lightnings_ranks_stops_both_and_one_rank_continues(features, tmp_path):
    plain = Fit(features, tmp_path / "plain", [one := RecordKeys(tmp_path / "one")], TOY | ONE_STAGE | NO_DROPOUT)
    plain()
    elastic, two = pipeline.ElasticCheckpoint(tmp_path / "saved"), RecordKeys(tmp_path / "two")
    stopping = [two, SignalDuring(4, rank=1), pipeline.GracefulStop(), elastic, saving(tmp_path, every_n_train_steps=4)]
    launch(2, replace(plain, out=tmp_path / "first", callbacks=stopping))
    assert {step: sorted(keys) for step, keys in two.by_step().items()} == {
        n: sorted(one.by_step()[n]) for n in (1, 2, 3, 4)
    }
    replace(plain, out=tmp_path / "elastic", callbacks=[elastic])()
    with pytest.warns(match="callbacks used to create"):
        replace(plain, out=tmp_path / "ckpt", callbacks=[], ckpt_path=tmp_path / "step=4.ckpt")()
    for second in ("elastic", "ckpt"):
        assert logged(tmp_path / "first") | logged(tmp_path / second) == pytest.approx(logged(plain.out), abs=1e-4)


def test_the_divergence_guard_alone_ends_a_fit_before_its_last_checkpoint(features, tmp_path):
    callbacks = [Poison(tuple(range(3, 15))), pipeline.DivergenceGuard(max_bad_steps=2), pipeline.GracefulStop()]
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(pipeline.TrainingError, match="2 steps in a row were not finite, up to step 4"):
        Fit(features, tmp_path, callbacks)()
    assert not list(tmp_path.rglob("*.ckpt")) and signal.getsignal(signal.SIGTERM) == before


def test_the_bad_record_limit_alone_names_records_and_ends_the_fit(tmp_path, caplog):
    shards = write_feature_shards(tmp_path / "shards", [30], spoil=[f"v{n}" for n in range(0, 30, 2)])
    with pytest.raises(pipeline.TrainingError, match=r"over max_skip_rate 0.1"):
        Fit(shards, tmp_path / "logs", [pipeline.BadRecordLimit(0.1)])()
    assert "replaced the record" in caplog.text


def test_throughput_alone_logs_at_the_trainers_steps(features, tmp_path):
    Fit(features, tmp_path, [pipeline.Throughput()], trainer={"log_every_n_steps": 4, "max_steps": 9})()
    rates, tokens = logged(tmp_path, "samples_per_second"), logged(tmp_path, "tokens_per_second")
    assert list(rates) == [4, 8] == list(logged(tmp_path, "mfu")) and tokens[4] > rates[4] != rates[8]


@pytest.mark.slow
def test_the_watchdog_alone_ends_a_fit_that_hangs(features, tmp_path):
    launch(1, Fit(features, tmp_path, [Hang(2), pipeline.HangWatchdog(timeout_seconds=3)]), expect=1)
    assert list(logged(tmp_path)) == [1, 2]


@pytest.mark.acceptance
@pytest.mark.parametrize("ranks", ["", "devices=2, strategy='ddp', ", "devices=2, strategy='ddp_spawn', "])
def test_the_tutorials_script_runs_also_on_ranks_that_lightning_starts(narrated, tmp_path, ranks):
    page = (Path(pipeline.__file__).parents[1] / "docs/tutorial.md").read_text()
    (script,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "from_recipe" in block]
    assert len(script.splitlines()) < 15
    if ranks:
        body = script.replace("L.Trainer(", f"L.Trainer(accelerator='cpu', {ranks}").replace("\n", "\n    ")
        script = f"if __name__ == '__main__':\n    {body}"
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/train").symlink_to(narrated)
    (tmp_path / "train.py").write_text(script)
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stderr
    losses = logged(tmp_path / "logs/lightning_logs/version_0")
    assert list(losses) == [50, 100] and len(list(tmp_path.rglob("*step=100.ckpt"))) == 1
