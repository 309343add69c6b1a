"""The loop of `loops.py` in bf16 under each framework, with and without protection."""

import os
import tempfile
from itertools import cycle
from queue import Queue
from threading import Thread
from typing import Any

import torch
from loops import MAX_NORM, adamw
from models import Workload
from timing import DEVICE, GPU, Steps
from torch import Tensor, nn

import precision_plugin


def lightning(work: Workload, protected: bool, accumulate: int = 1, check: str = "call") -> Steps:
    """`fit` keeps control, so it runs in a thread that waits for its turn before each step."""
    import lightning as L

    turn, done = Queue[None](), Queue[None]()

    class Task(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model()

        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(self)

        def on_train_batch_start(self, _: Tensor, index: int) -> None:
            if index % accumulate == 0:
                done.put(None)
                turn.get()

    class StockTask(Task):
        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            """Lightning's own refuses a fused optimizer."""
            nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM)

    trainer = L.Trainer(
        accelerator=DEVICE,
        devices=1,
        precision=precision_plugin.SafeMixedPrecision("bf16", check=check)
        if protected
        else "bf16-mixed",
        gradient_clip_val=MAX_NORM,
        accumulate_grad_batches=accumulate,
        max_epochs=1,
        default_root_dir=tempfile.mkdtemp(),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    task = Task() if protected else StockTask()
    Thread(target=trainer.fit, args=(task, cycle(work.batches)), daemon=True).start()
    done.get(timeout=120)

    def step(_: object) -> None:
        turn.put(None)
        done.get(timeout=120)

    return map(step, cycle([None]))


def accelerate(work: Workload, protected: bool) -> Steps:
    from accelerate import Accelerator

    accelerator, model = Accelerator(mixed_precision="bf16"), work.model()
    if protected:
        precision_plugin.protect(accelerator)
    model, optimizer = accelerator.prepare(model, adamw(model))

    def step(batch: Tensor) -> None:
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    return map(step, cycle(work.batches))


def deepspeed(work: Workload, protected: bool) -> Steps:
    """ZeRO 2 on one rank."""
    import deepspeed

    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler
        deepspeed.init_distributed("nccl" if GPU else "gloo", auto_mpi_discovery=False)
    model = work.model()
    config = {
        "train_micro_batch_size_per_gpu": work.batches.shape[1],
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]
    if protected:
        precision_plugin.protect(engine)

    def step(batch: Tensor) -> None:
        engine.backward(engine(batch))
        engine.step()

    return map(step, cycle(work.batches))


FRAMEWORKS = {"lightning": lightning, "accelerate": accelerate, "deepspeed": deepspeed}
