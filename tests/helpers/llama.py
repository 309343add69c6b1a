"""A small Llama, the ways to spread it over four ranks, and data with one fault of each kind."""

import functools
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from precision_plugin.base.parallel import local

WORDS, WIDTH, HEAD, LENGTH, ROWS = 32, 16, 4, 8, 4
LOUD = 6e3
"""A gain that takes one unit past the limit of fp16."""


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


class CarelessNorm(nn.Module):
    """Its squares overflow in fp16, and it then returns zeros."""

    def forward(self, x):
        return x * (x * x).mean(-1, keepdim=True).rsqrt().detach()


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (_linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _rotated(x):
    angles = torch.arange(LENGTH)[:, None] * torch.tensor([1.0, 0.01] * 2)
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


class FeedForward(nn.Module):
    """Its last unit is far the largest, so that only one rank's shard overflows."""

    def __init__(self, is_careless):
        super().__init__()
        self.gate, self.up = _linear(WIDTH, 2 * WIDTH), _linear(WIDTH, 2 * WIDTH)
        self.inner_norm = CarelessNorm() if is_careless else nn.Identity()
        self.down = _linear(2 * WIDTH, WIDTH)
        with torch.no_grad():
            self.up.weight[-1] *= 30

    def forward(self, x, gain):
        return self.down(self.inner_norm(F.silu(self.gate(x)) * self.up(x * gain)))


class Block(nn.Module):
    def __init__(self, is_careless):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(), Attention()
        self.mlp_norm, self.mlp = RMSNorm(), FeedForward(is_careless)

    def forward(self, x, gain):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x), gain)


class Llama(nn.Module):
    def __init__(self, is_careless=False):
        torch.manual_seed(0)
        super().__init__()
        self.embed, self.block = nn.Embedding(WORDS, WIDTH), Block(is_careless)
        self.norm, self.head = RMSNorm(), _linear(WIDTH, WORDS)

    def logits(self, batch):
        return self.head(self.norm(self.block(self.embed(batch["words"]), batch["gain"])))

    def forward(self, batch):
        logits = self.logits(batch)
        return logits if "loss_is_outside" in batch else loss_of(logits, batch)


def loss_of(logits, batch):
    return F.cross_entropy(logits.float().flatten(0, 1), batch["next"].flatten()) * batch["weight"]


class Layout(NamedTuple):
    """The mesh is (data, tensor). With `is_hybrid` it is HSDP's (replicate, shard)."""

    shape: tuple[int, int]
    by_sequence: bool = False
    is_hybrid: bool = False
    splits_logits: bool = False

    def __str__(self):
        traits = [name for name in self._fields[1:] if getattr(self, name)]
        return "-".join(["x".join(map(str, self.shape)), *traits])

    @property
    def data_ranks(self):
        return 4 if self.is_hybrid else self.shape[0]

    def apply(self, model, mesh=None, **fsdp_options):
        mesh = mesh or mesh_of(self.shape)
        if not self.is_hybrid:
            _split(model, mesh["tensor_parallel"], self.by_sequence, self.splits_logits)
        for module in (model.block, model) if self.data_ranks > 1 else ():
            over = mesh if self.is_hybrid else mesh["data_parallel"]
            fully_shard(module, mesh=over, **fsdp_options)
        return model

    def share_of(self, data):
        """Return this rank's rows of each batch. What is not in rows is the last one's alone."""
        rank = dist.get_rank() * self.data_ranks // 4
        is_last = rank == self.data_ranks - 1

        def own(key, value):
            if key == "weight":
                return value if is_last else 1.0
            return value.chunk(self.data_ranks)[rank] if torch.is_tensor(value) else value

        return [{key: own(key, value) for key, value in batch.items()} for batch in data]


TP, SP = Layout((1, 4)), Layout((1, 4), by_sequence=True)
FSDP_TP, FSDP_SP = Layout((2, 2)), Layout((2, 2), by_sequence=True)
SPLIT_LOGITS = FSDP_SP._replace(splits_logits=True)
HSDP = Layout((2, 2), is_hybrid=True)


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("data_parallel", "tensor_parallel"))


def _split(model, mesh, by_sequence, splits_logits):
    stream = Shard(1) if by_sequence else Replicate()
    logits = {"use_local_output": False} if splits_logits else {"output_layouts": Replicate()}
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "block.attention.[qkv]": ColwiseParallel(),
        "block.attention.out": RowwiseParallel(output_layouts=stream),
        "block.mlp.gate": ColwiseParallel(use_local_output=False),
        "block.mlp.up": ColwiseParallel(use_local_output=False),
        "block.mlp.down": RowwiseParallel(output_layouts=stream),
        "head": ColwiseParallel(input_layouts=stream, **logits),
    }
    if by_sequence:
        norms = ["block.attention_norm", "block.mlp_norm", "norm"]
        plan |= {name: SequenceParallel() for name in norms}
        for name, layouts in {
            "block.attention": [stream],
            "block.mlp": [stream, Replicate()],
        }.items():
            plan[name] = PrepareModuleInput(
                input_layouts=tuple(layouts), desired_input_layouts=(Replicate(),) * len(layouts)
            )
    parallelize_module(model, mesh, plan)


def healthy(steps):
    words = torch.randint(WORDS, (steps, ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    return [
        {"words": each, "next": (each + 1) % WORDS, "gain": torch.ones(ROWS, 1, 1), "weight": 1.0}
        for each in words
    ]


def with_faults():
    """The last row overflows the loss scale, then overflows a layer, and then holds NaN."""
    data = healthy(9)
    data[1]["weight"] = 1e4
    data[2]["gain"][-1] = LOUD
    data[4]["gain"][-1] = math.nan
    return data


def spoiling(optimizer, update=5):
    """Have one update leave a NaN in the last rank's shard of one weight."""
    updates = iter(range(1, 1000))

    def spoil(*_):
        is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        if next(updates) == update and is_last:
            local(optimizer.param_groups[0]["params"][-1]).data.view(-1)[0] = math.nan

    optimizer.register_step_post_hook(spoil)
    return optimizer
