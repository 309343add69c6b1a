"""Train a `Program` through each entry point, as stock or `protected`. Each returns an `Ending`.

Stock is the framework itself. On a CPU, where the frameworks leave fp16 out, they are handed the
real `GradScaler` that they would make on a GPU. A new entry point goes in `ALL`.
"""

from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import transformers
from torch import nn

from precision_plugin import Guard, SafeMixedPrecision, protect
from tests.helpers import engines
from tests.helpers.entry_points import (
    InOrder,
    loader,
    make_accelerator,
    make_trainer,
    training_arguments,
)
from tests.helpers.kit import DEVICE
from tests.helpers.programs import DTYPES, Program, compute_loss, record


def scaling(loop):
    return {"init_scale": 2.0**loop.scale_power, "growth_interval": loop.growth_interval}


def settings(loop):
    """All but the dtype, which a framework that has been told one hands on."""
    return scaling(loop) | options_of(loop)


def options_of(loop):
    return {"check": loop.check, "snapshot_every": loop.snapshot_every, "observe": loop.observe}


def make_scaler(loop):
    return torch.amp.GradScaler(DEVICE, **scaling(loop)) if loop.dtype == "fp16" else None


def scale_of(guard, scaler):
    if guard is not None and not isinstance(scaler, torch.amp.GradScaler):
        return guard.loss_scale
    return 1 if scaler is None else scaler.get_scale()


# Plain loops


def amp_recipe(program, guard=None, with_scaler=False):
    """The loop that torch documents. Its scheduler moves whether or not the step was dropped."""
    loop, model, optimizer = program.loop, program.model, program.optimizer
    scaler = torch.amp.GradScaler(DEVICE, **scaling(loop), enabled=loop.dtype == "fp16")
    autocast = partial(torch.autocast, DEVICE, DTYPES[loop.dtype], enabled=loop.dtype != "fp32")
    for window in program.windows():
        for batch in window:
            with autocast():
                loss = compute_loss(model, model, batch)
            scaler.scale(loss / len(window)).backward()
        if loop.clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), loop.clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if program.scheduler:
            program.scheduler.step()
        program.after_step(scaler.get_scale())
        program.validate_if_due(model, autocast)
    return (
        program.finish(guard, scaler=scaler.state_dict()) if with_scaler else program.finish(guard)
    )


def one_line(program, protected):
    loop, guard = program.loop, None
    if protected:
        guard = protect(program.model, program.optimizer, **options_of(loop))
    return amp_recipe(program, guard, with_scaler=True)


def make_guard(program):
    loop, parts = program.loop, (program.model, program.optimizer, program.scheduler)
    return Guard(*parts, max_grad_norm=loop.clip, dtype=loop.dtype, **settings(loop))


def closure(program, protected):
    if not protected:
        return amp_recipe(program)
    guard, model = make_guard(program), program.model
    for window in program.windows():
        guard.step(partial(compute_loss, model, model), *window)
        program.after_step(guard.loss_scale)
        program.validate_if_due(model, guard.autocast)
    return program.finish(guard)


def own_loop(program, protected):
    if not protected:
        return amp_recipe(program)
    guard, model = make_guard(program), program.model
    for window in program.windows():
        for batch in window:
            with guard.autocast():
                loss = compute_loss(model, model, batch)
            guard.backward(loss / len(window))
        guard.step()
        program.after_step(guard.loss_scale)
        program.validate_if_due(model, guard.autocast)
    return program.finish(guard)


# Lightning


def make_plugin(plugins, loop, protected):
    """`plugins` is the Trainer's package of that name, or Fabric's."""
    if protected:
        return SafeMixedPrecision(dtype=loop.dtype, **settings(loop))
    if loop.dtype == "fp32":
        return plugins.Precision()
    name = {"fp16": "16-mixed", "bf16": "bf16-mixed"}[loop.dtype]
    return plugins.MixedPrecision(name, DEVICE, make_scaler(loop))


