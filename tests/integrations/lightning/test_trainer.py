"""Ways to hand the plugin to a Trainer, and what the rest of Lightning then sees."""

import copy
import csv
import math
import pickle

import lightning
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from precision_plugin import SafeMixedPrecision, SafePrecisionCallback, SettingsError
from precision_plugin.integrations.lightning import compat
from tests.helpers.entry_points import Task, fp16, loader, make_trainer
from tests.helpers.kit import DEVICE, LOUD, actions, assert_same, batches, build, sgd, train_stock

each_namespace = pytest.mark.parametrize("namespace", [lightning, pytorch_lightning])


def task_of(cls=Task, **options):
    model = build(**options)
    return cls(model, sgd(model))


def fit(task, data, validation=None, **options):
    trainer = make_trainer(**{"precision": fp16(), **options})
    trainer.fit(task, loader(data), validation and loader(validation))
    return trainer


@each_namespace
@pytest.mark.parametrize("spelling", ["precision", "plugins", "plugins list"])
def test_each_spelling_heals_and_clips_in_each_namespace(namespace, spelling):
    class Own(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build(gain=LOUD)

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return sgd(self, 1)

    plugin, task, reference = fp16(), Own(), build(gain=LOUD)
    given = {"plugins": [plugin]} if spelling == "plugins list" else {spelling: plugin}
    trainer = make_trainer(namespace, gradient_clip_val=0.01, **given)
    trainer.fit(task, loader(batches(3)))
    assert trainer.precision_plugin is plugin
    assert (plugin.guard.promoted, trainer.precision) == (["model.hot"], "16-mixed")
    assert_same(task.model, train_stock(reference, sgd(reference, 1), batches(3), clip=0.01), 1e-4)


@each_namespace
@pytest.mark.parametrize("name", compat.PRIVATE_TRAINER_NAMES)
def test_lightning_still_has_the_private_name(namespace, name):
    owner = make_trainer(namespace)
    for part in name.split("."):
        assert hasattr(owner, part)
        owner = getattr(owner, part)


def weight_averaging():
    if not hasattr(lightning.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    return lightning.pytorch.callbacks.WeightAveraging()


def test_the_callback_is_added_once():
    mine = SafePrecisionCallback()
    assert type(make_trainer(precision=fp16()).callbacks[0]) is SafePrecisionCallback
    assert make_trainer(precision=fp16(), callbacks=[mine]).callbacks == [mine]


def test_the_callback_alone_is_refused():
    with pytest.raises(SettingsError, match="protects nothing by itself"):
        fit(task_of(), batches(1), precision="32-true", callbacks=[SafePrecisionCallback()])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"precision": "16-mixed", "plugins": [fp16()]}, "only one.*'16-mixed'"),
        (lambda: {"precision": fp16(), "plugins": [fp16()]}, "only one"),
        (
            lambda: {"precision": fp16(), "plugins": MixedPrecision("bf16-mixed", "cpu")},
            "only one.*MixedPrecision and",
        ),
        (lambda: {"precision": SafeMixedPrecision}, "an instance"),
    ],
)
def test_a_trainer_that_cannot_work_is_refused(options, cause):
    with pytest.raises(SettingsError, match=cause):
        make_trainer(**options())


def test_the_plugin_may_come_inside_a_strategy():
    plugin = fp16()
    trainer = make_trainer(strategy=DDPStrategy(precision_plugin=plugin))
    assert (trainer.precision_plugin, type(trainer.callbacks[0])) == (plugin, SafePrecisionCallback)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_of_the_plugin_has_its_settings(clone):
    trainer = fit(task_of(), batches(1), precision=clone(fp16(init_scale=8)))
    assert trainer.precision_plugin.guard.loss_scale == 8


