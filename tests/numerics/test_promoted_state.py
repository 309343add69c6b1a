"""A promoted module keeps what it writes, and computes with weights that are offloaded."""

import copy

import pytest
import torch
from accelerate import cpu_offload, disk_offload, dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn

from precision_plugin import Guard, protect
from tests.helpers import entry_points
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Checkpointed,
    Compiler,
    Predictor,
    actions,
    assert_same,
    batches,
    build,
    sgd,
)

X = batches(1)[0]["x"].half()
UNCHECKED = {"heal": False, "audit": False}


class Writer(nn.Module):
    """Writes its buffers in every way. All values are small integers, which half holds exactly."""

    def __init__(self):
        super().__init__()
        for name in ("indexed", "through_data", "replaced", "growing", "tied", "aliased"):
            self.register_buffer(name, torch.zeros(4))
        self.register_buffer("expanded", None)

    def tie(self):
        """Call after the cast, which would undo all this."""
        self.register_buffer("twin", self.tied)
        self.aliases, self.expanded = [self.aliased], self.tied.new_ones(1).expand(4)
        return self

    def forward(self, x):
        self.indexed[1] += 1
        self.through_data.data.add_(2)
        self.replaced = self.replaced + 3
        self.growing = torch.cat([self.growing, self.growing[-1:] + 1])
        self.tied.add_(1)
        self.aliases[0].add_(5)
        read = self.indexed + self.through_data + self.replaced + self.growing[-4:] + self.twin
        return x * 0 + read + self.expanded


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("way", ["no_grad", "inference_mode", "unchecked", "compiled"])
def test_buffers_end_as_in_stock(way, dtype, training):
    stock, model = (nn.Sequential(Writer().to(DEVICE, dtype).tie()).train(training) for _ in "ab")
    edited, x = model[0].indexed, X.to(dtype)
    protect(model, exclude=["0"], **({} if way in ("no_grad", "inference_mode") else UNCHECKED))
    call = Compiler()(model) if way == "compiled" else model
    with torch.inference_mode() if way == "inference_mode" else torch.no_grad():
        for _ in range(3):
            assert torch.equal(call(x), stock(x).float())
    # A graph cannot ask whether a new buffer fits in fp16.
    same_dtypes = (way, dtype) != ("compiled", torch.half)
    torch.testing.assert_close(
        model.state_dict(), stock.state_dict(), atol=0, rtol=0, check_dtype=same_dtypes
    )
    assert model[0].indexed is edited


def test_a_cache_that_is_registered_after_the_promotion_is_kept():
    class Cached(nn.Module):
        def forward(self, x, rows):
            self.cache[rows] = x
            return self.cache.sum(0)

    model = Cached()
    protect(model, exclude=[""])
    model.register_buffer("cache", torch.zeros_like(X))
    for rows in torch.arange(16, device=DEVICE).chunk(2):
        output = model(X[rows], rows)
    assert torch.equal(model.cache, X)
    assert model.cache.dtype == torch.half
    assert torch.equal(output, X.float().sum(0))


class Energy(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        if self.in_place:
            self.total.add_(x.square().sum(0))
        else:
            self.total = self.total + x.square().sum(0)
        return x / self.total.sqrt()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_buffer_that_outgrows_fp16_stays_finite(in_place):
    model, exact = nn.Sequential(Energy(in_place)).to(DEVICE).half(), Energy(in_place).to(DEVICE)
    protect(model, exclude=["0"])
    for x in (X, X * 200, X):
        torch.testing.assert_close(model(x), exact(x.float()), atol=1e-3, rtol=2e-3)
    torch.testing.assert_close(model[0].total, exact.total, atol=0, rtol=1e-3)


def test_a_gradient_flows_through_a_buffer_to_an_earlier_call():
    def gradient(protected):
        model, x = nn.Sequential(Energy(True)).to(DEVICE).half(), X.clone().requires_grad_()
        if protected:
            protect(model, exclude=["0"], **UNCHECKED)
        model(x)
        model(X).sum().backward()
        return x.grad

    torch.testing.assert_close(gradient(True), gradient(False), atol=2e-3, rtol=1e-2)


def test_weights_that_a_forward_edits_are_kept():
    class Codebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.ParameterList(torch.zeros(16) for _ in range(3))
            self.half().requires_grad_(False)

        def forward(self, x):
            self.codes[0].add_(1)
            self.codes[1].data.add_(1)
            self.codes[2].data = self.codes[2].data + 1
            return x + sum(self.codes)

    model = build(middle=Codebook())
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16, exclude=["middle"])
    assert all(guard.step(model, batch).applied for batch in batches(3))
    assert [(each.dtype, each.tolist()) for each in model.middle.codes] == [
        (torch.half, [3] * 16)
    ] * 3


