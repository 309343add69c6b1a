"""An ordinary Accelerate loop on a model whose attention overflows fp16. It needs no download.

Nothing in it is ours. The settings are in `accelerate.yaml`, and the launcher protects it:

    accelerate launch --config_file examples/accelerate.yaml \\
        -m precision_plugin examples/accelerate_loop.py
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.qkv.weight.data[: 2 * width] *= 300  # as large as in some pretrained models

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return x + (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def main() -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)

    torch.manual_seed(0)
    inputs = torch.randn(1024, 8, 16)
    loader = DataLoader(TensorDataset(inputs, inputs[..., :2]), batch_size=8)
    model = nn.Sequential(Attention(16), nn.LayerNorm(16), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for x, y in loader:
        with accelerator.accumulate(model):
            loss = F.mse_loss(model(x), y)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    accelerator.print(f"{accelerator.mixed_precision}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
