"""Each of these fails when torch changes a private name in a way that would raise nothing."""

import copy
import pickle
import sys
import threading
import traceback

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from precision_plugin.base import torch_internals as internals
from tests.helpers.kit import Apply


def stack():
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


def in_a_backward(look):
    seen, x = [], torch.ones(1, requires_grad=True)
    (y := x * 2).register_hook(lambda _: seen.append(look()))
    y.backward()
    return seen[0]


def test_the_call_slot_takes_the_call_with_its_hooks_and_stays_out_of_copies():
    module, order = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: order.append("hook"))

    def slot(x):
        order.append("slot")
        return internals.call_impl(module)(x) + 1

    vars(module)[internals.CALL_SLOT] = slot
    assert (module(1), order) == (2, ["slot", "hook"])
    module._forward_hooks.clear(), module._forward_pre_hooks.clear()
    assert copy.deepcopy(module)(1) == pickle.loads(pickle.dumps(module))(1) == 1


def test_compile_writes_the_call_slot_and_marks_its_functions():
    module = nn.Identity()
    module.compile(backend="eager")
    assert internals.is_compiled_function(vars(module)[internals.CALL_SLOT])
    assert not internals.is_compiled_function(torch.compiler.disable(lambda: None))
    assert not internals.is_compiled_function(module.forward)


@pytest.mark.parametrize("hooked", [False, True])
def test_each_module_call_has_one_frame_that_names_its_module(hooked):
    def callers(_):
        frames = [frame for frame in stack() if frame.f_code is internals.MODULE_CALL]
        return list(map(internals.owner_of, frames))

    model = nn.Sequential(Apply(callers))
    if hooked:
        model[0].register_forward_hook(lambda *_: None)
    assert model(0) == [model[0], model]


def test_a_frame_keeps_what_is_noted_among_its_locals():
    """The audit numbers each module call there."""

    def note(_):
        frame = next(each for each in stack() if each.f_code is internals.MODULE_CALL)
        frame.f_locals["a note"] = 7
        return frame.f_locals.get("a note")

    assert Apply(note)(0) == 7


def test_a_backward_is_known_by_its_node_and_its_frame():
    assert not internals.in_backward()
    assert in_a_backward(internals.in_backward)
    assert internals.AUTOGRAD_ENGINE in in_a_backward(lambda: [each.f_code for each in stack()])


def test_a_hand_written_backward_has_its_node_in_a_frame():
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)

        @staticmethod
        def backward(ctx, grad):
            owners.extend(map(internals.owner_of, stack()))
            return grad

    owners, y = [], Own.apply(torch.ones(1, requires_grad=True))
    y.backward()
    assert any(owner is y.grad_fn for owner in owners)
    assert not internals.runs_only_torchs_code(y.grad_fn)


def test_nodes_are_numbered_in_order():
    x, first = torch.ones(1, requires_grad=True), internals.next_node_number()
    assert [(x * 2).grad_fn._sequence_nr(), internals.next_node_number()] == [first, first + 1]


def test_a_saved_tensor_with_a_hook_is_not_torchs_code_alone():
    x = torch.ones(1, requires_grad=True)
    assert internals.runs_only_torchs_code(x.sin().grad_fn)
    recomputed = checkpoint(torch.sin, x, use_reentrant=False)
    assert not internals.runs_only_torchs_code(recomputed.grad_fn)


def test_a_flag_reaches_a_backward_and_no_other_thread():
    read, elsewhere = (lambda: internals.get_flag("a flag")), []
    internals.set_flag("a flag", True)
    thread = threading.Thread(target=lambda: elsewhere.append(read()))
    thread.start(), thread.join()
    seen = [in_a_backward(read), *elsewhere]
    internals.set_flag("a flag", False)
    assert [*seen, read()] == [True, False, False]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("how", ["vmap", "trace", "fake", "export"])
def test_values_are_out_of_reach_while_they_are_recorded(how):
    seen, x = [], torch.ones(2)
    model = Apply(lambda x: seen.append(internals.values_are_out_of_reach("cpu")) or x + 1)
    if how == "fake":
        with FakeTensorMode():
            model(torch.ones(2))
    elif how == "vmap":
        torch.vmap(model)(x)
    elif how == "trace":
        torch.jit.trace(model, x, check_trace=False)
    else:
        torch.export.export(model, (x,), strict=False)
    model(x)
    assert seen == [True, False]


def test_a_mode_sees_plain_ops_under_inference_mode():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    seen, layer, x = [], nn.Linear(2, 2), torch.ones(1, 2)
    with torch.inference_mode(), internals.ops_as_under_no_grad(), Names():
        output = layer(x)
    assert ("addmm" in seen, output.requires_grad) == (True, False)


def test_our_own_ops_can_leave_autocast():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16), internals.without_autocast():
        assert (x @ x).dtype == torch.float32


def test_a_compiled_backward_can_be_kept_out_of_autocast():
    def in_fp32(x, weight):
        with torch.autocast("cpu", enabled=False):
            return (x @ weight).sum()

    x, weight = torch.full((1, 1), 1 + 2**-12), torch.ones(1, 1, requires_grad=True)
    before = internals.swap_backward_autocast("off")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(in_fp32, backend="aot_eager")(x, weight)
    finally:
        assert internals.swap_backward_autocast(before) == "off"
    loss.backward()
    assert weight.grad.item() == 1 + 2**-12


@pytest.mark.parametrize("with_callees", [False, True])
def test_the_compiler_can_be_kept_out_of_a_function(with_callees):
    graphs, scope = [], {}
    exec("def callee(x): return x * 2\ndef marked(x): return callee(x + 1)", scope)  # new code
    (internals.never_compile_from if with_callees else internals.never_compile_alone)(
        scope["marked"]
    )
    caller = torch.compiler.disable(lambda x: scope["marked"](x), recursive=False)
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    assert torch.compile(lambda x: caller(x), backend=backend)(torch.ones(1)) == 4
    assert ["+ 1" in code for code in graphs] == ([] if with_callees else [False])


def test_a_function_mode_can_leave_from_under_another_and_come_back():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **kwargs or {})

    with torch.device("cpu"):
        assert not internals.has_foreign_function_mode()
    with Noting() as lower, Noting() as upper:
        assert internals.has_foreign_function_mode()
        assert internals.remove_function_mode(lower) == 1
        assert internals.remove_function_mode(lower) is None
        torch.empty(0)
        internals.insert_function_mode(lower, depth=1)
        torch.empty(0)
    assert seen == [upper, upper, lower]


def test_the_users_frame_is_found_beyond_torchs():
    found = []
    module = nn.Identity()
    module.register_forward_hook(lambda *_: found.append(internals.users_frame(sys._getframe(1))))
    module(None)
    assert found[0] is sys._getframe()


@pytest.mark.parametrize("is_global", [False, True])
def test_step_hooks_are_seen(is_global):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    register = register_optimizer_step_pre_hook if is_global else optimizer.register_step_pre_hook
    with register(lambda *_: None):
        assert internals.has_step_pre_hooks(optimizer)
    assert not internals.has_step_pre_hooks(optimizer)
