"""A plain loop whose attention overflows fp16, and whose fourth batch is corrupt. No download."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from precision_plugin import Guard


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        with torch.no_grad():  # an outlier channel, as long-trained models have
            self.qkv.bias[[0, width]] = 300.0

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return x + (query @ key.mT / x.shape[-1] ** 0.5).softmax(-1) @ value


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layers = OrderedDict(embed=nn.Linear(4, 16), attention=Attention(16), head=nn.Linear(16, 4))
model = nn.Sequential(layers).to(device)
guard = Guard(model, torch.optim.Adam(model.parameters(), lr=1e-2), dtype="fp16")


def loss_fn(batch: dict[str, Tensor]) -> Tensor:
    return F.mse_loss(model(batch["signal"]), batch["target"])


for step in range(60):
    signal = torch.randn(8, 6, 4, device=device)
    batch = {"signal": signal, "target": signal.flip(-1)}
    if step == 3:
        signal[0, 0, 0] = torch.nan
    result = guard.step(loss_fn, batch)
    if step % 20 == 0:
        print(f"step {step}: loss {result.loss:.4f}", flush=True)

print(f"final loss {result.loss:.4f}; promoted {guard.promoted}")
