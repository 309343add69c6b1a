"""Snapshots and checkpoints of replicated and sharded state."""

import math
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel

from precision_plugin import Guard
from precision_plugin.base import nested
from precision_plugin.base.parallel import local
from precision_plugin.rollback import memory, shards
from precision_plugin.rollback.copies import HostCopy
from tests.helpers.jobs import data_of, ddp, fsdp, new_model, whole_weights

SETTINGS = {"dtype": "fp16", "init_scale": 256, "snapshot_every": 4}
DISK = {"checkpoint_dir": "good", "checkpoint_every": 4}


def hybrid(model):
    """Two replicas of one shard each."""
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mesh=mesh)


def start(wrap, **settings):
    model = new_model(batch_norm=True, dropout=0.1)
    model.register_parameter("odd", torch.nn.Parameter(torch.ones(1, 3), requires_grad=False))
    wrapped = wrap(model)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    return model, wrapped, optimizer, Guard(wrapped, optimizer, **SETTINGS, **settings)


def own_state(model, optimizer):
    both = [model.state_dict(), optimizer.state_dict()["state"]]
    return {path: local(tensor).clone() for path, tensor in nested.named(both)}


def _roll_back(wrap):
    model, wrapped, optimizer, guard = start(wrap)
    history = []
    for batch in data_of(dist.get_rank()):
        history.append(own_state(model, optimizer))
        guard.step(wrapped, batch)
    held = nested.tensors(guard._run.rollback.snapshots.good.copy.value["optimizers"])
    size = sum(tensor.nbytes for tensor in held if not tensor.is_meta and tensor.ndim == 2)
    if dist.get_rank() == 1:
        local(optimizer.state[model.hot.weight]["exp_avg"])[0] = math.inf
    guard._run.check_state()
    torch.testing.assert_close(own_state(model, optimizer), history[8], atol=0, rtol=0)
    return size


@pytest.mark.parametrize(("wrap", "total"), [(ddp, 2816 + 256), (fsdp, 2816)])
def test_a_rollback_is_exact_though_no_large_tensor_is_held_twice(pair, wrap, total):
    sizes = pair(_roll_back, wrap)
    assert sum(sizes) == total
    assert min(sizes) > total / 3


def _copy_one_tensor_under_two_paths():
    ranks, weight = start(ddp)[-1]._run.ranks, torch.arange(100.0)
    live = {"model": {"w": weight}, "registered": {"w": weight}}
    copy = HostCopy.take(live, ranks, memory.in_memory)
    return [copy.tensor(path).tolist() for path in ("model/w", "registered/w")]


def test_a_tensor_under_two_paths_comes_back_under_both(pair):
    assert list(pair(_copy_one_tensor_under_two_paths)) == [[list(range(100))] * 2] * 2


def _run(wrap, resume):
    model, wrapped, optimizer, guard = start(wrap, **DISK)
    first = guard.resume() if resume else 0
    weights = {}
    for step, batch in list(enumerate(data_of(dist.get_rank(), "promote")))[first:-1]:
        weights[step] = whole_weights(model)
        guard.step(wrapped, batch)
    guard.close()
    dist.barrier()
    return first, own_state(model, optimizer), weights


@pytest.mark.parametrize("wrap", [ddp, fsdp, hybrid])
def test_a_resumed_run_is_the_run_that_never_stopped(pair, wrap):
    unbroken = pair(_run, wrap, resume=False)
    for resumed, reference in zip(pair(_run, wrap, resume=True), unbroken, strict=True):
        assert resumed[0] == 8
        torch.testing.assert_close(resumed[1], reference[1], atol=0, rtol=0)


@pytest.mark.parametrize("wrap", [ddp, fsdp, hybrid])
def test_one_process_can_go_on_from_two(pair, wrap):
    weights = pair(_run, wrap, resume=False)[0][2]
    model, _, optimizer, guard = start(lambda model: model, **DISK)
    assert guard.resume() == 8
    torch.testing.assert_close(whole_weights(model), weights[8], atol=0, rtol=0, check_device=False)
    assert optimizer.state[model.hot.weight]["exp_avg"].shape == (16, 16)
    assert guard.step(model, data_of(0)[0]).applied


@pytest.mark.parametrize(("before", "after"), [(ddp, fsdp), (fsdp, ddp)])
def test_the_strategy_can_change(pair, before, after):
    then, now = pair(_run, before, resume=False)[0][2], pair(_run, after, resume=True)[0][2]
    torch.testing.assert_close(now[8], then[8], atol=0, rtol=0)
    torch.testing.assert_close(now[9]["head.weight"], then[9]["head.weight"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("harm", ["missing", "truncated"])
def test_one_bad_part_sends_both_ranks_to_the_older_checkpoint(pair, harm):
    pair(_run, fsdp, resume=False)
    part = Path("good/000002-step-8/rank-1")
    shutil.rmtree(part) if harm == "missing" else os.truncate(next(part.rglob("*.distcp")), 100)
    assert [each[0] for each in pair(_run, fsdp, resume=True)] == [4, 4]
    assert "000002-step-8 is passed over" in pair.logs[0]


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_the_metadata_of_shards_cannot_run_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(pickle.UnpicklingError, match="pathlib"):
        shards.read([tmp_path], {}, {})
    assert not Path("touched").exists()


def _with_an_ema_on_rank_0():
    model, wrapped, _, guard = start(ddp)
    for step, batch in enumerate(data_of(dist.get_rank())):
        if step == 6 and dist.get_rank() == 0:
            guard.register(ema=(ema := AveragedModel(model)))
        guard.step(wrapped, batch)
        if step >= 6 and dist.get_rank() == 0:
            ema.update_parameters(model)
    return guard.rollback(), int(ema.n_averaged) if dist.get_rank() == 0 else None


def test_an_object_that_one_rank_alone_registered_goes_back(pair):
    assert pair(_with_an_ema_on_rank_0) == ((8, 2), (8, None))


def _close_with_nan(wrap):
    model, wrapped, _, guard = start(wrap)
    for batch in data_of(dist.get_rank()):
        guard.step(wrapped, batch)
    local(model.hot.weight).data.fill_(math.nan)
    guard.close()
    return all(weight.isfinite().all() for weight in whole_weights(model).values())


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_close_leaves_finite_weights(pair, wrap):
    assert pair(_close_with_nan, wrap) == (True, True)
