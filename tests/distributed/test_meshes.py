"""Tensor and sequence parallelism, alone and with FSDP2, and HSDP, on four ranks."""

import functools
import importlib.util
import itertools
import math

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

import precision_plugin
from precision_plugin import Guard, protect
from tests.helpers import llama
from tests.helpers import mesh_jobs as by
from tests.helpers.entry_points import closure
from tests.helpers.jobs import Ending, agreed, error_of, momentum, whole_weights
from tests.helpers.kit import DEVICE
from tests.helpers.llama import FSDP_SP, FSDP_TP, HSDP, SP, SPLIT_LOGITS, TP, Llama
from tests.helpers.mesh_jobs import FP16, adam, stock
from tests.helpers.quartet import Quartet

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.13" or DEVICE != "cpu", reason="these need torch 2.13, and no GPU"
)

CLOSE, EQUAL = {"atol": 2e-3, "rtol": 2e-3}, {"atol": 0, "rtol": 0}
LOUD_LAYERS = ["block.mlp.up", "block.mlp.down"]


@pytest.fixture(scope="module")
def quartet():
    started = Quartet()
    yield started
    started.stop()


def agreed_by_all(endings):
    for neighbours in itertools.pairwise(endings):
        agreed(neighbours)
    return endings[0]


def each_of(names, cases):
    return pytest.mark.parametrize(names, cases, ids=lambda v: getattr(v, "__name__", str(v)))


def with_a_loud_row(steps):
    data = llama.healthy(steps)
    data[1]["gain"][-1] = llama.LOUD
    return data


def _beside_stock(loop, layout, clip):
    data, theirs, ours = layout.share_of(llama.healthy(3)), Llama(), Llama()
    stock(layout.apply(theirs), adam(theirs), data, clip)
    guard = loop(ours, layout, adam, data, clip=clip, **FP16)
    return Ending.of(guard, ours), whole_weights(theirs)


@each_of(
    ("loop", "layout", "clip"),
    [
        (by.guard, FSDP_TP, None),
        (by.guard, SP, 0.1),
        (by.own_loop, HSDP, 0.1),
        (by.one_line, FSDP_SP, 0.1),
        (by.lightning, FSDP_SP, 0.1),
    ],
)
def test_a_healthy_run_is_stocks_bit_for_bit(quartet, loop, layout, clip):
    for ending, stocks in quartet(_beside_stock, loop, layout, clip):
        assert ending.actions == []
        torch.testing.assert_close(ending.weights, stocks, **EQUAL)


def _figures(layout):
    model, (batch,) = layout.apply(Llama()), layout.share_of(llama.healthy(1))
    result = Guard(model, adam(model), audit=False, **FP16).step(model, batch)
    return result.loss, result.grad_norm


@each_of("layout", [SP, FSDP_TP, HSDP])
def test_the_loss_and_the_norm_are_those_of_one_process(quartet, layout):
    (expected,) = stock(model := Llama(), adam(model), llama.healthy(1), clip=math.inf)
    (figures,) = set(quartet(_figures, layout))
    assert figures == pytest.approx(expected, rel=1e-3)


def spoilt_momentum(model):
    return llama.spoiling(momentum(model))


def _with_faults(loop, layout):
    data = layout.share_of(llama.with_faults())
    return Ending.of(loop(model := Llama(), layout, spoilt_momentum, data, **FP16), model)


@functools.cache
def in_one_process():
    model = Llama()
    return Ending.of(closure(model, spoilt_momentum(model), llama.with_faults(), **FP16), model)


@each_of(
    ("loop", "layout"),
    [
        (by.guard, FSDP_TP),
        (by.own_loop, HSDP),
        (by.one_line, FSDP_SP),
        (by.lightning, SPLIT_LOGITS),
        (by.fabric, SP),
    ],
)
def test_faults_on_one_rank_get_the_verdicts_of_one_process(quartet, loop, layout):
    ending, expected = agreed_by_all(quartet(_with_faults, loop, layout)), in_one_process()
    assert ending.actions == expected.actions == ["rescale", *["promote"] * 2, "skip", "rollback"]
    assert ending.promoted == expected.promoted == LOUD_LAYERS
    for name, message in zip(LOUD_LAYERS, ending.messages[1:3], strict=True):
        assert f"{name} overflowed fp16" in message
        assert "on rank 3" in message
    torch.testing.assert_close(ending.weights, expected.weights, **CLOSE)