def test_a_constant_half_buffer_compiles_inside_a_checkpoint():
    norm = nn.BatchNorm1d(16).half().requires_grad_(False).eval()
    model = build(middle=Checkpointed(norm, reentrant=False))
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16, exclude=["middle.inner"])
    compiled = Compiler()(model)
    assert all(guard.step(compiled, batch).applied for batch in batches(2))
    assert norm.running_var.tolist() == [1] * 16


OFFLOADS = {
    "cpu": lambda model, _: cpu_offload(model, torch.device(DEVICE), offload_buffers=True),
    "preloaded": lambda model, _: cpu_offload(
        model, torch.device(DEVICE), preload_module_classes=["Predictor"]
    ),
    "disk": lambda model, folder: disk_offload(model, folder, torch.device(DEVICE)),
    "device map": lambda model, folder: dispatch_model(
        model,
        {name: "disk" if name in ("hot", "middle") else "cpu" for name in model._modules},
        main_device=DEVICE,
        offload_dir=folder,
    ),
}


def loud_model():
    model = build(Predictor, gain=LOUD, batch_norm=True, middle=nn.Sequential(nn.Linear(16, 16)))
    return model.eval().half(), copy.deepcopy(model).float()(X.float()).detach()


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("offloaded_first", [False, True])
@pytest.mark.parametrize("exclude", [[], ["hot", "middle", "norm"], [""]])
def test_offloaded_weights_are_used(offload, offloaded_first, exclude, tmp_path):
    model, expected = loud_model()
    guard = None if offloaded_first else protect(model, exclude=exclude)
    OFFLOADS[offload](model, tmp_path)
    guard = guard or protect(model, exclude=exclude)
    with torch.no_grad():
        for call in (model, model, model.forward):
            torch.testing.assert_close(call(X).float(), expected, atol=0.02, rtol=0.02)
        assert model.hot.weight.is_meta
        guard.close()
        assert not model(X).isfinite().all()
    assert {type(vars(each).get("_old_forward")).__module__ for each in model.modules()} == {
        "builtins"
    }


def test_a_promotion_outlasts_the_hooks():
    model, expected = loud_model()
    protect(cpu_offload(model, torch.device(DEVICE)))
    with torch.no_grad():
        model(X)
        remove_hook_from_module(model, recurse=True)
        torch.testing.assert_close(model.forward(X).float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("offload", ["cpu", "disk"])
@pytest.mark.parametrize("train", entry_points.ALL)
def test_a_frozen_part_that_is_offloaded_trains_as_a_resident_one(train, offload, tmp_path):
    def run(offloaded):
        frozen = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        frozen[1].weight.data.mul_(LOUD).clamp_(-6e4, 6e4)
        model = build(gain=8, middle=frozen.half().requires_grad_(False))
        if offloaded:
            OFFLOADS[offload](model.middle, tmp_path)
            # A meta tensor cannot be moved, and the frameworks move the model that they are given.
            model.middle._apply = lambda *_, **__: model.middle
        guard = train(model, sgd(model), batches(4, bad=[2]), dtype="fp16", init_scale=16)
        assert model.middle[1].weight.is_meta == offloaded
        remove_hook_from_module(model, recurse=True)
        return model, entry_points.promoted(guard), actions(guard)

    runs = []
    for offloaded in (False, True):
        torch.manual_seed(1)
        runs.append(run(offloaded))
    (resident, *expected), (model, *found) = runs
    assert found == expected
    assert "middle.1" in found[0]
    assert_same(model, resident)
