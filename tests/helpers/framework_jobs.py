"""More loops for `jobs.train`: Accelerate, the Trainer and Fabric, which wrap the model themselves.

`wrap` says only whether that is with DDP or FSDP2. With `settings["resume"]` set to False, a loop
saves after `SAVED` batches; with True, it goes on from there.
"""

import lightning as L
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch import strategies

from precision_plugin import SafeMixedPrecision, protect
from tests.helpers import entry_points, jobs
from tests.helpers.jobs import fsdp

SAVED = 10
"""It is after the fault."""


def shard_with(accelerator, dtype, **options):
    """Do what Accelerate does for an FSDP2 plugin on GPUs. On CPUs it would use DDP."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Linear"],
        **options,
    )
    plugin.set_mixed_precision(dtype)
    PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.distributed_type, accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin


def _remaining(data, resume):
    return list(enumerate(data))[SAVED if resume else 0 :]


def accelerate(model, wrap, make_optimizer, data, accumulate, settings):
    clip, resume = settings.pop("clip"), settings.pop("resume", None)
    accelerator = entry_points.make_accelerator(gradient_accumulation_steps=accumulate)
    assert accelerator.num_processes == 2
    if wrap is fsdp:
        shard_with(accelerator, settings["dtype"])
    guard = protect(accelerator, **settings)
    wrapped, optimizer = accelerator.prepare(model, make_optimizer(model))
    for index, batch in _remaining(data, resume):
        if index == SAVED and resume is not None:
            (accelerator.load_state if resume else accelerator.save_state)("saved")
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(batch))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(wrapped.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return guard


def hf_trainer(model, wrap, make_optimizer, data, accumulate, settings):
    clip, resume = settings.pop("clip"), settings.pop("resume", None)
    arguments = entry_points.training_arguments(
        gradient_accumulation_steps=accumulate,
        max_grad_norm=clip or 0,
        lr_scheduler_type="constant",
        **({} if resume is None else {"save_strategy": "steps", "save_steps": SAVED}),
    )
    trainer = entry_points.InOrder(
        model, arguments, train_dataset=data, optimizers=(make_optimizer(model), None)
    )
    trainer.pop_callback(transformers.PrinterCallback)
    if wrap is fsdp:
        shard_with(trainer.accelerator, settings["dtype"])
        trainer.is_fsdp_enabled = True
    guard = protect(trainer, **settings)
    trainer.train(f"out/checkpoint-{SAVED}" if resume else None)
    return guard


def fabric(model, wrap, make_optimizer, data, accumulate, settings):
    clip, resume = settings.pop("clip"), settings.pop("resume", None)
    assert clip is None
    sharding = ModelParallelStrategy(lambda module, _: fsdp(module), 2, 1)
    plugin, strategy = SafeMixedPrecision(**settings), sharding if wrap is fsdp else "ddp"
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy, precision=plugin)
    fabric.launch()
    wrapped = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(make_optimizer(model))
    for index, batch in _remaining(data, resume):
        if index == SAVED and resume is not None:
            state = {"model": wrapped, "optimizer": optimizer, "guard": plugin.guard}
            (fabric.load if resume else fabric.save)("saved", state)
        ends_step = (index + 1) % accumulate == 0
        with fabric.no_backward_sync(wrapped, not ends_step):
            fabric.backward(wrapped(batch) / accumulate)
        if ends_step:
            optimizer.step()
            optimizer.zero_grad()
    return plugin.guard


def lightning(model, wrap, make_optimizer, data, accumulate, settings):
    """It needs `resume`. The first `SAVED` batches are one epoch, and the rest a second."""
    del settings["clip"]
    resume = settings.pop("resume")

    class Task(entry_points.Task):
        def configure_model(self):
            if wrap is fsdp:
                fsdp(self.model)

        def configure_optimizers(self):
            return make_optimizer(self.model)

        def train_dataloader(self):
            return entry_points.loader(data[SAVED:] if self.current_epoch else data[:SAVED])

    trainer = entry_points.make_trainer(
        devices=2,
        strategy=strategies.ModelParallelStrategy(2, 1) if wrap is fsdp else "ddp",
        precision=(plugin := SafeMixedPrecision(**settings)),
        accumulate_grad_batches=accumulate,
        use_distributed_sampler=False,
        max_epochs=2,
        reload_dataloaders_every_n_epochs=1,
        enable_checkpointing=True,
        callbacks=L.pytorch.callbacks.ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
    )
    trainer.fit(Task(model, None), ckpt_path="saved/epoch=0.ckpt" if resume else None)
    return plugin.guard


def train(loop, wrap, *args, **kwargs):
    """Accelerate's state is global, and the next job may be another framework's."""
    try:
        return jobs.train(loop, wrap, *args, **kwargs)
    finally:
        entry_points.reset_accelerate()
        torch.distributed.barrier()
