"""Gates, promotions and `compile` come and go in any order, and the module ends as it began."""

import itertools

import pytest
import torch
from torch import nn

from precision_plugin.base.model import ModelTree
from precision_plugin.base.patches import Patches
from precision_plugin.calls.gate import CallGate, MethodStandIn
from precision_plugin.numerics.regions import Regions, Scope
from precision_plugin.numerics.wrappers import wrapper_on


class Noting(MethodStandIn):
    """A handler, and a stand-in for `forward`."""

    def __init__(self, name, module, seen):
        self.name, self.module, self.seen = name, module, seen

    def take(self, module, proceed, args, kwargs):
        self.seen.append(self.name)
        return proceed(*args, **kwargs)

    def take_compiled(self, module, wrapper):
        return None

    def __call__(self, x):
        return self.previous(x) if self.previous else type(self.module).forward(self.module, x)

    def go_inert(self):
        pass


@pytest.mark.parametrize("closing", list(itertools.permutations("abp")), ids="".join)
@pytest.mark.parametrize("opening", ["abp", "apb", "pab"])
def test_any_order_of_coming_and_going(opening, closing):
    model, seen, patches = nn.Sequential(nn.Linear(2, 2)), [], Patches()
    layer, before, opened = model[0], dict(vars(model[0])), {}
    for name in opening:
        if name == "p":
            opened[name] = Regions(ModelTree(model), torch.bfloat16, [])
            opened[name].apply({"0": Scope.TREE})
        else:
            opened[name] = CallGate(handler := Noting(name, layer, seen), patches)
            opened[name].route(layer)
            opened[name].route_method(layer, "forward", handler)
    for name in closing:
        seen.clear()
        with torch.autocast("cpu", torch.bfloat16):
            dtype = model(torch.ones(2)).dtype
        assert seen == [each for each in "ba" if each in opened]
        assert (dtype == torch.float32) == ("p" in opened) == (wrapper_on(layer) is not None)
        opened.pop(name).close()
    patches.close()
    assert vars(layer) == before


def test_a_module_that_is_compiled_behind_a_gate_stays_compiled():
    layer, seen, graphs = nn.Sequential(nn.Linear(2, 2)), [], []
    with Patches() as patches:
        gate = CallGate(handler := Noting("gate", layer, seen), patches)
        gate.route(layer)
        gate.route_method(layer, "forward", handler)
        layer.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        layer(torch.ones(2))
        gate.close()
    layer(torch.ones(2))
    assert (seen, bool(graphs)) == (["gate"], True)
    assert hasattr(layer._compiled_call_impl, "_torchdynamo_orig_callable")