def _silent_fault(loop, layout):
    model, data = Llama(is_careless=True), llama.healthy(1)
    data[0]["gain"][-1] = 100
    return Ending.of(loop(model, layout, momentum, layout.share_of(data), **FP16), model)


@each_of(
    ("loop", "layout"),
    [(by.guard, HSDP), (by.one_line, FSDP_SP), (by.lightning, SPLIT_LOGITS), (by.fabric, SP)],
)
def test_the_audit_finds_a_silent_fault_among_dtensors(quartet, loop, layout):
    ending = agreed_by_all(quartet(_silent_fault, loop, layout))
    assert (ending.promoted, ending.actions) == (["block.mlp.inner_norm"], ["promote"])


def _sum_overflows():
    model = nn.Sequential(nn.Linear(8, 2, bias=False), nn.LayerNorm(2), nn.Linear(2, 1))
    nn.init.constant_(model[0].weight, 100)
    parallelize_module(model, llama.mesh_of((1, 4))["tensor_parallel"], {"0": RowwiseParallel()})
    guard = Guard(model, momentum(model), audit=False, **FP16)
    guard.step(lambda x: model(x).float().mean(), torch.full((3, 2), 100.0))
    return guard.promoted, guard.incidents[0].message


def test_finite_terms_whose_sum_overflows_are_blamed_on_their_layer(quartet):
    for promoted, message in quartet(_sum_overflows):
        assert promoted == ["0"]
        assert "overflowed fp16 in all_reduce" in message


def _half_weights(case):
    model, layout, options = Llama(), TP, {}
    if case == "gathered in half":
        layout, options = FSDP_TP, {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float32)}
    else:
        model.half().block.mlp.requires_grad_(False)
    data, exclude = layout.share_of(with_a_loud_row(2)), ["block.mlp"] * (case == "excluded")
    layout.apply(model, **options)
    return Ending.of(closure(model, momentum(model), data, exclude=exclude, **FP16), model)


@pytest.mark.parametrize("case", ["frozen", "excluded", "gathered in half"])
def test_split_half_weights_get_masters_or_copies(quartet, case):
    ending = agreed_by_all(quartet(_half_weights, case))
    assert ending.promoted == ([] if case == "excluded" else LOUD_LAYERS)
    assert set(ending.actions) <= {"upcast", "promote"}
    kept = torch.float32 if case == "gathered in half" else torch.float16
    assert ending.weights["block.mlp.up.weight"].dtype == kept
    assert ending.weights["head.weight"].dtype == torch.float32


def _compensated(layout):
    """The embedding's gradient is whole and a norm's is partial, unlike their weights."""
    model = Llama().bfloat16()
    before = whole_weights(model if layout is None else layout.apply(model))
    optimizer = torch.optim.SGD(model.parameters(), 2.0)
    settings = {"dtype": "bf16", "master_weights": "compensated", "audit": False}
    closure(model, optimizer, llama.healthy(1), **settings)
    return {name: (now - before[name]).float() for name, now in whole_weights(model).items()}


def test_compensated_weights_move_as_in_one_process(quartet):
    for moves in quartet(_compensated, SP):
        torch.testing.assert_close(moves, _compensated(None), atol=0.02, rtol=0.05)


def _recast(layout):
    """Each update is below half a step of bf16, so only masters keep it."""
    model = layout.apply(Llama()) if layout else Llama()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1e-3), dtype="bf16", audit=False)
    for batch in llama.healthy(4):
        guard.step(lambda each: model.bfloat16()(each), batch)
    return whole_weights(model)


def test_masters_outlive_a_cast_of_the_model(quartet):
    for weights in quartet(_recast, TP):
        torch.testing.assert_close(weights, _recast(None), atol=2e-5, rtol=0)


