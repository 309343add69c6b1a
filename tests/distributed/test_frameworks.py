"""DDP and FSDP2 as Accelerate, the Trainer and Fabric set them up."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from precision_plugin import protect
from precision_plugin.base.parallel import is_sharded
from tests.helpers import jobs
from tests.helpers.entry_points import make_accelerator, make_hf_trainer, reset_accelerate
from tests.helpers.framework_jobs import (
    accelerate,
    fabric,
    hf_trainer,
    lightning,
    shard_with,
    train,
)
from tests.helpers.jobs import Ending, agreed, assert_like_fp32, ddp, fsdp
from tests.helpers.kit import LOUD, batches, build, sgd

SET_UPS = [
    (accelerate, ddp),
    (hf_trainer, ddp),
    *((f, fsdp) for f in (accelerate, hf_trainer, fabric)),
]

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch cannot reset FSDP after an exception"
)


@pytest.mark.parametrize("fault", ["rescale", "promote", "skip", "rollback"])
@pytest.mark.parametrize(("loop", "wrap"), SET_UPS)
def test_a_fault_on_one_rank_gives_one_verdict(pair, loop, wrap, fault):
    ending = agreed(pair(train, loop, wrap, fault, 3))
    assert set(ending.actions) == {fault}
    if fault == "promote":
        assert ending.promoted[0] == "hot"
    if fault != "rollback":
        assert_like_fp32(ending, fault, 3)


class Norm(jobs.Gate):
    def forward(self, x, batch):
        return x * (x * x).mean(-1, keepdim=True).rsqrt().detach()


def _silent_fault(loop, wrap):
    model = build(jobs.Model, gain=30)
    model.gate = Norm()
    data = jobs.data_of(dist.get_rank(), gain=100 if dist.get_rank() else 1)[:2]
    settings = {"dtype": "fp16", "init_scale": 256, "clip": None}
    ending = Ending.of(loop(model, wrap, jobs.momentum, data, 1, settings), model)
    reset_accelerate()
    return ending


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("loop", [accelerate, hf_trainer, fabric, jobs.automatic])
def test_the_audit_finds_a_silent_fault_on_one_rank(pair, loop, wrap):
    assert "gate" in agreed(pair(_silent_fault, loop, wrap)).promoted


@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("loop", [accelerate, hf_trainer, fabric, lightning])
def test_a_resumed_run_is_the_run_that_never_stopped(pair, loop, wrap):
    unbroken, resumed = (
        agreed(pair(train, loop, wrap, "promote", resume=resume)) for resume in (False, True)
    )
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
    assert resumed.promoted == unbroken.promoted != []


def _compensated(loop, resume):
    model = jobs.new_model().bfloat16()
    settings = {"dtype": "bf16", "master_weights": "compensated", "clip": None, "resume": resume}
    make_optimizer = lambda model: torch.optim.AdamW(model.parameters(), 1e-3)  # noqa: E731
    guard = loop(model, fsdp, make_optimizer, jobs.data_of(dist.get_rank()), 1, settings)
    reset_accelerate()
    return Ending.of(guard, model)


@pytest.mark.parametrize("loop", [accelerate, hf_trainer, fabric, lightning])
def test_sharded_checkpoints_carry_the_compensation(pair, loop):
    unbroken, resumed = (agreed(pair(_compensated, loop, resume)) for resume in (False, True))
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)
    assert {each.dtype for each in resumed.weights.values()} == {torch.bfloat16}


class LargestFp32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if getattr(result, "dtype", None) == torch.float32 and not result.is_meta:
            own = result.to_local() if is_sharded(result) else result
            self.size = max(self.size, own.numel())
        return result


def _prepare_half_model(only_rank_0_loads):
    accelerator, model = make_accelerator(), jobs.new_model().bfloat16()
    expected = jobs.whole_weights(model)
    shard_with(accelerator, "fp16", cpu_ram_efficient_loading=only_rank_0_loads)
    guard, optimizer = protect(accelerator, dtype="bf16"), jobs.momentum(model)
    with LargestFp32() as largest:
        model, optimizer = accelerator.prepare(model, optimizer)
    before = jobs.whole_weights(model)
    torch.testing.assert_close(before, {k: v.float() for k, v in expected.items()}, atol=0, rtol=0)
    gathered = []
    model.hot.register_forward_pre_hook(lambda module, _: gathered.append(module.weight.dtype))
    accelerator.backward(model(jobs.data_of(dist.get_rank())[0]))
    optimizer.step()
    moved = [not torch.equal(now, before[name]) for name, now in jobs.whole_weights(model).items()]
    guard.close()
    reset_accelerate()
    return largest.size, gathered[-1], all(moved)


@pytest.mark.parametrize("only_rank_0_loads", [False, True])
def test_a_rank_upcasts_only_its_shards_and_gathers_in_the_guards_dtype(pair, only_rank_0_loads):
    assert pair(_prepare_half_model, only_rank_0_loads) == ((16 * 8, torch.bfloat16, True),) * 2


def _export_between_steps(wrap):
    accelerator, model = make_accelerator(), jobs.new_model().half()
    if wrap is fsdp:
        shard_with(accelerator, "fp16", state_dict_type="FULL_STATE_DICT")
    guard = protect(accelerator, dtype="fp16", init_scale=16)
    wrapped, optimizer = accelerator.prepare(model, jobs.momentum(model))
    for batch in jobs.data_of(dist.get_rank())[:2]:
        accelerator.save_model(wrapped, "final")
        accelerator.backward(wrapped(batch))
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    saved = {each.dtype for each in load_file("final/model.safetensors").values()}
    ending = Ending.of(guard, model)
    reset_accelerate()
    return ending, saved


@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_an_export_in_the_loaded_dtype_leaves_the_ranks_in_step(pair, wrap):
    endings, saved = zip(*pair(_export_between_steps, wrap), strict=True)
    assert {each.dtype for each in agreed(endings).weights.values()} == {torch.float32}
    assert saved == ({torch.float16},) * 2


def _protect_after_training():
    model, data = build(), batches(2)
    trainer = make_hf_trainer(model, sgd(model), data, bf16=True)
    trainer.train()
    data[1]["x"] *= LOUD if dist.get_rank() else 1
    guard = protect(trainer, dtype="fp16", init_scale=16)
    trainer.train()
    ending = Ending.of(guard, model)
    reset_accelerate()
    return ending


def test_a_trainer_that_is_already_in_ddp_is_taken_over(pair):
    assert set(agreed(pair(_protect_after_training)).actions) == {"promote"}