def scale_of_plugin(plugin):
    return scale_of(getattr(plugin, "guard", None), getattr(plugin, "scaler", None))


def fit(program, protected, task, **options):
    class AfterStep(L.Callback):
        def on_train_batch_end(self, trainer, task, outputs, batch, index):
            if (index + 1) % program.loop.accumulate == 0:
                program.after_step(scale_of_plugin(trainer.precision_plugin))

    loop = program.loop
    if loop.validate_every and loop.validate_every <= loop.steps:
        options["val_check_interval"] = loop.validate_every * loop.accumulate
    else:
        options |= {"limit_val_batches": 0}
    plugin = make_plugin(L.pytorch.plugins, loop, protected)
    trainer = make_trainer(plugins=[plugin], callbacks=[AfterStep()], **options)
    trainer.fit(task, loader(program.data), loader(program.held_out))
    logged = {key: each for key, each in trainer.callback_metrics.items() if "/" not in key}
    guard = trainer.precision_plugin.guard if protected else None
    return program.finish(guard, logged=logged, global_step=trainer.global_step)


class Automatic(L.LightningModule):
    def __init__(self, program):
        super().__init__()
        self.model, self.loop = program.model, program.loop
        schedulers = [{"scheduler": program.scheduler, "interval": "step"}]
        self.given = [program.optimizer], schedulers if program.scheduler else []

    def configure_optimizers(self):
        return self.given

    def training_step(self, batch, index):
        loss = compute_loss(self.model, self.model, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("held out", compute_loss(self.model, self.model, batch), batch_size=1)

    def on_before_optimizer_step(self, optimizer):
        if "fused" not in self.loop.optimizer:  # whose gradients stock leaves scaled
            gradients = [each.grad for each in self.parameters() if each.grad is not None]
            record("gradient norms", nn.utils.get_total_norm(gradients))


class Manual(Automatic):
    def __init__(self, program):
        super().__init__(program)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index) / self.loop.accumulate
        with torch.autocast(DEVICE, enabled=False):  # as torch advises, and as we do in any case
            self.manual_backward(loss)
        if (index + 1) % self.loop.accumulate == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
            if self.loop.scheduler:
                self.lr_schedulers().step()

    def on_before_optimizer_step(self, optimizer):
        """In `training_step`, stock would clip gradients that are still scaled."""
        super().on_before_optimizer_step(optimizer)
        self.clip_gradients(optimizer, self.loop.clip)


def automatic(program, protected):
    loop = program.loop
    options = {"accumulate_grad_batches": loop.accumulate, "gradient_clip_val": loop.clip}
    return fit(program, protected, Automatic(program), **options)


def manual(program, protected):
    return fit(program, protected, Manual(program))


def fabric(program, protected):
    loop = program.loop
    plugin = make_plugin(L.fabric.plugins, loop, protected)
    # docs/lightning.md says why a protected run leaves out its cast of the inputs to half.
    if not (protected or loop.observe):
        plugin.convert_input = lambda data: data
    fabric = L.Fabric(accelerator=DEVICE, devices=1, plugins=[plugin])
    model, optimizer = fabric.setup(program.model, program.optimizer)
    for window in program.windows():
        for batch in window:
            fabric.backward(compute_loss(model, program.model, batch) / len(window))
        if loop.clip:
            options = {"max_norm": loop.clip, "error_if_nonfinite": False}
            record("gradient norms", fabric.clip_gradients(model, optimizer, **options))
        optimizer.step()
        optimizer.zero_grad()
        if program.scheduler:
            program.scheduler.step()
        program.after_step(scale_of_plugin(fabric.strategy.precision))
        program.validate_if_due(model)
    return program.finish(plugin.guard if protected else None)


# Accelerate and transformers


def give_scaler(accelerator, loop):
    if loop.dtype == "fp16":
        accelerator.native_amp, accelerator.scaler = True, make_scaler(loop)