def _split_logits_in_own_loop(is_protected, data):
    model, data = SPLIT_LOGITS.apply(Llama()), SPLIT_LOGITS.share_of(data)
    with loss_parallel():
        if not is_protected:
            stock(model, momentum(model), data)
            return whole_weights(model)
        guard = Guard(model, momentum(model), **FP16)
        for batch in data:
            with guard.autocast():
                logits = model(batch | {"loss_is_outside": True})
            guard.backward(llama.loss_of(logits, batch))
            guard.step()
    return Ending.of(guard, model)


def test_a_call_may_return_dtensors(quartet):
    run = functools.partial(quartet, _split_logits_in_own_loop)
    healthy, stocks = (run(is_protected, llama.healthy(2))[0] for is_protected in (True, False))
    torch.testing.assert_close(healthy.weights, stocks, **EQUAL)
    healed = agreed_by_all(run(True, with_a_loud_row(2)))
    assert (healthy.actions, healed.actions, healed.promoted) == ([], ["promote"] * 2, LOUD_LAYERS)


def _saving(layout, resume):
    """With no `layout`, in one process. Also returns the weights and a draw from its start."""
    model, data = Llama(), with_a_loud_row(4)
    if layout is not None:
        model, data = layout.apply(model), layout.share_of(data)
    if not resume:
        torch.manual_seed(dist.get_rank() // layout.shape[1])
    saving = {"checkpoint_dir": "saved", "checkpoint_every": 1000 if resume else 3}
    guard = Guard(model, momentum(model), audit=False, **saving, **FP16)
    assert guard.resume() == (3 if resume else None)
    at_start = whole_weights(model), torch.rand(()).item()
    for batch in data[3 * resume :]:
        guard.step(model, batch)
    ending = Ending.of(guard, model)
    guard.close()
    return ending, *at_start


@each_of(("saved_on", "others"), [(FSDP_SP, (TP, HSDP)), (SP, (FSDP_TP,))])
def test_a_checkpoint_resumes_on_another_mesh(quartet, saved_on, others):
    """Under sequence parallelism alone, a norm's momentum is a sum that is yet to be taken."""
    unbroken = quartet(_saving, saved_on, False)[0][0]
    (same, saved, _), *_ = resumed = quartet(_saving, saved_on, True)
    torch.testing.assert_close(same.weights, unbroken.weights, **CLOSE if saved_on is SP else EQUAL)
    assert len({draw for *_, draw in resumed}) == saved_on.data_ranks
    for results in [*(quartet(_saving, each, True) for each in others), [_saving(None, True)]]:
        assert len({draw for *_, draw in results}) == 1
        for ending, loaded, _ in results:
            assert ending.promoted == LOUD_LAYERS
            torch.testing.assert_close(loaded, saved, **EQUAL)
            torch.testing.assert_close(ending.weights, unbroken.weights, atol=5e-5, rtol=1e-4)


def _lightning_saving(layout, resume):
    model, data = Llama(), layout.share_of(llama.healthy(2) if resume else with_a_loud_row(2))
    saver = L.pytorch.callbacks.ModelCheckpoint("saved", "{epoch}")
    options = {"max_epochs": 1 + bool(resume), "enable_checkpointing": True, "callbacks": saver}
    guard = by.lightning(model, layout, adam, data, resume, options, audit=False, **FP16)
    return Ending.of(guard, model)


def test_lightnings_checkpoint_resumes_on_another_mesh(quartet):
    quartet(_lightning_saving, FSDP_SP, None)
    assert (
        agreed_by_all(quartet(_lightning_saving, TP, "saved/epoch=0.ckpt")).promoted == LOUD_LAYERS
    )


def _without_snapshots():
    model, saver = Llama(), L.pytorch.callbacks.ModelCheckpoint("saved", every_n_train_steps=2)
    options = {"enable_checkpointing": True, "callbacks": saver}
    spoilt = lambda model: llama.spoiling(adam(model))  # noqa: E731
    settings = FP16 | {"snapshot_every": None, "audit": False}
    return Ending.of(
        by.lightning(model, SP, spoilt, llama.healthy(7), None, options, **settings), model
    )


def test_a_rollback_goes_back_to_lightnings_checkpoint(quartet):
    assert agreed_by_all(quartet(_without_snapshots)).actions == ["rollback"]


def _refused(what):
    model, mesh, settings = Llama(), llama.mesh_of((2, 2)), {}
    parallelize_module(model, mesh["tensor_parallel"], {"head": ColwiseParallel()})
    if what == "Pipeline parallelism" and mesh["data_parallel"].get_local_rank():
        del model.embed
    elif what == "inside DistributedDataParallel":
        model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["data_parallel"])
    elif what == "several blocks":
        packed = [_StridedShard(0, split_factor=2)]
        weight = DTensor.from_local(torch.ones(16, 16), mesh["tensor_parallel"], packed)
        model.head.weight, settings = nn.Parameter(weight), {"checkpoint_dir": "saved"}
    elif what == "Call audit() before":
        return error_of(lambda: precision_plugin.audit(model, model, llama.healthy(1)[0]))
    elif what == "one rank alone":
        return error_of(lambda: protect(model, dtype="fp16"))
    return error_of(lambda: Guard(model, momentum(model), **settings))


