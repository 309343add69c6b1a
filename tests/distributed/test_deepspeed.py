"""The real engine on two ranks, with the fault on one."""

import inspect
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import precision_plugin
from precision_plugin import SafeMixedPrecision, protect
from precision_plugin.base import nested
from tests.cases import rmsnorm_variance_overflow
from tests.helpers.engines import (
    BF16,
    FP16,
    OFFLOAD,
    assert_like_fp32,
    autocast,
    config_of,
    ending_of,
    feed,
    import_deepspeed,
    leaving_no_state,
    make_engine,
    momentum,
    poison,
    strategy_on_cpu,
    train,
    use_deepspeed,
    weights_of,
)
from tests.helpers.entry_points import (
    InOrder,
    Task,
    loader,
    make_trainer,
    training_arguments,
)
from tests.helpers.jobs import agreed, data_of, diagnosed_at_once, error_of, loss_of, new_model

FP32_ACCUMULATION = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
SET_UPS = {
    **{f"fp16 {stage}": config_of(stage, FP16, 3) for stage in range(4)},
    **{f"autocast fp16 {stage}": config_of(stage, autocast("float16"), 3) for stage in range(4)},
    **{f"fp16 offload {stage}": config_of(stage, FP16, 3, **OFFLOAD) for stage in (1, 2, 3)},
}
UNSCALED = {
    **{f"bf16 {stage}": config_of(stage, BF16, 3) for stage in range(4)},
    "bf16 1 in fp32": config_of(1, FP32_ACCUMULATION, 3),
    "bf16 2 unchecked": config_of(2, {"bf16": {"enabled": True, "check_grad_overflow": False}}, 3),
    "autocast bf16 0": config_of(0, autocast("bfloat16"), 3),
    "fp32 0": config_of(0, {}, 3),
    "fp32 2": config_of(2, {}, 3),
}
ALL = SET_UPS | UNSCALED


@pytest.mark.parametrize(
    ("fault", "action", "culprit"),
    [
        ("rescale", "rescale", None),
        ("promote", "promote", "hot"),
        ("backward", "promote", "gate"),
        ("skip", "skip", None),
    ],
)
@pytest.mark.parametrize("name", SET_UPS)
def test_both_ranks_end_alike_and_as_fp32_does(pair, name, fault, action, culprit):
    ending = agreed(pair(train, SET_UPS[name] | {"gradient_clipping": 1e4}, fault))
    assert set(ending.actions) == {action}
    assert culprit in ending.promoted if culprit else ending.promoted == []
    assert (ending.scale < 4096) == (fault == "rescale" and "autocast" in name)  # or hysteresis
    assert_like_fp32(ending, fault)


@pytest.mark.parametrize("name", UNSCALED)
def test_a_bad_batch_poisons_no_mode(pair, name):
    ending = agreed(pair(train, UNSCALED[name] | {"gradient_clipping": 100.0}, "skip"))
    assert ending.actions == ["skip"]
    assert_like_fp32(ending, "skip", 0.1)


@pytest.mark.parametrize(
    "name", [name for name in ALL if name != "fp16 0" and "autocast fp16" not in name]
)  # in those, stock is wrong
def test_a_healthy_run_is_bit_identical_to_stock(pair, name):
    config = ALL[name] | {"gradient_clipping": 0.5}
    ending, stock = agreed(pair(train, config)), pair(train, config, protected=False)[0]
    assert ending.actions == []
    torch.testing.assert_close(ending.weights, stock, atol=0, rtol=0)


def _through_overflows(config, protected):
    engine, scales, calls = make_engine(config), [], []
    engine.module.embed.register_forward_hook(lambda *_: calls.append(1))
    if protected:
        protect(engine)
    for batch in data_of(dist.get_rank()) * 2:
        feed(engine, [batch])
        scales.append(float(engine.optimizer.cur_scale))
    return weights_of(engine), scales, engine.skipped_steps, len(calls)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(
    "scaler",
    [
        {"initial_scale_power": 18, "loss_scale_window": 2},
        {"initial_scale_power": 17, "loss_scale_window": 3, "consecutive_hysteresis": True},
    ],
)
def test_overflows_move_the_scale_and_the_weights_as_in_stock(pair, stage, scaler):
    config = config_of(stage, {"fp16": {"enabled": True, **scaler}})
    ours, stock = (pair(_through_overflows, config, each)[0] for each in (True, False))
    assert 2 < stock[2] < 20
    torch.testing.assert_close(ours, stock, atol=0, rtol=0)


def _roll_back(config):
    engine, unbroken, data = make_engine(config), make_engine(config), data_of(dist.get_rank())
    guard = protect(engine, snapshot_every=2)
    feed(engine, data + data[:3])
    poison(engine)
    feed(engine, data[:3] + data[3:9])
    protect(unbroken)
    feed(unbroken, data[:6] + data[3:9])
    assert (engine.skipped_steps, engine.global_steps) == (1, 8)
    return ending_of(engine, guard), weights_of(unbroken)


