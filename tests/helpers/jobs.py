"""What a rank runs: a small model, with one fault on rank 1."""

import contextlib
import math
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from precision_plugin import Guard, PrecisionError, SafeMixedPrecision, protect
from precision_plugin.base.parallel import is_sharded, local
from tests.helpers.entry_points import ManualTask, Task, loader, make_trainer
from tests.helpers.kit import Net, actions, batches, build

STEPS = 12
FAULTY = 9
"""The batch in which it goes wrong."""


class Gate(nn.Module):
    """Its gradient overflows in half if the batch says so, and it can raise in half too."""

    def forward(self, x, batch):
        if batch.get("raises"):
            x = x + torch.zeros_like(x).masked_fill(x > 1e9, -1e9)
        if batch.get("steep"):
            x = x + (1e-7 * (x * 0 + 1e-8).sqrt())
        return x


class Model(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.gate = Gate()

    def predict(self, batch):
        hidden = self.hot(self.drop(self.stats(self.embed(batch["x"]))) * batch.get("gain", 1))
        return self.head(self.norm(self.gate(hidden, batch)))

    def forward(self, batch):
        out = self.predict(batch)
        return out if batch.get("outside") else loss_of(out, batch)


def loss_of(out, batch):
    return F.mse_loss(out.float(), batch["y"].float()) * batch.get("weight", 1)


def _poison(weight):
    local(weight).data.view(-1)[0] = math.nan


def data_of(rank, fault=None, **everywhere):
    data = [batch | everywhere for batch in batches(2 * STEPS)[rank::2]]
    if rank == 1 and fault is not None:
        batch = data[FAULTY]
        batch |= {
            "rescale": {"weight": 60},
            "promote": {"gain": 1e4},
            "raises": {"raises": True},
            "backward": {"steep": True},
            "skip": {"x": batch["x"] * math.nan},
            "diverge": {"y": batch["y"] * 1e3},
        }.get(fault, {})
    for batch in data[3:] if (rank, fault) == (1, "lasting") else ():
        batch["gain"] = 1e4
    return data


def poisoning(optimizer, fault, after, rank=1):
    """Have one update leave a NaN on one rank."""
    steps = iter(range(1, 1000))

    def spoil(*_):
        if next(steps) == after and fault == "rollback" and dist.get_rank() == rank:
            _poison(optimizer.param_groups[0]["params"][0])

    optimizer.register_step_post_hook(spoil)
    return optimizer


def new_model(**options):
    return build(Model, gain=30, **options)


def momentum(model):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.hot, model.head, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@dataclass
class Ending:
    weights: dict
    promoted: list
    actions: list
    scale: float
    messages: list

    @classmethod
    def of(cls, guard, model):
        promoted = [name.removeprefix("model.") for name in guard.promoted]
        messages = [incident.message for incident in guard.incidents]
        return cls(whole_weights(model), promoted, actions(guard), guard.loss_scale, messages)


def whole_weights(model):
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    named = model.named_parameters()
    return {n: (p.full_tensor() if is_sharded(p) else p).detach().clone() for n, p in named}


@contextlib.contextmanager
def no_sync(wrapped, active):
    if isinstance(wrapped, DistributedDataParallel):
        with wrapped.no_sync() if active else contextlib.nullcontext():
            yield
    else:
        wrapped.set_requires_gradient_sync(not active)
        yield


def closure(model, wrap, make_optimizer, data, accumulate, settings):
    wrapped = wrap(model)
    guard = Guard(wrapped, make_optimizer(model), max_grad_norm=settings.pop("clip"), **settings)
    for start in range(0, len(data), accumulate):
        guard.step(wrapped, *data[start : start + accumulate])
    return guard


def own_loop(model, wrap, make_optimizer, data, accumulate, settings):
    wrapped = wrap(model)
    guard = Guard(wrapped, make_optimizer(model), max_grad_norm=settings.pop("clip"), **settings)
    for index, batch in enumerate(data, start=1):
        with no_sync(wrapped, index % accumulate != 0):
            with guard.autocast():
                out = wrapped(batch)
            guard.backward((loss_of(out, batch) if out.ndim else out) / accumulate)
        if index % accumulate == 0:
            guard.step()
    return guard


def one_line(model, wrap, make_optimizer, data, accumulate, settings):
    """The line comes before DDP, as it well may, and after FSDP, as it must."""
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[settings.pop("dtype")]
    clip, scale = settings.pop("clip"), settings.pop("init_scale", 1)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=dtype == torch.float16)
    wrapped = wrap(model) if wrap is not ddp else None
    guard = protect(model, optimizer := make_optimizer(model), **settings)
    wrapped = wrapped or wrap(model)
    for index, batch in enumerate(data, start=1):
        with no_sync(wrapped, index % accumulate != 0):
            with torch.autocast("cpu", dtype):
                out = wrapped(batch)
            scaler.scale((loss_of(out, batch) if out.ndim else out) / accumulate).backward()
        if index % accumulate == 0:
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == guard.loss_scale
    return guard