@pytest.mark.parametrize(
    "what",
    [
        *("Pipeline parallelism", "inside DistributedDataParallel", "several blocks"),
        *("Call audit() before", "one rank alone"),
    ],
)
def test_every_rank_refuses_by_name(quartet, what):
    assert all(what in message for message in quartet(_refused, what))


def _healthy(loop, shape, settings):
    with by.loaded_llama(shape) as model:
        data = by.sentences(shape, 2)
        guard = loop(model, adam(model), data, settings, bf16=True, max_grad_norm=0.1)
    return whole_weights(model), guard and guard.incidents


def _faulty(loop, shape):
    with by.loaded_llama(shape) as model:
        data = by.sentences(shape, 9, {1: by.STEEP, 2: by.LOUD, 4: by.BROKEN})
        return Ending.of(loop(model, spoilt_momentum(model), data, FP16), model)


def _careless(loop, shape):
    with by.loaded_llama(shape) as model:
        mlp = model.model.layers[0].mlp
        mlp.act_fn = llama.CarelessNorm()
        mlp.gate_proj.register_forward_pre_hook(lambda _, args: args[0] * 1e3)
        return Ending.of(loop(model, momentum(model), by.sentences(shape, 1), FP16), model)


def _accelerate_saving(every):
    with by.loaded_llama((1, 4), dtype=torch.bfloat16) as model:
        settings = FP16 | {"checkpoint_dir": "saved", "checkpoint_every": every, "audit": False}
        guard = by.accelerate(model, adam(model), by.sentences((1, 4), 4, {1: by.LOUD}), settings)
        ending = Ending.of(guard, model)
        guard.close()
        return ending


@pytest.mark.skipif(
    not importlib.util.find_spec("transformers.distributed.mixin"),
    reason="this transformers splits a model in another way",
)
class TestSplitByTransformers:
    either = each_of(("loop", "shape"), [(by.hf_trainer, (2, 2)), (by.accelerate, (1, 4))])

    @pytest.fixture(autouse=True)
    def _saved(self, _isolated):
        by.save_llama()

    @either
    def test_a_healthy_run_is_stocks_bit_for_bit(self, quartet, loop, shape):
        (stocks, _), (ours, incidents) = (quartet(_healthy, loop, shape, s)[-1] for s in (None, {}))
        assert incidents == []
        torch.testing.assert_close(ours, stocks, **EQUAL)

    @either
    def test_faults_get_the_verdicts_of_one_process(self, quartet, loop, shape):
        ending = agreed_by_all(quartet(_faulty, loop, shape))
        expected = _faulty(by.hf_trainer, None)
        assert set(ending.actions) == {"rescale", "promote", "skip", "rollback"}
        assert (ending.promoted, ending.actions) == (expected.promoted, expected.actions)
        torch.testing.assert_close(ending.weights, expected.weights, **CLOSE)

    @either
    def test_the_audit_finds_a_silent_fault(self, quartet, loop, shape):
        assert agreed_by_all(quartet(_careless, loop, shape)).promoted == ["layers.0.mlp.act_fn"]

    def test_accelerate_resumes_from_checkpoint_dir(self, quartet):
        unbroken, resumed = (agreed_by_all(quartet(_accelerate_saving, n)) for n in (3, 1000))
        assert resumed.promoted == unbroken.promoted != []
        torch.testing.assert_close(resumed.weights, unbroken.weights, **EQUAL)
