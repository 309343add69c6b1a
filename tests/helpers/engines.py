"""What a rank runs under the real DeepSpeed engine."""

import math
import os
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist

from precision_plugin import protect
from tests.helpers.entry_points import reset_accelerate
from tests.helpers.jobs import FAULTY, Ending, data_of, diagnosed_at_once, new_model, train_alone
from tests.helpers.kit import actions


def import_deepspeed():
    """It refuses fp16 on most CPUs, though the arithmetic is real, and would compile an op.

    ZeRO 3 also records tensors on streams, which a CPU does not have.
    """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    if deepspeed.get_accelerator().device_name() == "cpu":
        torch.Tensor.record_stream = lambda *_: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 12}}
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def autocast(dtype):
    return {
        "torch_autocast": {"enabled": True, "dtype": dtype},
        "safe_precision": {"init_scale": 4096},
    }


def config_of(stage, mode, accumulate=1, **zero):
    sizes = {"reduce_bucket_size": 500, "stage3_param_persistence_threshold": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **zero},
        **mode,
    }


def momentum(model):
    """In two groups, as with weight decay."""
    groups = [[p for p in model.parameters() if p.ndim == rank] for rank in (1, 2)]
    return torch.optim.SGD([{"params": group} for group in groups], 0.01, momentum=0.9)


def make_engine(config, model=None, initialize=None):
    model = new_model() if model is None else model
    initialize = initialize or import_deepspeed().initialize
    return initialize(model=model, optimizer=momentum(model), config=config)[0]


def weights_of(engine):
    with import_deepspeed().zero.GatheredParameters(list(engine.module.parameters())):
        return {name: p.detach().float().clone() for name, p in engine.module.named_parameters()}


def poison(engine):
    if dist.get_rank() == 1:
        weight = engine.module.hot.weight
        getattr(weight, "ds_tensor", weight).data.view(-1)[0] = math.nan


def feed(engine, data):
    dtype = engine.module.head.weight.dtype
    for batch in data:
        engine.backward(engine(batch | {"x": batch["x"].to(dtype)}))
        engine.step()


def ending_of(engine, guard):
    messages = [incident.message for incident in guard.incidents]
    return Ending(weights_of(engine), guard.promoted, actions(guard), guard.loss_scale, messages)


def train(config, fault=None, protected=True, **settings):
    engine, data = make_engine(config), data_of(dist.get_rank(), fault)
    guard = protect(engine, **diagnosed_at_once(fault) | settings) if protected else None
    feed(engine, data[:FAULTY])
    if fault == "rollback":
        poison(engine)
    feed(engine, data[FAULTY:])
    return ending_of(engine, guard) if guard else weights_of(engine)


def assert_like_fp32(ending, fault, tolerance=0.01):
    torch.testing.assert_close(ending.weights, train_alone(fault, 3), atol=tolerance, rtol=0.01)
    moved = ending.weights["head.weight"] - new_model().head.weight.detach().cpu()
    expected = train_alone(fault, 3)["head.weight"] - new_model().head.weight.detach().cpu()
    assert moved.norm() == pytest.approx(expected.norm().item(), rel=0.05)


def strategy_on_cpu(config):
    """Lightning's own refuses a CPU."""
    import_deepspeed()

    class OnCpu(L.pytorch.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):
            self.set_world_ranks()

    return OnCpu(config=config, logging_batch_size_per_gpu=1)


@contextmanager
def leaving_no_state():
    """The frameworks keep theirs in the process, which the next test will use."""
    from transformers.integrations import unset_hf_deepspeed_config

    import_deepspeed()
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        reset_accelerate()
        unset_hf_deepspeed_config()


def use_deepspeed(config):
    from accelerate import DeepSpeedPlugin, PartialState

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    reset_accelerate()
    PartialState(cpu=True)._cpu = False  # or it would count one process
    return DeepSpeedPlugin(hf_ds_config=config)
