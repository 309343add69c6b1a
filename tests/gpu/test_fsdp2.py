"""FSDP2 on one GPU, as Accelerate and the Trainer set it up from their own options."""

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from precision_plugin import Guard, protect
from tests.helpers.entry_points import reset_accelerate, training_arguments
from tests.helpers.hub import tiny_llama
from tests.helpers.kit import actions, adam, batches, build, output_dtypes
from tests.helpers.pair import environment

ROWS = [dict.fromkeys(["input_ids", "labels"], torch.arange(8) + row) for row in range(6)]


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    """One rank has nobody to talk to, so a process group that does nothing will serve."""
    alone = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "ACCELERATE_USE_FSDP": "true"}
    for name, value in (environment(rank=0) | alone).items():
        if name != "CUDA_VISIBLE_DEVICES":
            monkeypatch.setenv(name, value)
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    reset_accelerate()
    yield
    reset_accelerate()
    dist.destroy_process_group()


def by_accelerate(model, offload, **settings):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_offload=offload
    )
    accelerator = Accelerator(mixed_precision=settings["dtype"], fsdp_plugin=plugin)
    guard = protect(accelerator, **settings)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4))
    for row in ROWS[:3]:
        accelerator.backward(model(**{name: ids[None].cuda() for name, ids in row.items()}).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return guard


def by_trainer(model, offload, **settings):
    options = {settings["dtype"]: True, "per_device_train_batch_size": 2, "max_grad_norm": 1}
    config = {"version": 2, "cpu_offload": offload}
    arguments = training_arguments(fsdp=True, fsdp_config=config, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
    guard = protect(trainer, **settings)
    trainer.train()
    return guard


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("train", [by_accelerate, by_trainer])
def test_a_value_beyond_fp16_crosses_from_one_sharded_module_to_the_next(train, offload):
    model = tiny_llama(overflows=True)
    guard = train(model, offload, dtype="fp16", init_scale=16)
    assert "model.layers.0.mlp.down_proj" in guard.promoted
    assert "skip" not in actions(guard)
    assert {p.device.type for p in model.parameters()} == {"cpu" if offload else "cuda"}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(("how", "dtype"), [(True, torch.float32), ("compensated", torch.bfloat16)])
def test_a_bf16_model_trains_whole_subtrees_in_fp32(how, dtype, offload):
    model = tiny_llama().bfloat16()
    before = model.lm_head.weight.detach().clone()
    guard = by_accelerate(model, offload, dtype="bf16", master_weights=how, exclude=["model"])
    assert "skip" not in actions(guard)
    assert {p.dtype for p in model.parameters()} == {dtype}
    assert not torch.equal(model.lm_head.weight.to_local().cpu().float(), before.float())


def test_a_model_whose_shards_are_on_the_cpu_computes_in_half_on_the_gpu():
    model = build()
    dtypes = output_dtypes(fully_shard(model, offload_policy=CPUOffloadPolicy()))
    guard = Guard(model, adam(model), dtype="bf16", max_grad_norm=0.1)
    assert [guard.step(model, each).applied for each in batches(3, bad=[1])] == [True, False, True]
    assert dtypes["hot"] == torch.bfloat16
