"""Lightning's contract, compared with its own "bf16-mixed"."""

import inspect
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from precision_plugin import SafeMixedPrecision
from tests.helpers.entry_points import Task, loader, make_trainer
from tests.helpers.kit import Sam, actions, assert_same, batches, build, sgd


class Plain(Task):
    """Makes its own optimizer, as callbacks that copy or restore a module expect."""

    make_optimizer = staticmethod(sgd)

    def __init__(self):
        super().__init__(build(batch_norm=True, dropout=0.1), None)

    def configure_optimizers(self):
        return self.make_optimizer(self.model)


def both(cls=Plain, data=None, settings=None, **options):
    """Fit under stock and under the plugin. An option that is a function is called for each."""
    tasks = []
    for precision in ("bf16-mixed", SafeMixedPrecision("bf16", **settings or {})):
        made = {key: value() if callable(value) else value for key, value in options.items()}
        tasks.append(task := cls())
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            make_trainer(precision=precision, **made).fit(task, loader(data or batches(4)))
        task.warned = [str(each.message) for each in said]
    assert_same(*tasks)
    assert tasks[1].trainer.precision_plugin.guard.incidents == []
    assert tasks[0].trainer.global_step == tasks[1].trainer.global_step
    return tasks


class Recording(Plain):
    """Notes each hook of the module and of its optimizer."""

    HOOKS = ("training_step", "backward", "optimizer_step", "optimizer_zero_grad")

    def __init__(self):
        super().__init__()
        self.called = []
        names = [name for name in dir(L.pytorch.core.hooks.ModelHooks) if name.startswith("on_")]
        for name in (*names, *self.HOOKS, "configure_gradient_clipping"):
            setattr(self, name, self._noting(name, getattr(self, name)))

    def _noting(self, name, method):
        def noting(*args, **kwargs):
            self.called.append(name)
            return method(*args, **kwargs)

        noting.__signature__ = inspect.signature(method)
        return noting

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(lambda _, __, kwargs: self.called.append(list(kwargs)))
        optimizer.register_step_post_hook(lambda *_: self.called.append("stepped"))
        return optimizer


class ReturnsNone(Recording):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.model(batch)


class Manual(Recording):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            torch.clear_autocast_cache()  # stock Lightning 2.5.0 would reuse stale weights
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.model(batch))
            return loss

        self.optimizers().step(closure=closure)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (Recording, {}),
        (Recording, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}),
        (ReturnsNone, {}),
        (ReturnsNone, {"accumulate_grad_batches": 2}),
        (Manual, {}),
    ],
)
def test_the_same_hooks_in_the_same_order(cls, options):
    stock, ours = both(cls, **options)
    assert ours.called == stock.called


def test_a_forgotten_return_is_warned_of_once_in_each_run(recwarn):
    warnings.simplefilter("always")
    for _ in range(2):
        make_trainer(precision=SafeMixedPrecision("bf16")).fit(ReturnsNone(), loader(batches(3)))
    assert sum("`training_step` returned `None`" in str(each.message) for each in recwarn) == 2


@pytest.mark.parametrize("limit", [0.1, 100])
def test_clipping_is_bit_identical(limit):
    both(gradient_clip_val=limit)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)


@pytest.mark.parametrize("make", [lbfgs, Sam.of])
@pytest.mark.parametrize("cls", [Recording, Manual])
def test_optimizers_that_call_the_closure_again(cls, make):
    stock, ours = both(type("Own", (cls,), {"make_optimizer": staticmethod(make)}))
    assert ours.called == stock.called


@pytest.mark.parametrize("cls", [Plain, Manual])
def test_they_are_protected_in_fp16_too(cls):
    task, reference = (
        type("Own", (cls,), {"make_optimizer": staticmethod(Sam.of)})() for _ in "ab"
    )
    plugin, data = SafeMixedPrecision("fp16", init_scale=2.0**20), batches(4, bad=[1])
    for each, precision, given in [(task, plugin, data), (reference, 32, data[:1] + data[2:])]:
        each.model.drop.p = 0
        make_trainer(precision=precision).fit(each, loader(given))
    assert set(actions(plugin.guard)) == {"rescale", "skip"}
    assert_same(task, reference, tolerance=5e-3)


def test_an_optimizer_step_hook_that_goes_straight_to_the_optimizer():
    class Direct(Plain):
        def optimizer_step(self, epoch, index, optimizer, closure):
            optimizer.optimizer.step(closure)

    assert both(Direct)[1].trainer.precision_plugin.guard.state_dict()["step"] == 4


@pytest.mark.parametrize("init_scale", [None, 2.0**30])
def test_the_gradients_of_a_backward_inside_training_step_are_dropped(init_scale):
    class Adversarial(Plain):
        def training_step(self, batch):
            x = batch["x"].clone().requires_grad_()
            (100 * self.model(batch | {"x": x})).backward()
            return self.model(batch | {"x": x.detach() + 0.01 * x.grad.sign()})

    if init_scale is None:
        both(Adversarial)
        return
    plugin, tasks = SafeMixedPrecision("fp16", init_scale=init_scale, min_scale=init_scale), []
    for precision in (plugin, 32):
        tasks.append(Adversarial())
        make_trainer(precision=precision).fit(tasks[-1], loader(batches(1)))
    assert set(actions(plugin.guard)) == {"promote"}
    assert_same(*tasks, tolerance=5e-3)


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze(task.model.hot)

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(task.model.hot, optimizer)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=2, device=None),
        lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2),
        lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 3}),
        Unfreezing,
    ],
    ids=["SWA", "pruning", "accumulation", "fine-tuning"],
)
def test_callbacks_that_change_the_loop(callback):
    both(callbacks=callback, max_epochs=3)


def test_the_tuner_finds_the_same_batch_size():
    class Sized(Plain):
        batch_size = 2

        def training_step(self, x):
            if len(x) > 8:
                raise RuntimeError("CUDA out of memory.")
            return self.model({"x": x, "y": x[:, :2]})

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(64, 4), self.batch_size)

    precisions = "bf16-mixed", SafeMixedPrecision("bf16")
    assert [Tuner(make_trainer(precision=p)).scale_batch_size(Sized()) for p in precisions] == [
        8,
        8,
    ]


def test_without_log_metrics_the_logger_is_left_as_stock_leaves_it(tmp_path):
    class Logging(Plain):
        def training_step(self, batch):
            self.log("loss", loss := self.model(batch), batch_size=1)
            return loss

    options = {"logger": lambda: CSVLogger(tmp_path), "log_every_n_steps": 1}
    both(Logging, settings={"log_metrics": False}, **options)
    stock, ours = (
        {path.name: path.read_text() for path in folder.iterdir()}
        for folder in sorted(tmp_path.glob("lightning_logs/*"))
    )
    assert ours == stock
