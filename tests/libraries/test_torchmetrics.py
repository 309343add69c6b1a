import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics as tm

from tests.helpers.entry_points import loader, make_trainer
from tests.helpers.kit import Predictor, adam, batches
from tests.helpers.libraries import assert_as_stock, half_dtypes


class Classifier(L.LightningModule):
    """Its metrics are called, updated, logged as objects, grouped, wrapped and kept in lists."""

    def __init__(self):
        super().__init__()
        self.net = Predictor(dropout=0.1, batch_norm=True)
        classes = {"task": "multiclass", "num_classes": 2}
        self.accuracy = tm.Accuracy(**classes)
        self.grouped = tm.MetricCollection([tm.Precision(**classes), tm.Recall(**classes)])
        self.ranking = tm.AUROC(**classes)
        self.recent_loss = tm.wrappers.Running(tm.MeanMetric(), window=3)
        self.confusion = tm.ConfusionMatrix(**classes)
        self.validation = tm.F1Score(**classes)

    def training_step(self, batch):
        logits, labels = self.net(batch["x"]), batch["y"].argmax(1)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict(self.grouped(logits, labels), on_epoch=True, batch_size=len(labels))
        self.ranking.update(logits.detach().float(), labels)
        self.log("auroc", self.ranking, on_step=False, on_epoch=True)
        self.recent_loss.update(loss.detach())
        self.confusion.update(logits, labels)
        return loss

    def validation_step(self, batch):
        self.validation.update(self.net(batch["x"]), batch["y"].argmax(1))
        self.log("f1", self.validation)

    def configure_optimizers(self):
        return adam(self)


@half_dtypes
def test_metrics_in_a_lightning_module(dtype):
    def run(fit):
        task = Classifier()
        fit.count_calls(task.net.head)
        trainer = make_trainer(plugins=[fit.plugin()], max_epochs=2)
        trainer.fit(task, loader(batches(12)), loader(batches(2)))
        unlogged = {"confusion": task.confusion.compute(), "loss": task.recent_loss.compute()}
        return fit.of_lightning(trainer) | unlogged

    stock = assert_as_stock(run, dtype)
    assert torch.sum(stock["confusion"]) == 2 * 12 * 16
