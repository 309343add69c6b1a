"""A training script for the real launchers: `launched.py HOW FOLDER`. Each rank saves its end."""

import math
import sys
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from precision_plugin import SafeMixedPrecision
from tests.helpers import eventful, jobs
from tests.helpers.entry_points import Task, loader, make_trainer


class Faulty(Task):
    """Rank 1 meets an overflow, and later a bad batch."""

    def __init__(self, folder):
        super().__init__(jobs.new_model().half(), None)
        self.folder = folder

    def configure_optimizers(self):
        return jobs.momentum(self.model)

    def train_dataloader(self):
        data = jobs.data_of(self.global_rank, "promote")
        data[-2]["x"] *= (1, math.nan)[self.global_rank]
        return loader(data)

    def val_dataloader(self):
        return loader([batch | {"gain": 1e4} for batch in jobs.data_of(0)[: 1 + self.global_rank]])

    def validation_step(self, batch):
        assert self.model(batch).isfinite()

    def on_train_end(self):
        save(jobs.Ending.of(self.trainer.precision_plugin.guard, self.model), self.folder)


class Eventful(Task):
    """Its second epoch is what comes after the checkpoint."""

    def __init__(self, folder):
        super().__init__(eventful.new_model(), None)
        self.folder = folder

    def configure_optimizers(self):
        return eventful.poisoning(jobs.momentum(self.model))

    def train_dataloader(self):
        data = eventful.data_of(self.global_rank)
        return loader(data[eventful.SAVED :] if self.current_epoch else data[: eventful.SAVED])

    on_train_end = Faulty.on_train_end


def stop_and_resume(folder):
    for name, path in (("unbroken", None), ("resumed", folder / "saved/epoch=0.ckpt")):
        (folder / name).mkdir()
        task = Eventful(folder / name)
        plugin = SafeMixedPrecision("fp16", init_scale=eventful.INIT_SCALE)
        make_trainer(
            devices=2,
            strategy="ddp_spawn",
            precision=plugin,
            use_distributed_sampler=False,
            max_epochs=2,
            reload_dataloaders_every_n_epochs=1,
            default_root_dir=folder,
            enable_checkpointing=True,
            callbacks=L.pytorch.callbacks.ModelCheckpoint(
                folder / "saved", "{epoch}", save_top_k=-1
            ),
        ).fit(task, ckpt_path=path)
        save(jobs.Ending.of(plugin.guard, task.model), folder / name, "main")


class Overflowing(Faulty):
    def __init__(self, folder):
        super().__init__(folder)
        self.model.float()


def write_down(folder, incident):
    with (folder / f"heard-by-{dist.get_rank()}").open("a") as file:
        print(incident.action, file=file)


def observe_in_workers(folder):
    plugin = SafeMixedPrecision("fp16", init_scale=256, observe=True)
    plugin.on_incident(partial(write_down, folder))
    options = {"strategy": "ddp_spawn", "use_distributed_sampler": False, "limit_val_batches": 0}
    make_trainer(devices=2, precision=plugin, **options).fit(Overflowing(folder))
    plugin.guard.save_plan(folder)


def save(ending, folder, name=None):
    name = name or f"{dist.get_rank()}-of-{dist.get_world_size()}"
    torch.save(vars(ending), folder / f"{name}.pt")


def main(how, folder):
    if how == "resume":
        stop_and_resume(folder)
        return
    if how == "observe":
        observe_in_workers(folder)
        return
    if how == "torchrun":
        dist.init_process_group("gloo")
        save(jobs.train(jobs.closure, jobs.ddp, "promote", checkpoint_dir=folder), folder)
        dist.destroy_process_group()
        return
    task, plugin = Faulty(folder), SafeMixedPrecision("fp16", init_scale=4096)
    trainer = make_trainer(
        devices=2,
        strategy=how,
        precision=plugin,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        enable_checkpointing=True,
        callbacks=L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=1),
    )
    trainer.fit(task)
    trainer.validate(task, verbose=False)
    if trainer.is_global_zero:
        save(jobs.Ending.of(plugin.guard, task.model), folder, "main")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
