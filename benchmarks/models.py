"""Models with random weights, each of which takes a batch and returns its loss, and their data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import DEVICE, GPU
from torch import Tensor, nn


class Workload(NamedTuple):
    make: Callable[[], nn.Module]
    batches: Tensor

    def model(self) -> nn.Module:
        """Return the same weights every time."""
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.make()

    def __str__(self) -> str:
        with torch.device("meta"):
            count = sum(weight.numel() for weight in self.make().parameters())
        return f"{count:,} parameters, batch {' x '.join(map(str, self.batches.shape[1:]))}"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.tokens(ids) + self.places.weight)))
        return F.cross_entropy(logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten())


class Mlp(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        pairs = (nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(layers))
        self.layers = nn.Sequential(*pairs)

    def forward(self, x: Tensor) -> Tensor:
        return F.mse_loss(self.layers(x), x)


class Recommender(nn.Module):
    """Nearly all of it is an embedding table with dense gradients."""

    def __init__(self, items: int, width: int) -> None:
        super().__init__()
        self.table, self.tower = nn.Embedding(items, width), Mlp(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tower(self.table(ids))


class Tables(nn.Module):
    """Many embedding tables, each small enough that glibc hands its gradient back to the system."""

    def __init__(self, count: int, items: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(items, width) for _ in range(count))
        self.tower = Mlp(width, 2)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tower(torch.stack([table(ids) for table in self.tables]).mean(0))


class Crowd(nn.Module):
    """It has many modules and calls few, so that what is added to its step is all host time."""

    def __init__(self, modules: int) -> None:
        super().__init__()
        self.tower = Mlp(32, 1)
        self.idle = nn.ModuleList(nn.Identity() for _ in range(modules - 7))

    def forward(self, x: Tensor) -> Tensor:
        return self.tower(x)


class ResNet50(nn.Module):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.ResNetConfig(num_labels=1000)
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images, labels=torch.arange(len(images), device=images.device)).loss


def resnet() -> Workload:
    return Workload(ResNet50, torch.randn(16, 64, 3, 224, 224, device=DEVICE))


def gpt2() -> Gpt:
    return Gpt(50304, 768, 12, 1024)


def gpt() -> Workload:
    """GPT-2 itself on a GPU."""
    if GPU:
        return Workload(gpt2, torch.randint(50304, (64, 16, 1024), device=DEVICE))
    return Workload(lambda: Gpt(1024, 192, 4, 128), torch.randint(1024, (1000, 2, 128)))


def mlp(width: int, layers: int, rows: int) -> Workload:
    return Workload(lambda: Mlp(width, layers), torch.randn(64, rows, width, device=DEVICE))


def recommender(items: int) -> Workload:
    return Workload(lambda: Recommender(items, 128), torch.randint(items, (64, 32), device=DEVICE))


def tables(count: int, items: int) -> Workload:
    return Workload(lambda: Tables(count, items, 64), torch.randint(items, (64, 32), device=DEVICE))


def crowd(modules: int) -> Workload:
    return Workload(lambda: Crowd(modules), torch.randn(64, 16, 32, device=DEVICE))