@pytest.mark.parametrize("name", ALL)
def test_a_rollback_is_bit_exact(pair, name):
    (first, unbroken), (second, _) = pair(_roll_back, ALL[name])
    assert agreed([first, second]).actions == ["rollback"]
    assert "before step 2" in first.messages[0]
    torch.testing.assert_close(first.weights, unbroken, atol=0, rtol=0)


def _loss_outside(config, fault):
    engine = make_engine(config)
    guard = protect(engine, **diagnosed_at_once(fault))
    everywhere = {"outside": True, "steep": fault == "backward"}
    for batch in data_of(dist.get_rank(), fault, **everywhere) + data_of(0, **everywhere):
        engine.backward(loss_of(engine(batch | {"x": batch["x"].to(guard.dtype)}), batch))
        engine.step()
    return ending_of(engine, guard)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    ("fault", "mode", "action"),
    [
        ("promote", FP16, "promote"),
        ("backward", FP16, "promote"),
        ("skip", FP16, "skip"),
        ("diverge", BF16, "rollback"),
    ],
)
def test_with_the_loss_computed_outside_the_model(pair, stage, fault, mode, action):
    ending = agreed(pair(_loss_outside, config_of(stage, mode), fault))
    assert action in ending.actions
    assert ending.scale in (1, 4096)


class ToFloat(nn.Module):
    def forward(self, x):
        return x.float()


class Recomputed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return import_deepspeed().checkpointing.checkpoint(self.inner, x)


def _odd_model(config, kind, **settings):
    model = new_model()
    if kind == "float":
        model.drop = ToFloat()
    elif kind == "recomputed":
        model.hot = Recomputed(model.hot)
    keys, engine = list(model.state_dict()), make_engine(config, model)
    guard = protect(engine, **settings)
    feed(engine, data_of(dist.get_rank(), "promote"))
    assert list(engine.module.state_dict()) == keys
    ending = ending_of(engine, guard)
    ending.weights = {name.replace(".inner", ""): w for name, w in ending.weights.items()}
    return ending


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("float", {}),
        ("recomputed", {}),
        ("plain", {"exclude": ["hot", "norm"]}),
        ("plain", {"exclude": ""}),
    ],
)
def test_fp32_tensors_meet_half_weights(pair, stage, kind, settings):
    ending = agreed(pair(_odd_model, config_of(stage, FP16, 3), kind, **settings))
    assert set(ending.actions) == (set() if settings else {"promote"})
    assert_like_fp32(ending, "promote")


def _resume(config, own):
    settings = {"checkpoint_dir": "good", "checkpoint_every": 2} if own else {}
    data = data_of(dist.get_rank(), "promote")
    engine, resumed = make_engine(config), make_engine(config)
    first = protect(engine, **settings)
    feed(engine, data)
    engine.save_checkpoint("saved", client_state={"mine": 1})
    feed(engine, data[:6])
    first.close()
    dist.barrier()
    if own and dist.get_rank() == 0:
        shutil.rmtree(*Path("good").glob("*-step-6"))
    dist.barrier()
    second = protect(resumed, **settings)
    if own:
        assert second.resume() == 4
    else:
        assert resumed.load_checkpoint("saved")[1]["mine"] == 1
    assert "hot" in second.promoted
    feed(resumed, data[:6])
    torch.testing.assert_close(weights_of(resumed), weights_of(engine), atol=0, rtol=0)
    return second.loss_scale == first.loss_scale


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("stage", range(4))
def test_a_resumed_run_is_the_run_that_never_stopped(pair, stage, own):
    config = config_of(stage, FP16 | {"safe_precision": {"growth_interval": 5}}, 3)
    assert pair(_resume, config, own) == (True, True)


def _initialize(config):
    stock = import_deepspeed().initialize
    Path(f"{dist.get_rank()}.json").write_text(json.dumps(config))
    engine = make_engine(f"{dist.get_rank()}.json", None, precision_plugin.deepspeed.initialize)
    assert inspect.signature(precision_plugin.deepspeed.initialize) == inspect.signature(stock)
    feed(engine, data_of(0)[:1])
    return engine.guard.dtype, engine.module.head.weight.dtype, engine.guard.loss_scale


@pytest.mark.parametrize(
    ("mode", "dtype", "scale"),
    [
        ({"safe_precision": {"dtype": "BF16"}}, torch.bfloat16, 1),
        ({"safe_precision": {"dtype": "fp16", "init_scale": "1e2"}}, torch.half, 100),
        ({"safe_precision": {}, "fp16": {"enabled": True, "loss_scale": 8}}, torch.half, 8),
        ({"safe_precision": {"dtype": "probe"}, **FP16}, None, 1),
    ],
)
def test_initialize_writes_the_dtype_into_the_sections(pair, mode, dtype, scale):
    dtype = dtype or pair(precision_plugin.probe)[0].dtype
    assert pair(_initialize, config_of(2, mode))[0] == (dtype, dtype, scale)


