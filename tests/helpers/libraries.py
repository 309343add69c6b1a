"""Fit a library's own trainer or module, as stock or `protected`, and compare the two fits."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import transformers

from precision_plugin import SafeMixedPrecision, is_replaying, protect
from tests.helpers.entry_points import training_arguments
from tests.helpers.kit import DEVICE, actions
from tests.helpers.programs import differences, generator_states

SCALING = {"init_scale": 2.0**22, "growth_interval": 4}
"""So high that every fp16 run drops some steps, at its start and later."""

half_dtypes = pytest.mark.parametrize("dtype", ["bf16", "fp16"])


class Fit:
    """One side of the comparison. A test makes its trainer from this, and hands it back."""

    def __init__(self, dtype, protected):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.dtype, self.protected, self.guard = dtype, protected, None
        self.scaler = torch.amp.GradScaler(DEVICE, **SCALING) if dtype == "fp16" else None
        self.calls, self.replayed_after = 0, set()

    def count_calls(self, module):
        """Count the module's calls, and note after which of them there was a replay."""

        def count(*_):
            if is_replaying():
                self.replayed_after.add(self.calls)
            else:
                self.calls += 1

        module.register_forward_pre_hook(count)

    def plugin(self, namespace=L.pytorch):
        """On a CPU, Lightning would turn "16-mixed" into bf16."""
        if self.protected:
            return SafeMixedPrecision(self.dtype, log_metrics=False, **SCALING)
        name = {"fp16": "16-mixed", "bf16": "bf16-mixed"}[self.dtype]
        return namespace.plugins.MixedPrecision(name, DEVICE, self.scaler)

    def of_lightning(self, trainer):
        """Return what a Lightning trainer has ended with."""
        if self.protected:
            self.guard = trainer.precision_plugin.guard
        ending = self.ending(trainer.lightning_module, trainer.optimizers[0])
        return ending | {"logs": dict(trainer.callback_metrics)}

    def arguments(self, cls=transformers.TrainingArguments, **options):
        usual = {"max_steps": 20, "per_device_train_batch_size": 2, "learning_rate": 1e-3}
        usual |= {"gradient_accumulation_steps": 2, "max_grad_norm": 1, "warmup_steps": 3}
        usual |= {"logging_strategy": "steps", "logging_steps": 1}
        dtype = {"fp16": self.dtype == "fp16", "bf16": self.dtype == "bf16"}
        return training_arguments(cls, **usual | dtype | options)

    def train(self, trainer):
        """Run a `transformers.Trainer`, and return what it has ended with."""
        trainer.remove_callback(transformers.PrinterCallback)
        if self.scaler:  # which Accelerate makes only on a GPU
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, self.scaler
            if (reference := getattr(trainer, "ref_model", None)) is not None:
                reference._is_accelerate_prepared = False  # that was before there was autocast
                trainer.accelerator.prepare_model(reference, evaluation_mode=True)
        if self.protected:
            self.guard = protect(trainer, log_metrics=False, **SCALING)
        trainer.train()
        timings = ("time", "second")
        logs = [
            {key: value for key, value in row.items() if not any(word in key for word in timings)}
            for row in trainer.state.log_history
        ]
        return self.ending(trainer.model, trainer.optimizer) | {"logs": logs}

    def _guard_has_the_scale(self):
        return self.protected and not self.guard._run.settings.follows_autocast

    def ending(self, model, optimizer):
        stock_scale = self.scaler.get_scale() if self.scaler else 1.0
        return {
            "weights and buffers": model.state_dict(),
            "optimizer state": optimizer.state_dict()["state"],
            "learning rates": [group["lr"] for group in optimizer.param_groups],
            "scale": float(self.guard.loss_scale if self._guard_has_the_scale() else stock_scale),
            "calls": self.calls,
            "generators": generator_states(),
        }


def assert_as_stock(run, dtype):
    """`run` takes a `Fit`, and returns its ending. Return stock's."""
    stock = run(Fit(dtype, protected=False))
    assert stock["calls"] > 0
    assert all(each.isfinite().all() for each in stock["weights and buffers"].values())
    assert any(state["exp_avg"].any() for state in stock["optimizer state"].values())
    if dtype == "fp16":
        assert stock["scale"] < SCALING["init_scale"]
    fit = Fit(dtype, protected=True)
    found = differences(run(fit), stock)
    taken = actions(fit.guard)
    fit.guard.close()
    assert not found, "\n".join([*found, f"the guard's actions: {taken}"])
    assert not {"promote", "skip", "rollback"} & set(taken)
    assert len(fit.replayed_after) <= 2  # to test an audit's suspect, or a falling scale
    return stock
