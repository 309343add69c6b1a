"""The last step of a diffusion model, with a learned variance, under DeepSpeed fp16.

Its likelihood clamps at 1e-12, which is zero in fp16, and DeepSpeed computes everything in fp16. So
the stock engine halves its loss scale until it gives up. It needs no download.

Nothing in it is ours. The settings are in `deepspeed.json`, and the second command protects it:

    python examples/diffusion_decoder.py
    deepspeed --module precision_plugin examples/diffusion_decoder.py
"""

import os
import socket
from pathlib import Path

import deepspeed
import torch
from torch import Tensor, nn

CONFIG = str(Path(__file__).with_name("deepspeed.json"))


class PixelLikelihood(nn.Module):
    """The negative log-probability of each pixel's bin, of 256, under a Gaussian."""

    def forward(self, pixels: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
        edges = [(pixels - mean + side / 255) * torch.exp(-log_scale) for side in (-1, 1)]
        below, above = (0.5 * (1 + torch.erf(edge / 2**0.5)) for edge in edges)
        return -(above - below).clamp(min=1e-12).log().mean()


class Decoder(nn.Module):
    def __init__(self, pixels: int = 16) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(pixels, 64), nn.SiLU(), nn.Linear(64, 2 * pixels))
        self.likelihood = PixelLikelihood()

    def forward(self, noisy: Tensor, clean: Tensor) -> Tensor:
        mean, log_scale = self.body(noisy).chunk(2, dim=-1)
        return self.likelihood(clean, mean, log_scale - 1.5)


def start_one_process() -> None:
    """Stand in for the `deepspeed` launcher, and let a CPU try fp16."""
    if "RANK" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to compile
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def main() -> None:
    start_one_process()

    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    losses = []
    for _ in range(150):
        clean = torch.rand(32, 16, device=engine.device) * 2 - 1
        loss = engine((clean + 0.05 * torch.randn_like(clean)).half(), clean.half())
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, with {engine.skipped_steps} steps skipped")


if __name__ == "__main__":
    main()
