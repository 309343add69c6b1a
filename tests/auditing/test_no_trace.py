"""The real pass cannot tell that it is being shadowed."""

import copy
import gc
import weakref
from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from precision_plugin.auditing import shadow_ops
from precision_plugin.auditing.call_stack import is_compiled
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.base.model import ModelTree
from precision_plugin.replay.dispatch import OpMode
from tests.auditing.driver import BF16, FP16, Audited, assert_identical, gradients, unwatched
from tests.helpers.kit import DEVICE, Apply, batches, build


@torch.library.custom_op("audit_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    """Random, without saying so, and in half only if autocast reaches its body."""
    return (x @ x).float() + torch.rand_like(x)


def around(module, function):
    middle = Apply(lambda x: function(middle.inner, x))
    middle.inner = module
    return middle


def edits_views(x):
    y = torch.zeros_like(x)
    y[:, :8] = x[:, 8:] * 3
    y.t()[8:].add_(x.t()[:8]).relu_()
    return y


def encoder_layer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


def warp(x):
    grid = F.affine_grid(x[:, :6].float().view(-1, 2, 3), [16, 1, 4, 4], align_corners=False)
    return grid.flatten(1)[:, :16]


MIDDLES = {
    "views": lambda: Apply(edits_views),
    "LSTM": lambda: around(nn.LSTM(16, 16), lambda m, x: m(x)[0]),
    "GRU": lambda: around(nn.GRU(16, 16), lambda m, x: m(x)[0]),
    "RReLU": nn.RReLU,
    "convolution": lambda: around(nn.Conv1d(1, 1, 3, padding=1), lambda m, x: m(x[:, None])[:, 0]),
    "bilinear": lambda: around(nn.Bilinear(16, 16, 16), lambda m, x: m(x.float(), x.float())),
    "affine grid": lambda: Apply(warp),
    "attention": lambda: around(encoder_layer(), lambda m, x: m(x[None])[0]),
    "frozen attention": lambda: around(
        encoder_layer().eval().requires_grad_(False),
        lambda m, x: x + m(x.detach()[None].float())[0],
    ),
    "custom op": lambda: Apply(lambda x: x + square(x.detach().float())),
    "checkpoint": lambda: around(
        encoder_layer(), lambda m, x: checkpoint(m, x, use_reentrant=False)
    ),
    "reentrant": lambda: around(encoder_layer(), lambda m, x: checkpoint(m, x, use_reentrant=True)),
    "vmap": lambda: Apply(lambda x: torch.vmap(torch.func.grad(lambda r: r.sin().sum()))(x)),
    "complex": lambda: Apply(lambda x: torch.fft.irfft(torch.fft.rfft(x.float()) * 2)),
    "sparse": lambda: around(
        nn.Embedding(16, 16, sparse=True), lambda m, x: x + m(torch.arange(16, device=x.device))
    ),
    "lazy": lambda: nn.LazyLinear(16),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
}


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("kind", MIDDLES)
def test_a_step_is_bit_identical(kind, dtype):
    def run(step):
        torch.manual_seed(1)
        model = build(dropout=0.3, batch_norm=True, middle=MIDDLES[kind]())
        return step(model), gradients(model), model.state_dict(), torch.rand(1)

    def audited(model):
        result = Audited(model, dtype=dtype)
        assert (result.calls, result.measurement.skipped_ops) == (1, {})
        return result.loss

    try:
        expected = run(lambda model: unwatched(model, dtype=dtype))
    except RuntimeError as error:
        pytest.skip(f"torch cannot run this here: {error}")
    assert_identical(run(audited), expected)


def test_the_model_sees_no_hooks_and_keeps_its_own():
    seen = []

    def look(x):
        twin = copy.deepcopy(model.head)
        seen.extend([*twin._forward_hooks, *twin._forward_pre_hooks])
        seen.extend(nn.modules.module._global_forward_hooks)
        model.head.register_forward_hook(lambda *_: seen.append("own"))
        return x

    model = build(middle=Apply(look))
    Audited(model)
    assert (seen, len(model.head._forward_hooks)) == (["own"], 1)


def test_another_mode_sees_only_the_real_ops():
    with FlopCounterMode(display=False) as plain:
        unwatched(build())
    with FlopCounterMode(display=False) as watched:
        Audited(build())
    assert watched.get_total_flops() == plain.get_total_flops() > 0


def test_a_compiled_function_is_still_compiled_and_is_reported():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = build(middle=Apply(torch.compile(lambda x: x.sin() * 2, backend=backend)))
    audited = Audited(model)
    assert (len(graphs), audited.measurement.ran_compiled_code) == (1, True)
    assert_identical(unwatched(model), audited.loss)
    assert len(graphs) == 1
    with torch.compiler.set_stance("force_eager"):
        assert not Audited(model).measurement.ran_compiled_code


def test_the_compiler_does_not_trace_the_audit_beside_eager_ops():
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    eager = torch.compiler.disable(lambda x: x.bfloat16().sin(), recursive=False)
    compiled, x = torch.compile(lambda x: eager(x), backend=backend), torch.ones(4, device=DEVICE)
    with closing(ShadowPass(ModelTree(nn.Identity()), BF16)) as shadow, shadow.watching():
        compiled(x)
    assert (traced, shadow.measurement().skipped_ops) == ([], {})


def test_torch_turns_off_autograd_and_autocast_inside_a_mode():
    """The audit's work on each op relies on that, and turns off neither."""
    left_on = set()

    class Look(OpMode):
        def on_op(self, func, args, kwargs):
            product = weight @ weight
            if product.requires_grad or product.dtype != torch.float32:
                left_on.add(func)
            return func(*args, **kwargs)

    model, weight = build(), torch.ones(2, 2, device=DEVICE, requires_grad=True)
    with Look(), torch.autocast(DEVICE, BF16):
        model(batches(1)[0]).backward()
    assert left_on == set()


def test_compiled_modules_are_recognised():
    in_place, by_forward = build(), build()
    in_place.hot.compile()
    by_forward.forward = torch.compile(by_forward.forward)
    models = [build(), torch.compile(build()), in_place, by_forward]
    assert [is_compiled(model.modules()) for model in models] == [False, True, True, True]


def test_an_error_of_the_shadow_stays_out_of_the_pass(monkeypatch):
    monkeypatch.setattr(shadow_ops.ShadowOps, "_run", lambda *_: 1 / 0)
    audited = Audited(build(middle=Apply(edits_views)))
    assert_identical(audited.loss, unwatched(build(middle=Apply(edits_views))))
    assert audited.measurement.skipped_ops["addmm.default"].startswith("ZeroDivisionError")
    assert audited.calls == 1


def test_an_error_of_the_model_passes_through():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Audited(build(middle=Apply(lambda x: x @ x[:3])))
    assert torch._C._len_torch_dispatch_stack() == 0


def test_inference_mode():
    with torch.inference_mode():
        audited = Audited(build(middle=Apply(edits_views)), backward=False)
    assert (audited.calls, audited.measurement.skipped_ops) == (1, {})
    assert 0 < audited.measurement.handovers[-1].error < 0.01


def test_it_keeps_no_real_tensor_alive_and_frees_shadows_with_them():
    model, made = build(), []
    model.hot.register_forward_hook(lambda _, args, out: made.append(weakref.ref(out)))
    gc.disable()
    try:
        with closing(ShadowPass(ModelTree(model), BF16)) as shadow:
            with shadow.watching(), torch.autocast(DEVICE, BF16):
                loss = model(batches(1)[0])
            assert shadow.shadows.used > 0
            del loss
            assert (made[0](), shadow.shadows.used) == (None, 0)
    finally:
        gc.enable()