class Logging(Task):
    def __init__(self, model, optimizer):
        super().__init__(model, optimizer)
        self.seen = torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = self.model(batch)
        self.seen.update(1)
        self.log("count", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss


@pytest.mark.parametrize("accumulate", [1, 2, 4])
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_replay_counts_nothing_twice(fault, accumulate):
    data, scale = batches(4), 256 if fault == "forward" else 2.0**30
    data[1]["x"] *= 100 if fault == "forward" else 1
    stock, task = task_of(Logging, gain=5e3), task_of(Logging, gain=5e3)
    expected = fit(stock, data, precision=32, accumulate_grad_batches=accumulate).callback_metrics
    plugin = fp16(init_scale=scale, min_scale=scale)
    trainer = fit(task, data, precision=plugin, accumulate_grad_batches=accumulate)
    assert actions(plugin.guard)[0] == "promote"
    assert (task.seen.compute(), trainer.callback_metrics["count"]) == (4, 4)
    assert torch.isclose(trainer.callback_metrics["loss_epoch"], expected["loss_epoch"], rtol=5e-3)


@pytest.mark.parametrize(("accumulate", "counted"), [(1, 3), (2, 2)])
@pytest.mark.parametrize("bad", [0, 1])
def test_a_skipped_window_is_in_no_metric(bad, accumulate, counted):
    task = task_of(Logging)
    trainer = fit(task, batches(4, bad=[bad]), accumulate_grad_batches=accumulate)
    assert (task.seen.compute(), trainer.callback_metrics["count"]) == (counted, counted)
    assert math.isfinite(trainer.callback_metrics["loss_epoch"])


def test_a_skip_does_not_advance_the_scheduler():
    model = build()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    config = {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
    fit(Task(model, config), batches(5, bad=[0, 4]))
    assert scheduler.last_epoch == 3


def test_the_logger_gets_the_scale_and_the_counts(tmp_path):
    logger = CSVLogger(tmp_path)
    fit(task_of(gain=LOUD), batches(3, bad=[1]), logger=logger, log_every_n_steps=1)
    with open(logger.experiment.metrics_file_path) as file:
        rows = list(csv.DictReader(file))
    assert [float(row["precision/skips"]) for row in rows[:3]] == [0, 1, 1]
    assert float(rows[-1]["precision/promotions"]) == 1
    assert float(rows[-1]["precision/loss_scale"]) == 256


def test_step_hooks_run_once_and_see_true_gradients():
    norms, reference = [], build(gain=LOUD)
    reference(batches(1)[0]).backward()
    watch = LambdaCallback(
        on_before_optimizer_step=lambda _, m, __: norms.append(m.model.head.weight.grad.norm())
    )
    fit(task_of(gain=LOUD), batches(1), callbacks=[watch])
    torch.testing.assert_close(norms, [reference.head.weight.grad.norm()], atol=0, rtol=5e-3)


def test_a_training_step_may_return_none():
    class Picky(Task):
        def training_step(self, batch, index):
            return None if index == 1 else {"loss": self.model(batch)}

    task, stock = task_of(Picky), build()
    trainer = fit(task, batches(3))
    assert trainer.precision_plugin.guard.incidents == []
    assert_same(task.model, train_stock(stock, sgd(stock), batches(3)[::2], torch.half))


def test_a_loss_that_overflows_in_training_step_promotes_the_root():
    class Loud(Task):
        def training_step(self, batch):
            return (self.model.predict(batch["x"]) * 1e6 / 1e6).mean()

    assert fit(task_of(Loud), batches(2)).precision_plugin.guard.promoted == [""]


class Evaluating(Task):
    def validation_step(self, batch):
        self.log("val", self.model(batch), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        return self.model.predict(batch["x"])


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_is_healed(stage):
    expected = sum(build(gain=LOUD)(batch).item() for batch in batches(2)) / 2
    evaluate = getattr(make_trainer(precision=fp16()), stage)
    (result,) = evaluate(task_of(Evaluating, gain=LOUD), loader(batches(2)), verbose=False)
    assert result["val"] == pytest.approx(expected, rel=5e-3)


def test_prediction_is_healed_and_changes_no_weight():
    task = task_of(Evaluating, gain=LOUD)
    task.model.head.half()
    (output,) = make_trainer(precision=fp16()).predict(task, loader(batches(1)))
    expected = build(gain=LOUD).predict(batches(1)[0]["x"])
    assert F.l1_loss(output.to(expected), expected) < 5e-3
    assert task.model.head.weight.dtype == torch.half


def test_a_promotion_made_in_the_sanity_check_serves_training():
    trainer = fit(task_of(Evaluating, gain=LOUD), batches(3), batches(2), max_epochs=2)
    assert actions(trainer.precision_plugin.guard) == ["promote"]
    assert math.isfinite(trainer.callback_metrics["val"])


def test_an_average_of_a_half_model_is_fp32():
    task, averaging = task_of(gain=LOUD).half(), weight_averaging()
    fit(task, batches(3), callbacks=[averaging])
    assert {p.dtype for p in averaging._average_model.parameters()} == {torch.float32}
    assert all(p.isfinite().all() for p in task.parameters())


def test_an_average_is_rolled_back_too():
    def spoil(trainer, module, *_):
        if trainer.global_step == 3:
            module.model.hot.weight.data.fill_(math.nan)

    averaging, unbroken, data = weight_averaging(), weight_averaging(), batches(6)
    fit(task_of(), data, callbacks=[LambdaCallback(on_train_batch_end=spoil), averaging])
    fit(task_of(), data[:2] + data[4:], callbacks=[unbroken])
    assert_same(averaging._average_model, unbroken._average_model)


def test_a_model_made_in_configure_model():
    class Late(lightning.LightningModule):
        def configure_model(self):
            self.model = build(gain=LOUD).half()

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return sgd(self)

    trainer = fit(Late(), batches(2), precision=fp16(exclude="hot"))
    assert actions(trainer.precision_plugin.guard) == ["upcast"]


def test_one_trainer_fits_twice_and_keeps_its_promotions():
    task = task_of(gain=LOUD)
    trainer = fit(task, batches(2))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(task, loader(batches(2)))
    assert (trainer.global_step, actions(trainer.precision_plugin.guard)) == (4, ["promote"])


def test_damage_in_the_last_step_is_not_left_in_the_model():
    def spoil(trainer, module, *_):
        if trainer.global_step == 3:
            module.model.hot.weight.data.fill_(math.nan)

    task = task_of()
    fit(task, batches(3), callbacks=[LambdaCallback(on_train_batch_end=spoil)])
    stock = build()
    assert_same(task.model.to(DEVICE), train_stock(stock, sgd(stock), batches(2), torch.half))
