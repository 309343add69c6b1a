"""The fp32 attention that stands beside each fused kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from precision_plugin.auditing import attention

FLASH = "_scaled_dot_product_flash_attention"
EFFICIENT = "_efficient_attention_forward"


@pytest.mark.parametrize(("queries", "keys"), [(5, 11), (8, 8), (11, 5)])
@pytest.mark.parametrize(
    ("kernel", "options", "from_lower_right"),
    [
        (FLASH, {"is_causal": True}, True),
        (f"{FLASH}_for_cpu", {"is_causal": True}, False),
        (EFFICIENT, {"custom_mask_type": 1}, False),
        (EFFICIENT, {"custom_mask_type": 2}, True),
    ],
)
def test_each_kernel_has_its_own_causal_mask(
    kernel, options, from_lower_right, queries, keys, monkeypatch
):
    def laid_out(tensor):
        return tensor.detach().transpose(1, 2) if kernel == EFFICIENT else tensor.detach()

    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 70)
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 3)
    shapes = {"query": (2, 4, queries, 8), "key": (2, 2, keys, 8), "value": (2, 2, keys, 8)}
    inputs = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    seen = torch.ones(queries, keys).tril(keys - queries if from_lower_right else 0).bool()
    output = F.scaled_dot_product_attention(*inputs.values(), seen, enable_gqa=True)
    upstream = torch.randn_like(output)
    expected = [output, *torch.autograd.grad(output, [*inputs.values()], upstream)]

    named = {name: laid_out(each) for name, each in inputs.items()} | options
    shadows = attention.shadow_attention(named, (), torch.Tensor.float, kernel)
    named["grad_out"] = laid_out(upstream)
    shadows += attention.shadow_attention(named, (), torch.Tensor.float, kernel)
    torch.testing.assert_close(shadows, [*map(laid_out, expected)])


class Traffic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not (func.is_view or "view" in func.__name__):
            self.total += sum(t.nbytes for t in tree_leaves((args, result)) if torch.is_tensor(t))
        return result


def test_twice_the_length_moves_four_times_the_bytes():
    def traffic(length):
        tensors = torch.empty(4, 1, 4, length, 128, device="meta")
        named = dict(zip(["query", "key", "value", "grad_out"], tensors, strict=True))
        with Traffic() as counter:
            attention.shadow_attention(named, (), torch.Tensor.float)
        return counter.total

    assert traffic(32768) < 4.2 * traffic(16384)
