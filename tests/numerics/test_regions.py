"""`exclude`, and that what is attached to a model survives what people do to models."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from precision_plugin import Guard, PrecisionError
from tests.cases import attention_logit_overflow as attention
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    attachments,
    batches,
    build,
    one_step,
    output_dtypes,
    sgd,
    to_device,
)


@pytest.mark.parametrize(
    ("rules", "in_fp32"),
    [
        ("hot", {"hot"}),
        (["*.hot"], {"hot"}),
        ([" h* "], {"hot", "head"}),
        (["middle"], {"middle.0", "middle.1.0"}),
        (["1.0"], {"middle.1.0"}),
        ([nn.Sequential], {"middle.0", "middle.1.0"}),
        (["Sequential"], {"middle.0", "middle.1.0"}),
        (["torch.nn.Sequential"], {"middle.0", "middle.1.0"}),
        ([""], {"embed", "hot", "middle.0", "middle.1.0", "head"}),
    ],
)
def test_exclude_rules(rules, in_fp32):
    model = build(middle=nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16))))
    dtypes = output_dtypes(model)
    one_step(model, exclude=rules)
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert {name for name in linears if dtypes[name] == torch.float32} == in_fp32


def test_a_frozen_half_module_is_promoted_and_its_weights_stay_half():
    model = build(gain=LOUD)
    weight = model.hot.half().requires_grad_(False).weight
    guard, result = one_step(model)
    assert (result.applied, guard.promoted) == (True, ["hot"])
    assert model.hot.weight is weight
    assert weight.dtype == torch.half


@pytest.fixture
def healed():
    """A model whose attention has its own ops in fp32, with its guard and a batch."""
    model, batch = attention.build().to(DEVICE), to_device(attention.batches()[0])
    return model, one_step(model, batch)[0], batch


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_promoted_too_and_uses_its_own_weights(healed, clone):
    model, _, batch = healed
    with torch.autocast(DEVICE, torch.half, cache_enabled=False), torch.no_grad():
        expected, twin = model(batch), clone(model)
        for weight in model.parameters():
            weight.zero_()
        assert twin(batch) == expected


def test_keys_and_signatures_are_kept(healed):
    model, fresh = healed[0], attention.build()
    assert model.state_dict().keys() == fresh.state_dict().keys()
    assert inspect.signature(model.attention.forward) == inspect.signature(fresh.attention.forward)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_outside_autocast_the_model_is_as_it_was_built(healed, dtype):
    model, _, (x, _) = healed
    assert model.to(dtype).attention(model.embed(x.to(dtype))).dtype == dtype


def test_a_compiled_model_is_healed_under_its_plain_names():
    torch.compiler.reset()
    model = torch.compile(build(gain=LOUD), backend="aot_eager")
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)
    assert all(guard.step(model, batch).applied for batch in batches(3))
    assert [(each.action, each.module) for each in guard.incidents] == [("promote", "hot")]


def test_another_librarys_forward_is_kept():
    model, calls = build(gain=LOUD), []
    theirs = model.hot.forward = lambda x: calls.append(x) or nn.Linear.forward(model.hot, x)
    guard, _ = one_step(model)
    assert calls[-1].dtype == torch.float32
    assert inspect.signature(model.hot.forward) == inspect.signature(theirs)
    guard.close()
    assert model.hot.forward is theirs


def test_stock_accelerate_can_take_a_promoted_model():
    model, x = build(gain=LOUD), torch.ones(2, 16, device=DEVICE)
    guard, _ = one_step(model)
    twin, accelerator = copy.deepcopy(model), make_accelerator(mixed_precision="bf16")
    assert guard.promoted == ["hot"]
    assert torch.equal(accelerator.prepare(model.hot)(x), twin.hot(x))
    with pytest.raises(PrecisionError, match=r"guard.close\(\) before you make the copy"):
        accelerator.prepare(twin.hot)(x)


def test_a_new_guard_takes_over_from_the_old():
    model = build(gain=LOUD)
    one_step(model)
    guard, _ = one_step(model, dtype="bf16")
    assert (guard.promoted, attachments(model)) == ([], [])
