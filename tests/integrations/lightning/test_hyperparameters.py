"""A checkpoint opens with `weights_only=True`, though the plugin is among the hyperparameters."""

import lightning as L
import pytest
import torch

from precision_plugin import SafeMixedPrecision
from tests.helpers.entry_points import loader, make_trainer
from tests.helpers.kit import adam, batches, build


class Forecaster(L.LightningModule):
    def __init__(self, trainer_options):
        super().__init__()
        self.save_hyperparameters()
        self.model = build()

    def training_step(self, batch):
        return self.model(batch)

    def configure_optimizers(self):
        return adam(self)


class Series(L.LightningDataModule):
    def __init__(self, trainer_options):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(batches(2))


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize(
    ("options", "saved"),
    [
        (lambda plugin: {"precision": plugin}, {"precision": "bf16-mixed"}),
        (lambda plugin: {"plugins": plugin}, {"plugins": None}),
        (lambda plugin: {"plugins": [plugin]}, {"plugins": []}),
    ],
)
def test_what_is_saved_is_what_a_stock_trainer_takes(options, saved, weights_only):
    given = options(SafeMixedPrecision("bf16"))
    callback = L.pytorch.callbacks.ModelCheckpoint(".", "during", save_weights_only=weights_only)
    trainer = make_trainer(**given, enable_checkpointing=True, callbacks=[callback])
    trainer.fit(model := Forecaster(given), Series(given))
    trainer.save_checkpoint("after.ckpt", weights_only=weights_only)
    for path in ("during.ckpt", "after.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            assert checkpoint[key] == {"trainer_options": saved}
    assert model.hparams.trainer_options != saved
