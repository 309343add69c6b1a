"""Going back to a framework's checkpoint takes no more of the GPU than its own resume."""

import gc

import lightning as L
import pytest
import torch
import transformers
from torch import nn

from precision_plugin import SafeMixedPrecision, protect
from tests.helpers import entry_points, no_room

SETTINGS = {"dtype": "bf16", "audit": False}


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))

    def forward(self, x):
        return self.layers(x).float().square().mean()


def lightning(model, optimizer, data, between_steps, protected):
    plugin = SafeMixedPrecision(**SETTINGS) if protected else "bf16-mixed"

    def hook(trainer, *_):
        if trainer.global_step == 2:
            between_steps(plugin.guard if protected else None)

    callbacks = [
        L.pytorch.callbacks.LambdaCallback(on_train_batch_start=hook),
        L.pytorch.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=2),
    ]
    trainer = entry_points.make_trainer(
        precision=plugin, callbacks=callbacks, enable_checkpointing=True
    )
    resume = None if protected else "out/step=2.ckpt"
    trainer.fit(entry_points.Task(model, optimizer), entry_points.loader(data), ckpt_path=resume)


def hf_trainer(model, optimizer, data, between_steps, protected):
    class Hook(transformers.TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 2:
                between_steps(guard)

    saving = {"save_strategy": "steps", "save_steps": 2}
    trainer = entry_points.make_hf_trainer(model, optimizer, data, [Hook()], **saving)
    guard = protect(trainer, **SETTINGS) if protected else None
    trainer.train(None if protected else "out/checkpoint-2")


def accelerate(model, optimizer, data, between_steps, protected):
    accelerator = entry_points.make_accelerator()
    guard = protect(accelerator, **SETTINGS) if protected else None
    model, optimizer = accelerator.prepare(model, optimizer)
    for batch in data[:2] if protected else ():
        accelerator.backward(model(batch))
        optimizer.step(), optimizer.zero_grad()
    (accelerator.save_state if protected else accelerator.load_state)("out")
    between_steps(guard)


@pytest.mark.parametrize("loop", [lightning, hf_trainer, accelerate])
def test_loading_takes_no_more_than_the_frameworks_own_resume(simulated, loop):
    def peak(protected):
        def between_steps(guard):
            if guard is not None:
                model.zero_grad()
                simulated.peak = simulated.live
                assert guard.rollback() == 2
            peaks.append(simulated.peak - before)

        gc.collect()
        model, data, peaks = Tower(), list(torch.randn(3, 2, 128, device="cuda")), []
        simulated.peak = before = simulated.live
        with no_room.free_memory(100):
            loop(model, torch.optim.AdamW(model.parameters()), data, between_steps, protected)
        return peaks[0]

    ours, stock = peak(protected=True), peak(protected=False)
    print(f"Measured: a rollback's peak is {ours:,} bytes, and a stock resume's {stock:,}")
    assert stock >= 12 * 16 * 128 * 128
    assert ours <= 1.01 * stock
