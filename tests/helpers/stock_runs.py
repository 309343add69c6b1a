"""For each of `entry_points`, the same run with nothing of ours in it.

On a CPU, where the frameworks leave fp16 out, they are handed the `GradScaler` of a GPU.
"""

import lightning as L
import torch

from tests.helpers import entry_points
from tests.helpers.entry_points import ManualTask, Task, loader, make_trainer
from tests.helpers.kit import DEVICE, train_stock
from tests.helpers.programs import DTYPES


def _scaler(dtype):
    return torch.amp.GradScaler(DEVICE) if dtype == "fp16" else None


def _plugin(package, dtype):
    name = {"fp16": "16-mixed", "bf16": "bf16-mixed"}[dtype]
    return package.plugins.MixedPrecision(name, DEVICE, _scaler(dtype))


def _give_scaler(accelerator, dtype):
    accelerator.native_amp, accelerator.scaler = True, _scaler(dtype)


def recipe(model, optimizer, data, dtype):
    train_stock(model, optimizer, data, DTYPES[dtype], init_scale=2.0**16)


def _fit(task, data, dtype):
    try:
        make_trainer(plugins=[_plugin(L.pytorch, dtype)]).fit(task, loader(data))
    finally:
        task.to(DEVICE)


def automatic(model, optimizer, data, dtype):
    _fit(Task(model, optimizer), data, dtype)


def manual(model, optimizer, data, dtype):
    _fit(ManualTask(model, optimizer), data, dtype)


def fabric(model, optimizer, data, dtype):
    fabric = L.Fabric(accelerator=DEVICE, devices=1, plugins=[_plugin(L.fabric, dtype)])
    model, optimizer = fabric.setup(model, optimizer)
    for batch in data:
        fabric.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def accelerate(model, optimizer, data, dtype):
    accelerator = entry_points.make_accelerator(mixed_precision=dtype)
    _give_scaler(accelerator, dtype)
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in data:
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def hf_trainer(model, optimizer, data, dtype):
    trainer = entry_points.make_hf_trainer(model, optimizer, data, **{dtype: True})
    _give_scaler(trainer.accelerator, dtype)
    trainer.train()


OF = {train: globals().get(train.__name__, recipe) for train in entry_points.ALL}
