import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

from precision_plugin import Guard
from tests.helpers.entry_points import make_trainer
from tests.helpers.kit import DEVICE, adam
from tests.helpers.libraries import SCALING, assert_as_stock, half_dtypes
from tests.helpers.programs import DTYPES

CONVOLUTIONS = {"gcn": gnn.GCNConv, "attention": gnn.GATConv, "sage": gnn.SAGEConv}

pytestmark = [half_dtypes, pytest.mark.parametrize("convolution", CONVOLUTIONS)]


def graphs():
    def graph():
        x = torch.randn(10, 4)
        return Data(x, torch.randint(10, (2, 30)), y=3 + x[:, :1].mean(0, keepdim=True))

    return DataLoader([graph() for _ in range(96)], batch_size=4, shuffle=True)


class Regressor(L.LightningModule):
    def __init__(self, convolution):
        super().__init__()
        self.first, self.second = CONVOLUTIONS[convolution](4, 8), CONVOLUTIONS[convolution](8, 8)
        self.norm, self.head = gnn.BatchNorm(8), nn.Linear(8, 1)

    def forward(self, batch):
        """It writes to its batch, as graph models often do."""
        batch.y = batch.y - 3
        batch.x = F.dropout(self.norm(self.first(batch.x, batch.edge_index)).relu(), 0.1)
        pooled = gnn.global_mean_pool(self.second(batch.x, batch.edge_index), batch.batch)
        return F.mse_loss(self.head(pooled), batch.y)

    def training_step(self, batch):
        loss = self(batch)
        self.log("loss", loss, on_epoch=True, batch_size=batch.num_graphs)
        return loss

    def configure_optimizers(self):
        return adam(self)


def test_under_lightning(dtype, convolution):
    def run(fit):
        model = Regressor(convolution)
        fit.count_calls(model.head)
        trainer = make_trainer(plugins=[fit.plugin()], gradient_clip_val=0.5)
        trainer.fit(model, graphs())
        return fit.of_lightning(trainer)

    assert_as_stock(run, dtype)


def test_in_a_plain_loop(dtype, convolution):
    def run(fit):
        model = Regressor(convolution).to(DEVICE)
        fit.count_calls(model.head)
        optimizer, scaler = adam(model), fit.scaler or torch.amp.GradScaler(enabled=False)
        if fit.protected:
            fit.guard = Guard(model, optimizer, dtype=dtype, **SCALING)
        for batch in graphs():
            if fit.protected:
                fit.guard.step(model, batch.to(DEVICE))
                continue
            with torch.autocast(DEVICE, DTYPES[dtype]):
                loss = model(batch.to(DEVICE))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return fit.ending(model, optimizer)

    assert_as_stock(run, dtype)