def fabric(model, wrap, make_optimizer, data, accumulate, settings):
    assert (wrap, settings.pop("clip")) == (ddp, None)
    plugin = SafeMixedPrecision(**settings)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp", precision=plugin)
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, make_optimizer(model))
    for index, batch in enumerate(data, start=1):
        with fabric.no_backward_sync(wrapped, index % accumulate != 0):
            fabric.backward(wrapped(batch) / accumulate)
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return plugin.guard


def _lightning(task, wrap, make_optimizer, data, settings, **options):
    class Parallel(type(task)):
        def configure_model(self):
            if wrap is fsdp:
                fsdp(self.model)

        def configure_optimizers(self):
            return make_optimizer(self.model)

        def on_train_batch_start(self, *_):
            self.log("rank", float(self.global_rank), sync_dist=True)

    task.__class__ = Parallel
    strategy = ModelParallelStrategy(2, 1) if wrap is fsdp else DDPStrategy()
    plugin = SafeMixedPrecision(**settings)
    trainer = make_trainer(
        devices=2, strategy=strategy, precision=plugin, use_distributed_sampler=False, **options
    )
    trainer.fit(task, loader(data))
    return plugin.guard


def automatic(model, wrap, make_optimizer, data, accumulate, settings):
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": settings.pop("clip")}
    return _lightning(Task(model, None), wrap, make_optimizer, data, settings, **options)


def manual(model, wrap, make_optimizer, data, accumulate, settings):
    task = ManualTask(model, None, accumulate, settings.pop("clip"))
    return _lightning(task, wrap, make_optimizer, data, settings)


def diagnosed_at_once(fault):
    """Above its floor, one bad backward passes for an overflow of the scale."""
    return {"min_scale": 4096} if fault == "backward" else {}


def train(loop, wrap, fault=None, accumulate=1, model=None, batch=None, **settings):
    model = new_model(**(model or {}))
    data = data_of(dist.get_rank(), fault, **(batch or {}))
    guard = loop(
        model,
        wrap,
        lambda model: poisoning(momentum(model), fault, after=FAULTY // accumulate),
        data,
        accumulate,
        {"dtype": "fp16", "init_scale": 4096, "clip": None} | diagnosed_at_once(fault) | settings,
    )
    return Ending.of(guard, model)


def train_alone(fault=None, accumulate=1, clip=None):
    """The reference: one process in fp32, on the batches of both ranks."""
    model = new_model().cpu()
    optimizer = momentum(model)
    shares = data_of(0, fault), data_of(1, fault)
    for start in range(0, STEPS, accumulate):
        window = [batch for share in shares for batch in share[start : start + accumulate]]
        loss = sum(model(batch | {k: batch[k].cpu() for k in "xy"}) for batch in window)
        overflows = fault == "rescale" and start <= FAULTY < start + accumulate
        if loss.isfinite() and not overflows:
            (loss / len(window)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
            optimizer.step()
            optimizer.zero_grad()
    return whole_weights(model)


SET_UPS = [
    *((loop, ddp) for loop in (closure, own_loop, one_line, automatic, manual, fabric)),
    *((loop, fsdp) for loop in (closure, own_loop, one_line, automatic, manual)),
]


def agreed(endings):
    first, second = endings
    torch.testing.assert_close(first.weights, second.weights, atol=0, rtol=0)
    assert all(weight.isfinite().all() for weight in first.weights.values())
    assert (first.promoted, first.scale) == (second.promoted, second.scale)
    assert first.actions == second.actions
    return first


def assert_like_fp32(ending, *args, **kwargs):
    torch.testing.assert_close(ending.weights, train_alone(*args, **kwargs), atol=2e-3, rtol=2e-3)


def error_of(job, *args):
    with pytest.raises(PrecisionError) as caught:
        job(*args)
    return str(caught.value)
