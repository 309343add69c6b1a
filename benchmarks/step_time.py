"""Time a healthy training step under stock AMP and under the guard.

Each loop trains its own copy of one transformer, with fused AdamW and clipping. The loops take
turns in blocks of steps, so that drift in the machine falls on all alike. The first hundred steps,
in which snapshots are denser, are timed apart from the rest.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_plugin import Guard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCK = 20
START = 100

Loop = Callable[[Tensor], object]


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, batch_first=True, norm_first=True
        )
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(copy.deepcopy(layer) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(self.layers(self.embed(tokens))))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def stock(model: nn.Module, dtype: torch.dtype) -> Loop:
    optimizer, scaler = adamw(model), torch.amp.GradScaler(DEVICE, enabled=dtype == torch.half)

    def step(tokens: Tensor) -> None:
        with torch.autocast(DEVICE, dtype):
            loss = model(tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def closure(model: nn.Module, dtype: torch.dtype) -> Loop:
    guard = Guard(model, adamw(model), max_grad_norm=1, dtype=dtype)
    return lambda tokens: guard.step(model, tokens)


def own_loop(model: nn.Module, dtype: torch.dtype) -> Loop:
    guard = Guard(model, adamw(model), max_grad_norm=1, dtype=dtype)

    def step(tokens: Tensor) -> None:
        with guard.autocast():
            loss = model(tokens)
        guard.backward(loss)
        guard.step()

    return step


def time_block(loop: Loop, batches: Tensor) -> float:
    """Return milliseconds per step."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for tokens in batches:
        loop(tokens)
    synchronize()
    return (time.perf_counter() - start) * 1000 / len(batches)


def main() -> None:
    gpu = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="bfloat16")
    parser.add_argument("--batch", type=int, default=16 if gpu else 1)
    parser.add_argument("--steps", type=int, default=200, help="after the first hundred")
    args = parser.parse_args()

    torch.manual_seed(0)
    vocabulary, width, layers, length = (32768, 768, 12, 1024) if gpu else (1024, 128, 2, 32)
    model = LanguageModel(vocabulary, width, layers).to(DEVICE)
    dtype = getattr(torch, args.dtype)
    data = torch.randint(vocabulary, (START + args.steps, args.batch, length), device=DEVICE)
    time_block(stock(copy.deepcopy(model), dtype), data[:3])  # loads the kernels
    loops = {f.__name__: f(copy.deepcopy(model), dtype) for f in (stock, closure, own_loop)}
    times: dict[str, list[float]] = {name: [] for name in loops}
    for block in data.split(BLOCK):
        for name, loop in loops.items():
            times[name].append(time_block(loop, block))

    millions = sum(p.numel() for p in model.parameters()) / 1e6
    print(f"{torch.cuda.get_device_name() if gpu else 'CPU'}, torch {torch.__version__}")
    print(f"{args.dtype}, {millions:.1f}M parameters, {args.batch} x {length} tokens; ms per step")
    print(f"{'':10}{'first 100':>12}{'median block':>14}{'mean':>10}")
    for name, blocks in times.items():
        early, later = blocks[: START // BLOCK], blocks[START // BLOCK :]
        print(
            f"{name:10}{statistics.mean(early):12.1f}"
            f"{statistics.median(later):14.1f}{statistics.mean(later):10.1f}"
        )


if __name__ == "__main__":
    main()
