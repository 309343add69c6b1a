"""A run with no room for snapshots, which its framework saves every ten steps, goes wrong.

Each loop works in one process and on a pair of ranks.
"""

import math
from dataclasses import dataclass
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from precision_plugin import SafeMixedPrecision, protect
from precision_plugin.base import nested
from precision_plugin.base.parallel import local
from precision_plugin.rollback import memory, sketch
from tests.helpers import engines, entry_points
from tests.helpers.framework_jobs import shard_with
from tests.helpers.kit import DEVICE, actions, build, to_device

STEPS, EVERY, LAST_GOOD, HARMED = 60, 10, 30, 36
SETTINGS = {"dtype": "bf16", "audit": False}
FAULTS = {"NaN": math.nan, "blow-up": 12.0}


class Regression(nn.Module):
    """Its loss starts near 1, and ends near 0.01."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 64), nn.Linear(64, 2)

    def forward(self, batch):
        x = batch["x"].to(self.first.bias.dtype)
        return F.mse_loss(self.last(self.first(x).relu()).float(), batch["y"].float())


def data(steps=STEPS):
    seed = dist.get_rank() if dist.is_initialized() else 0
    x, noise = torch.randn(2, steps, 64, 4, generator=torch.Generator().manual_seed(seed))
    return to_device(
        [{"x": a, "y": a[:, :2] + 0.1 * b[:, :2]} for a, b in zip(x, noise, strict=True)]
    )


class Watched:
    """Makes an Adam of which one update multiplies the weights, and keeps the states it met."""

    def __init__(self, factor=1.0, at=HARMED):
        self.factor, self.at, self.states, self.rates = factor, at, [], []

    def __call__(self, model):
        self.optimizer = torch.optim.Adam(model.parameters(), 0.02)
        self.optimizer.register_step_pre_hook(self._before)
        self.optimizer.register_step_post_hook(self._after)
        return self.optimizer

    def _before(self, optimizer, *_):
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        tensors = nested.tensors([weights, [optimizer.state.get(p, {}) for p in weights]])
        self.states.append(torch.cat([local(t).detach().float().cpu().flatten() for t in tensors]))
        self.rates.append(optimizer.param_groups[0]["lr"])

    def _after(self, optimizer, *_):
        for weight in optimizer.param_groups[0]["params"] if len(self.states) == self.at else ():
            local(weight).data.mul_(self.factor)

    def went_back_to(self):
        """Return the steps whose weights and moments came again, bit for bit."""
        earlier, later = self.states[1 : self.at], self.states[self.at :]
        return [n for n, x in enumerate(earlier, 1) if any(torch.equal(x, y) for y in later)]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def lightning(model, watched, sharded=False, strategy="auto", saver=None, resume=None, **options):
    class Task(entry_points.Task):
        def configure_model(self):
            if sharded:
                mesh = init_device_mesh("cpu", (2,))
                for module in (self.model.first, self.model):
                    fully_shard(module, mesh=mesh)

        def configure_optimizers(self):
            optimizer = watched(self.model)
            return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    saver = saver or L.pytorch.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=EVERY)
    trainer = entry_points.make_trainer(
        devices=2 if dist.is_initialized() else 1,
        strategy=ModelParallelStrategy(2, 1) if sharded else strategy,
        precision=SafeMixedPrecision(**SETTINGS | options.pop("settings", {})),
        callbacks=[*options.pop("callbacks", []), saver],
        enable_checkpointing=True,
        use_distributed_sampler=False,
        **options,
    )
    trainer.fit(Task(model, None), entry_points.loader(data()), ckpt_path=resume)
    assert trainer.should_stop or trainer.global_step == options.get("max_steps", STEPS)
    return trainer.precision_plugin.guard


def hf_trainer(model, watched, sharded=False, resume=None, callbacks=None, **options):
    settings = SETTINGS | options.pop("settings", {})
    saving = {"save_strategy": "steps", "save_steps": EVERY, "save_total_limit": 1}
    arguments = entry_points.training_arguments(**saving | options)
    optimizer = watched(model)
    trainer = entry_points.InOrder(
        model,
        arguments,
        train_dataset=data(),
        optimizers=(optimizer, schedule(optimizer)),
        callbacks=callbacks,
    )
    trainer.pop_callback(transformers.PrinterCallback)
    if "deepspeed" in options:  # under which it throws away the one that it was given
        trainer.create_optimizer = lambda *_: optimizer
    if sharded:
        shard_with(trainer.accelerator, "bf16")
        trainer.is_fsdp_enabled = True
    guard = protect(trainer, **settings)
    trainer.train(resume)
    assert callbacks or trainer.state.global_step == STEPS
    return guard


def accelerate(model, watched, sharded=False, folder=None, settings=None, only_main=False):
    project = ProjectConfiguration("out", automatic_checkpoint_naming=not folder, total_limit=1)
    accelerator = entry_points.make_accelerator(project_config=project)
    if sharded:
        shard_with(accelerator, "bf16")
    guard = protect(accelerator, **SETTINGS | (settings or {}))
    optimizer = watched(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    accelerator.register_for_checkpointing(scheduler)
    for step, batch in enumerate(data(), start=1):
        accelerator.backward(model(batch))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step % EVERY == 0 and (accelerator.is_main_process or not only_main):
            accelerator.save_state(folder)
    return guard


def fabric(model, watched):
    plugin = SafeMixedPrecision(**SETTINGS)
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=plugin)
    scheduler = schedule(optimizer := watched(model))
    model, optimizer = fabric.setup(model, optimizer)
    for step, batch in enumerate(data(), start=1):
        fabric.backward(model(batch))
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step % EVERY == 0:
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": step}
            fabric.save("out/step=latest", state | {"guard": plugin.guard})
    assert scheduler.last_epoch == STEPS
    return plugin.guard


def deepspeed(model, watched, stage=2, tag=None):
    optimizer = watched(model)
    engine, *_ = engines.import_deepspeed().initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=schedule(optimizer),
        config=engines.config_of(stage, engines.BF16),
    )
    watched.states.clear()  # without ZeRO, it has stepped once to make the moments
    guard = protect(engine, audit=False)
    for step, batch in enumerate(data(), start=1):
        engine.backward(engine(batch))
        engine.step()
        if step % EVERY == 0:
            engine.save_checkpoint("out", tag)
    assert engine.global_steps == STEPS
    return guard


def free_memory(size):
    return mock.patch.object(memory, "free_bytes", return_value=size)


@dataclass
class Ending:
    actions: list
    message: str
    went_back_to: list
    rates: list
    loss: float

    def assert_recovered(self, step=LAST_GOOD):
        assert [each for each in self.actions if each != "warning"] == ["rollback"], self.message
        assert self.went_back_to == [step], self.went_back_to
        assert f"before step {step}." in self.message
        assert "That state was loaded from" in self.message
        assert self.rates == sorted(self.rates, reverse=True), "the schedule went back"
        assert self.loss < 0.05


def train(loop, factor=1.0, at=HARMED, **options):
    """A sketch takes a part of each weight, as it would of a large model."""
    model, watched, losses = build(Regression), Watched(factor, at), []
    model.register_forward_hook(lambda _, __, loss: losses.append(loss.detach()))
    try:
        with free_memory(100), mock.patch.multiple(sketch, VALUES=128, LEAST_EACH=16):
            guard = loop(model, watched, **options)
    finally:
        entry_points.reset_accelerate()
    message = "\n".join(each.message for each in guard.incidents)
    return Ending(actions(guard), message, watched.went_back_to(), watched.rates, float(losses[-1]))