def _refused(config, early):
    import_deepspeed()
    if early:
        return error_of(make_engine, config, None, precision_plugin.deepspeed.initialize)
    engine = make_engine(config)
    return error_of(lambda: (protect(engine), protect(engine)))


@pytest.mark.parametrize(
    ("mode", "early", "cause"),
    [
        (FP16 | {"safe_precision": {"dtype": "bf16"}}, True, 'dtype bf16, but "fp16" is enabled'),
        (FP16 | {"safe_precision": {"dtype": "bf16"}}, False, 'dtype bf16, but "fp16" is enabled'),
        (
            {"bf16": {"enabled": False}, "safe_precision": {"dtype": "bf16"}},
            True,
            '"enabled": false',
        ),
        (FP16 | {"safe_precision": {"dtype": "probe"}}, False, "deepspeed.initialize"),
        (FP16 | {"safe_precision": {"hael": False}}, False, "Did you mean 'heal'"),
        (FP16 | {"managed_gradient_accumulation": False}, False, "unmanaged accumulation"),
        (FP16, False, "already protected"),
    ],
)
def test_refusals(pair, mode, early, cause):
    assert cause in pair(_refused, config_of(2, mode), early)[0]


def _halved(data):
    return [batch | {"x": batch["x"].half()} for batch in data]


def _faulty_data():
    data = _halved(data_of(dist.get_rank(), "promote"))
    data[4]["x"] *= (1, math.nan)[dist.get_rank()]
    return data


@leaving_no_state()
def _through_lightning(config):
    model = new_model()
    strategy = strategy_on_cpu(config)
    options = {"use_distributed_sampler": False, "accumulate_grad_batches": 3}
    trainer = make_trainer(devices=2, strategy=strategy, precision=SafeMixedPrecision(), **options)
    trainer.fit(Task(model, momentum(model)), loader(_faulty_data()))
    return ending_of(strategy.model, trainer.precision_plugin.guard)


@leaving_no_state()
def _through_accelerate(config):
    from accelerate import Accelerator

    plugin = use_deepspeed(config)
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=3)
    guard, model = protect(accelerator), new_model()
    engine, _ = accelerator.prepare(model, momentum(model))
    for batch in _faulty_data():
        with accelerator.accumulate(engine):
            accelerator.backward(engine(batch))
    return ending_of(engine, guard)


@leaving_no_state()
def _through_trainer(config):
    use_deepspeed(config)
    arguments = training_arguments(
        fp16=True,
        deepspeed=config,
        gradient_accumulation_steps=3,
        per_device_train_batch_size=1,
    )
    trainer = InOrder(new_model(), arguments, train_dataset=_faulty_data())
    guard = protect(trainer)
    trainer.train()
    return ending_of(trainer.model_wrapped, guard)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("through", [_through_lightning, _through_accelerate, _through_trainer])
def test_the_block_acts_through_each_framework(pair, through, stage):
    block = {"safe_precision": {"dtype": "fp16", "init_scale": 128}, "fp16": {"enabled": True}}
    config = config_of(stage, block, 3)
    if through is _through_lightning:
        del config["gradient_accumulation_steps"]
    ending = agreed(pair(through, config))
    assert (set(ending.actions), ending.scale) == ({"skip", "promote"}, 128)
    assert any(name.endswith("hot") for name in ending.promoted)


@pytest.mark.parametrize("through", [_through_lightning, _through_accelerate, _through_trainer])
def test_the_block_can_ask_each_framework_to_be_only_observed(pair, through):
    fp16 = {"enabled": True, "initial_scale_power": 7, "hysteresis": 1}
    config = config_of(2, {"safe_precision": {"observe": True}, "fp16": fp16}, 3)
    if through is _through_lightning:
        del config["gradient_accumulation_steps"]
    ending = agreed(pair(through, config))
    # DeepSpeed's own scaler has taken each of the two faults for an overflow.
    assert (set(ending.actions), ending.promoted, ending.scale) == ({"skip", "promote"}, [], 32)


def _silent_fault(config):
    model = rmsnorm_variance_overflow.build()
    engine = make_engine(config, model)
    guard = protect(engine)
    for batch in rmsnorm_variance_overflow.batches()[dist.get_rank() : 4 : 2]:
        engine.backward(engine(nested.map_tensors(torch.Tensor.half, batch)))
        engine.step()
    return ending_of(engine, guard)


@pytest.mark.parametrize("stage", range(4))
def test_the_audit_finds_a_silent_fault_among_half_weights(pair, stage):
    ending = agreed(pair(_silent_fault, config_of(stage, FP16)))
    assert rmsnorm_variance_overflow.CULPRIT in ending.promoted
    assert "skip" not in ending.actions
