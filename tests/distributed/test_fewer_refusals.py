"""A run that one rank makes by itself, and an optimizer that no snapshot can hold."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from precision_plugin import Guard
from tests.helpers import jobs
from tests.helpers.entry_points import Task, fp16, loader, make_trainer, promoted
from tests.helpers.kit import LOUD, actions, adam, batches, build, train_stock


class Tested(Task):
    __test__ = False
    test_step = Task.training_step


def _rank_0_goes_on(same_plugin):
    task, plugin = Tested(model := build(gain=LOUD), adam(model)), fp16()
    make_trainer(precision=plugin, devices=2, strategy="ddp").fit(task, loader(batches(4)))
    if dist.get_rank() == 0:
        plugin = plugin if same_plugin else fp16()
        make_trainer(precision=plugin).test(task, loader(batches(2)), verbose=False)
        make_trainer(precision=plugin).fit(task, loader(batches(3, bad=[1])))
    dist.barrier()
    return promoted(plugin.guard), actions(plugin.guard)[-1]


@pytest.mark.parametrize("same_plugin", [False, True])
def test_rank_0_tests_and_fits_by_itself_after_ddp(pair, same_plugin):
    assert pair(_rank_0_goes_on, same_plugin) == ((["hot"], "skip"), (["hot"], "promote"))


def _fabric_on_rank_1():
    plugin = fp16()
    if dist.get_rank() == 1:
        fabric = L.Fabric(accelerator="cpu", devices=1, precision=plugin)
        model, optimizer = fabric.setup(model := build(gain=LOUD).half(), adam(model))
        fabric.backward(model(batches(1)[0]))
        optimizer.step()
    dist.barrier()
    return dist.get_rank() == 1 and plugin.guard.promoted


def test_one_rank_has_a_fabric_of_its_own(pair):
    assert pair(_fabric_on_rank_1) == (False, ["hot"])


def _sharded_optimizer(protected, gain=1.0, bad=()):
    model = jobs.ddp(build(gain=gain))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    data = batches(12, bad)[dist.get_rank() :: 2]
    if not protected:
        return train_stock(model, optimizer, data, torch.float16).state_dict(), []
    guard = Guard(model, optimizer, dtype="fp16", init_scale=256)
    for batch in data:
        guard.step(model, batch)
    guard.close()
    return model.state_dict(), actions(guard)


def test_a_sharded_optimizer_has_all_but_rollback(pair):
    stock, ours = (pair(_sharded_optimizer, protected) for protected in (False, True))
    assert pair.logs[0].count("Rollback is off") == 1
    for (weights, _), (expected, _) in zip(ours, stock, strict=True):
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert [done for _, done in pair(_sharded_optimizer, True, LOUD, [5])] == [
        ["promote", "skip"]
    ] * 2
