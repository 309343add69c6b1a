"""Five tiny ways of training, each with a model, its optimizers, its data and held-out data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from divergence import SYMBOLS, LanguageModel, read_text
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Muon, Optimizer
from transformers import LlamaConfig, LlamaForCausalLM

Batch = tuple[Tensor, ...]


class Family(NamedTuple):
    model: nn.Module
    optimizers: list[Optimizer]
    loss: Callable[[Batch], Tensor]
    draw: Callable[[], Batch]
    held_out: Batch
    schedule: Callable[[float], float] = lambda _: 1.0
    """The factor on the learning rate, given the share of the run that is done."""
    max_grad_norm: float | None = None


def cosine(done: float) -> float:
    return min(20 * done + 0.05, 0.55 + 0.45 * math.cos(math.pi * done))


def from_rows(rows: Tensor) -> Callable[[], Batch]:
    return lambda: (rows[torch.randint(len(rows), (8,))],)


def llama() -> Family:
    """A Llama on bytes of text, with AdamW, clipping and a cosine schedule."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=SYMBOLS, num_hidden_layers=2, **sizes))
    rows, held_out = read_text()

    def loss(batch: Batch) -> Tensor:
        return model(batch[0], labels=batch[0], use_cache=False).loss

    optimizer = AdamW(model.parameters(), 3e-3, fused=True)
    return Family(model, [optimizer], loss, from_rows(rows), (held_out,), cosine, 1.0)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + super().forward(x))


def resnet() -> Family:
    """A ResNet that tells ten shifted patterns apart in noise, with SGD and momentum."""

    def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]

    def stage(inputs: int, width: int, stride: int) -> list[nn.Module]:
        block = Residual(*convolution(width, width), nn.ReLU(), *convolution(width, width))
        return [*convolution(inputs, width, stride), nn.ReLU(), block]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    model = nn.Sequential(*stage(1, 8, 1), *stage(8, 16, 2), *head)
    patterns = torch.randn(10, 1, 10, 10)

    def draw(count: int = 32) -> Batch:
        labels = torch.randint(10, (count,))
        crops = patterns.unfold(2, 8, 1).unfold(3, 8, 1).flatten(2, 3)
        images = crops[labels, :, torch.randint(9, (count,))]
        return images + 1.5 * torch.randn_like(images), labels

    def loss(batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    optimizer = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    return Family(model, [optimizer], loss, draw, draw(2048), cosine)


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            layers = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU()
            return nn.Sequential(*layers)

        self.time = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 2 * width))
        self.enter, self.down = block(1, width), block(width, 2 * width, stride=2)
        self.middle, self.up = block(2 * width, 2 * width), block(3 * width, width)
        self.leave = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, images: Tensor, time: Tensor) -> Tensor:
        fine = self.enter(images)
        coarse = self.middle(self.down(fine) + self.time(time[:, None])[..., None, None])
        return self.leave(self.up(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], 1)))


def diffusion() -> Family:
    """A U-Net that predicts the noise on smooth images, with AdamW at a constant rate."""
    model = UNet()

    def draw(count: int = 16) -> Batch:
        images = F.interpolate(torch.randn(count, 1, 3, 3), size=8, mode="bicubic").tanh()
        return images, torch.randn_like(images), torch.rand(count)

    def loss(batch: Batch) -> Tensor:
        images, noise, time = batch
        angle = math.pi / 2 * time[:, None, None, None]
        return F.mse_loss(model(angle.cos() * images + angle.sin() * noise, time).float(), noise)

    return Family(model, [AdamW(model.parameters(), 2e-3, fused=True)], loss, draw, draw(1024))


def muon() -> Family:
    """A transformer with Muon for its hidden matrices, and AdamW for the rest."""
    model, (rows, held_out) = LanguageModel(32), read_text()
    hidden = [weight for weight in model.layers.parameters() if weight.ndim == 2]
    rest = [weight for weight in model.parameters() if weight not in set(hidden)]
    optimizers = [Muon(hidden, 0.02, weight_decay=0.01), AdamW(rest, 3e-3, fused=True)]
    return Family(model, optimizers, lambda b: model.loss(b[0]), from_rows(rows), (held_out,))


def fine_tune() -> Family:
    """That Llama has learned the text, and goes on with a fresh AdamW at a tenth of the rate."""
    trained = llama()
    for _ in range(600):
        trained.loss(trained.draw()).backward()
        trained.optimizers[0].step()
        trained.optimizers[0].zero_grad()
    optimizer = AdamW(trained.model.parameters(), 3e-4, fused=True)
    return trained._replace(optimizers=[optimizer], schedule=lambda done: 1 - done)


FAMILIES = {
    "Llama, AdamW": llama,
    "ResNet, SGD": resnet,
    "Diffusion U-Net": diffusion,
    "Muon": muon,
    "Fine-tune": fine_tune,
}
