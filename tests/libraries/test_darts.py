"""darts makes the Trainer itself, from `pytorch_lightning`, and another one to predict with."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from darts import TimeSeries, models
from darts.utils.likelihood_models.torch import GaussianLikelihood
from torchmetrics import MeanAbsoluteError

from tests.helpers.kit import DEVICE
from tests.helpers.libraries import assert_as_stock, half_dtypes

SERIES = TimeSeries.from_values(np.sin(np.arange(110, dtype=np.float32) / 3))
CHUNKS = {"input_chunk_length": 12, "output_chunk_length": 3}
MODELS = {
    "n-beats": (models.NBEATSModel, {"num_stacks": 2, "num_layers": 2, "layer_widths": 8}),
    "tcn": (models.TCNModel, {"weight_norm": True, "dropout": 0.1}),
    "tide": (models.TiDEModel, {"hidden_size": 8, "likelihood": GaussianLikelihood()}),
}


@half_dtypes
@pytest.mark.parametrize("name", MODELS)
def test_a_fit_and_its_forecast(dtype, name):
    def run(fit):
        class CountCalls(pl.Callback):
            def on_fit_start(self, trainer, module):
                fit.count_calls(module)

        # darts always sets `precision=`, which stock takes no plugin in, so give it a Trainer.
        options = {"accelerator": DEVICE, "devices": 1, "callbacks": [CountCalls()]}
        options |= {"enable_progress_bar": False, "enable_model_summary": False}
        options |= {"max_epochs": 2, "logger": False, "enable_checkpointing": False}
        stock = None if fit.protected else pl.Trainer(plugins=[fit.plugin(pl)], **options)
        if fit.protected:
            options["precision"] = fit.plugin()
        cls, sizes = MODELS[name]
        model = cls(
            **CHUNKS,
            **sizes,
            n_epochs=2,
            batch_size=8,
            random_state=0,
            torch_metrics=MeanAbsoluteError(),
            lr_scheduler_cls=torch.optim.lr_scheduler.ExponentialLR,
            lr_scheduler_kwargs={"gamma": 0.5},
            pl_trainer_kwargs=options,
        )
        model.fit(SERIES, val_series=SERIES[-30:], trainer=stock)
        ending = fit.of_lightning(model.trainer)
        return ending | {"forecast": model.predict(6, trainer=stock).values()}

    assert_as_stock(run, dtype)
