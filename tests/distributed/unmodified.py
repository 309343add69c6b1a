"""A script that has never heard of this library: `unmodified.py FRAMEWORK FOLDER [--protect]`.

Rank 1 meets an overflow and a bad batch. Each rank saves its weights and the dtypes that it saw.
"""

import math
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from transformers import Trainer, TrainingArguments


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.hot, self.norm, self.head = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        self.hot.weight.data *= 100
        self.dtypes = {}

    def forward(self, x, labels):
        hot = self.hot(x)
        norm = self.norm(hot)
        head = self.head(norm)
        self.dtypes = {"hot": str(hot.dtype), "norm": str(norm.dtype), "head": str(head.dtype)}
        return {"loss": nn.functional.mse_loss(head.float(), labels)}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        torch.manual_seed(dist.get_rank())
        data = [{"x": x.clone(), "labels": x} for x in torch.randn(8, 16, 4)]
        if dist.get_rank() == 1:
            data[2]["x"] *= 1e4
            data[4]["x"] *= math.nan
        return torch.utils.data.DataLoader(data, batch_size=None)


def main(framework, folder, *flags):
    model = Model()
    if framework == "lightning":
        quiet = {"logger": False, "enable_checkpointing": False, "use_distributed_sampler": False}
        L.Trainer(accelerator="cpu", devices=2, precision="16-mixed", max_epochs=1, **quiet).fit(
            model
        )
    elif framework == "trainer":
        arguments = TrainingArguments(folder, use_cpu=True, num_train_epochs=1, save_steps=3)
        trainer = Trainer(model, arguments, train_dataset=[])
        trainer.get_train_dataloader = model.train_dataloader
        trainer.train()
    else:
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        if "--protect" in flags:
            __import__("precision_plugin").protect(accelerator)
        wrapped, optimizer = accelerator.prepare(model, model.configure_optimizers())
        for batch in model.train_dataloader():
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        if accelerator.is_main_process:
            accelerator.save_state(f"{folder}/state")
    name = f"{dist.get_rank()}-of-{dist.get_world_size()}.pt"
    torch.save((model.state_dict(), model.dtypes), Path(folder, name))
    dist.destroy_process_group()  # or gloo's threads may outlive the interpreter, and abort


if __name__ == "__main__":
    main(*sys.argv[1:])