def accelerate(program, protected):
    loop = program.loop
    accelerator = make_accelerator(
        mixed_precision="no" if loop.dtype == "fp32" else loop.dtype,
        gradient_accumulation_steps=loop.accumulate,
    )
    give_scaler(accelerator, loop)
    guard = protect(accelerator, **settings(loop)) if protected else None
    model, optimizer, scheduler = accelerator.prepare(
        program.model, program.optimizer, program.scheduler
    )
    skipped = []
    for batch in program.data:
        with accelerator.accumulate(model):
            accelerator.backward(compute_loss(model, program.model, batch))
            if loop.clip and accelerator.sync_gradients:
                record("gradient norms", accelerator.clip_grad_norm_(model.parameters(), loop.clip))
            optimizer.step()
            if scheduler:
                scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            skipped.append(optimizer.step_was_skipped)
            program.after_step(scale_of(guard, accelerator.scaler))
            program.validate_if_due(model)
    return program.finish(guard, step_was_skipped=skipped)


def hf_trainer(program, protected):
    class Trainer(InOrder):
        def get_eval_dataloader(self, _):
            return loader([{"batch": batch} for batch in self.eval_dataset])

        def compute_loss(self, model, inputs, return_outputs=False, **_):
            loss = compute_loss(model, program.model, inputs["batch"])
            return (loss, {}) if return_outputs else loss

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            program.after_step(scale_of(guard, trainer.accelerator.scaler))

    loop = program.loop
    arguments = training_arguments(
        fp16=loop.dtype == "fp16",
        bf16=loop.dtype == "bf16",
        gradient_accumulation_steps=loop.accumulate,
        max_grad_norm=loop.clip or 0,
        logging_strategy="steps",
        logging_steps=2,
        eval_strategy="steps" if loop.validate_every else "no",
        eval_steps=loop.validate_every,
        label_names=["batch"],
    )
    trainer = Trainer(
        program.model,
        arguments,
        train_dataset=program.data,
        eval_dataset=program.held_out,
        optimizers=(program.optimizer, program.scheduler),
        callbacks=[AfterStep()],
    )
    trainer.pop_callback(transformers.PrinterCallback)
    give_scaler(trainer.accelerator, loop)
    guard = protect(trainer, **settings(loop)) if protected else None
    trainer.train()
    keys = ("loss", "grad_norm", "learning_rate", "train_loss", "eval_loss")
    logged = [{key: row.get(key) for key in keys} for row in trainer.state.log_history]
    return program.finish(guard, logged=logged)


ALL = [one_line, closure, own_loop, automatic, manual, fabric, accelerate, hf_trainer]


def stock_can_run(train, loop):
    """Lightning refuses to clip for a fused optimizer, under mixed precision."""
    clips_fused = loop.clip and "fused" in loop.optimizer and loop.dtype != "fp32"
    return not (clips_fused and train in (automatic, manual, fabric))


# DeepSpeed


def deepspeed(loop, protected, stage, hysteresis):
    """What each of two ranks runs. The scaler is DeepSpeed's own."""
    program = Program(loop, dist.get_rank())
    scaler = {"initial_scale_power": loop.scale_power, "loss_scale_window": loop.growth_interval}
    sections = {
        "fp16": {"enabled": loop.dtype == "fp16", "hysteresis": hysteresis, **scaler},
        "bf16": {"enabled": loop.dtype == "bf16"},
        "gradient_clipping": loop.clip or 0.0,
    }
    initialize = engines.import_deepspeed().initialize
    engine, *_ = initialize(
        model=program.model,
        optimizer=program.optimizer,
        lr_scheduler=program.scheduler,
        config=engines.config_of(stage, sections, loop.accumulate),
    )
    guard = protect(engine, **options_of(loop)) if protected else None
    for window in program.windows():
        for batch in window:
            engine.backward(compute_loss(engine, program.model, batch))
            engine.step()
        program.after_step(engine.optimizer.loss_scale if loop.dtype == "fp16" else 1)
        program.validate_if_due(engine)
    return program.finish(guard, gathered=engines.weights_of(engine), skipped=engine.skipped_steps)
