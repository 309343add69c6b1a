"""Train a model that returns its loss through each entry point. Each returns the guard."""

from operator import itemgetter

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from precision_plugin import Guard, SafeMixedPrecision, protect
from precision_plugin.settings import Settings
from tests.helpers.kit import DEVICE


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


def one_line(model, optimizer, data, accumulate=1, clip=None, **settings):
    """The dtype and the scale are the loop's own."""
    parsed = Settings.parse(settings)
    scaling = {name: getattr(parsed, name) for name in ("init_scale", "growth_interval")}
    dtype = parsed.dtype or torch.float32
    scaler = torch.amp.GradScaler(DEVICE, **scaling, enabled=dtype == torch.float16)
    guard = protect(model, optimizer, **settings)
    for index, batch in enumerate(data, start=1):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            loss = model(batch)
        scaler.scale(loss / accumulate).backward()
        if index % accumulate == 0:
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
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


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def make_accelerator(**options):
    reset_accelerate()
    return Accelerator(cpu=DEVICE == "cpu", **options)


def accelerate(model, optimizer, data, accumulate=1, clip=None, **settings):
    accelerator = make_accelerator(gradient_accumulation_steps=accumulate)
    guard = protect(accelerator, **settings)
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return guard


class InOrder(transformers.Trainer):
    def get_train_dataloader(self):
        data = [{"batch": batch} for batch in self.train_dataset]
        return torch.utils.data.DataLoader(
            data, collate_fn=itemgetter(0), generator=torch.Generator()
        )

    def compute_loss(self, model, inputs, **_):
        return model(inputs["batch"])


def training_arguments(cls=transformers.TrainingArguments, **options):
    reset_accelerate()
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    usual = {"use_cpu": DEVICE == "cpu", "num_train_epochs": 1, "max_grad_norm": 0}
    return cls("out", **quiet | usual | options)


def make_hf_trainer(model, optimizer, data, callbacks=None, **options):
    steady = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.0)
    arguments = training_arguments(**options)
    given = {"train_dataset": data, "optimizers": (optimizer, steady), "callbacks": callbacks}
    with torch.random.fork_rng([0] if DEVICE == "cuda" else []):  # it seeds every device
        trainer = InOrder(model, arguments, **given)
    trainer.pop_callback(transformers.PrinterCallback)
    return trainer


def hf_trainer(model, optimizer, data, accumulate=1, clip=None, **settings):
    options = {"gradient_accumulation_steps": accumulate, "max_grad_norm": clip or 0}
    trainer = make_hf_trainer(model, optimizer, data, **options)
    guard = protect(trainer, **settings)
    trainer.train()
    return guard


ALL = [closure, own_loop, one_line, automatic, manual, fabric, accelerate, hf_trainer]


UNSCALING = [each for each in ALL if each is not one_line]
"""Those in which the guard has the loss scale, and not a scaler of the user's."""


def promoted(guard):
    """Return the promotions without the prefix that a `Task` adds."""
    return [name.removeprefix("model").removeprefix(".") for name in guard.promoted]


def fp16(**settings):
    return SafeMixedPrecision(**{"dtype": "fp16", "init_scale": 256, **settings})
