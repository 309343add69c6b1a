"""A `training_step` that takes `dataloader_iter`."""

import pytest
import torch

from precision_plugin import SafeMixedPrecision, is_replaying
from tests.helpers.entry_points import Task, fp16, loader, make_trainer, promoted
from tests.helpers.kit import LOUD, actions, adam, assert_same, batches, build, to_device

pytestmark = pytest.mark.filterwarnings("ignore:.*dataloader_iter")


class Noisy(torch.utils.data.Dataset):
    """Draws from the generator that dropout uses."""

    def __init__(self, data):
        self.data, self.fetched = data, 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.fetched += 1
        x, y = self.data[index].values()
        return {"x": x.cpu() + 0.01 * torch.randn(x.shape), "y": y.cpu()}


class Drawing(Task):
    """Takes up to two batches a step, and edits them."""

    def __init__(self, model, automatic):
        super().__init__(model, adam(model))
        self.automatic_optimization, self.seen = automatic, []

    def training_step(self, dataloader_iter):
        loss = 0
        for _, (batch, index, _) in zip(range(2), dataloader_iter, strict=False):
            batch["x"].mul_(2)
            loss = loss + self.model(to_device(batch))
            if not is_replaying():
                self.seen.append((index, dataloader_iter.done, dataloader_iter.fetched))
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()
        return None


def fit(precision, automatic, gain=1.0, bad=()):
    task, data = Drawing(build(gain=gain, dropout=0.2), automatic), Noisy(batches(7, bad))
    make_trainer(precision=precision).fit(task, loader(data))
    assert data.fetched == 7
    return task


each_way = pytest.mark.parametrize("automatic", [True, False])


@each_way
def test_a_healthy_run_is_stocks_and_says_once_what_is_missing(automatic, caplog):
    task, stock = fit(SafeMixedPrecision("bf16"), automatic), fit("bf16-mixed", automatic)
    assert_same(task, stock)
    assert task.seen == stock.seen
    assert caplog.text.count("the batch is not saved") == 1


@each_way
def test_a_healed_run_is_one_that_began_healed(automatic):
    task = fit(plugin := fp16(), automatic, LOUD)
    assert promoted(plugin.guard) == ["hot"]
    assert_same(task, fit(fp16(exclude="hot"), automatic, LOUD))


@each_way
def test_a_bad_batch_is_skipped(automatic):
    task = fit(plugin := fp16(), automatic, bad=[3])
    assert actions(plugin.guard) == ["skip"]
    assert all(weight.isfinite().all() for weight in task.parameters())
