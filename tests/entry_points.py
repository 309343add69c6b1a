"""Train a model that returns its loss through each entry point. Each returns the guard."""

import lightning as L
import torch

from precision_plugin import Guard, SafeMixedPrecision
from tests.kit import DEVICE


class Task(L.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.given = model, [optimizer]

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return self.given[0]


class ManualTask(Task):
    def __init__(self, model, optimizer, accumulate=1, clip=None):
        super().__init__(model, optimizer)
        self.automatic_optimization = False
        self.accumulate, self.clip = accumulate, clip

    def training_step(self, batch, index):
        self.manual_backward(self.model(batch) / self.accumulate)
        if (index + 1) % self.accumulate == 0:
            self.clip_gradients(self.optimizers(), self.clip)
            self.optimizers().step()
            self.optimizers().zero_grad()


def make_trainer(namespace=L, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return namespace.Trainer(
        **{"accelerator": DEVICE, "devices": 1, "max_epochs": 1, **quiet, **options}
    )


def loader(data):
    """With a generator of its own, so that it draws nothing from the global one."""
    return torch.utils.data.DataLoader(data, batch_size=None, generator=torch.Generator())


def closure(model, optimizer, data, accumulate=1, clip=None, **settings):
    guard = Guard(model, optimizer, max_grad_norm=clip, **settings)
    for start in range(0, len(data), accumulate):
        guard.step(model, *data[start : start + accumulate])
    return guard


def own_loop(model, optimizer, data, accumulate=1, clip=None, **settings):
    guard = Guard(model, optimizer, max_grad_norm=clip, **settings)
    for index, batch in enumerate(data, start=1):
        with guard.autocast():
            loss = model(batch)
        guard.backward(loss / accumulate)
        if index % accumulate == 0:
            guard.step()
    return guard


def automatic(model, optimizer, data, accumulate=1, clip=None, **settings):
    trainer = make_trainer(
        precision=SafeMixedPrecision(**settings),
        accumulate_grad_batches=accumulate,
        gradient_clip_val=clip,
    )
    return _fit(trainer, Task(model, optimizer), data)


def manual(model, optimizer, data, accumulate=1, clip=None, **settings):
    trainer = make_trainer(precision=SafeMixedPrecision(**settings))
    return _fit(trainer, ManualTask(model, optimizer, accumulate, clip), data)


def _fit(trainer, task, data):
    try:
        trainer.fit(task, loader(data))
    finally:
        task.to(DEVICE)  # Lightning leaves it on the CPU
    return trainer.precision_plugin.guard


def fabric(model, optimizer, data, accumulate=1, clip=None, **settings):
    plugin = SafeMixedPrecision(**settings)
    fabric = L.Fabric(accelerator=DEVICE, devices=1, precision=plugin)
    model, optimizer = fabric.setup(model, optimizer)
    for index, batch in enumerate(data, start=1):
        fabric.backward(model(batch) / accumulate)
        if index % accumulate == 0:
            if clip:
                fabric.clip_gradients(model, optimizer, max_norm=clip)
            optimizer.step()
            optimizer.zero_grad()
    return plugin.guard


ALL = [closure, own_loop, automatic, manual, fabric]


def promoted(guard):
    """Return the promotions without the prefix that a `Task` adds."""
    return [name.removeprefix("model").removeprefix(".") for name in guard.promoted]
