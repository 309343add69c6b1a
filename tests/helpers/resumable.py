"""A run with a scheduler, an EMA and a folder of checkpoints."""

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel

from precision_plugin import Guard
from tests.helpers.kit import LOUD, adam, batches, build

EVERY_4 = {"dtype": "fp16", "init_scale": 256, "snapshot_every": 4, "checkpoint_every": 4}


class Run:
    def __init__(self, folder="good", **settings):
        self.model = build(gain=LOUD, batch_norm=True, dropout=0.1)
        self.optimizer, self.ema = adam(self.model), AveragedModel(self.model)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda s: np.cos(s / 40))
        self.guard = Guard(
            self.model, self.optimizer, self.scheduler, checkpoint_dir=folder, **EVERY_4 | settings
        )
        self.guard.register(ema=self.ema)

    def train(self, until):
        for batch in batches(until)[self.guard.state_dict()["step"] :]:
            self.guard.step(lambda b: self.model(b) * np.random.uniform(1, 2), batch)
            self.ema.update_parameters(self.model)
        self.guard._run.rollback.store.wait()
        return self
