"""A clipped policy objective compares a sequence's log-probability with the one stored at sampling.

Each is a sum of several hundred nats, where bf16 has steps of 2 or more. The sum is within 0.4% of
fp32, but the ratio of a policy with itself is anywhere from a third to three, and the clip is
noise.
"""

import copy

import torch
from torch import nn

KIND: str = "cancellation"
DTYPE: str = "bf16"
STEPS: int = 60
CULPRIT: str | None = "policy"
FAILS_UNDER_CUDA_AUTOCAST: bool = False  # log_softmax and sum are fp32 there

HELD_OUT_SEED = 1000
LENGTH = 256


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Linear(2, 8)
        nn.init.zeros_(self.logits.weight)
        nn.init.zeros_(self.logits.bias)

    def forward(self, prompt, tokens):
        return self.logits(prompt).log_softmax(-1).gather(1, tokens).sum(1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = Policy()

    def forward(self, batch):
        prompt, tokens, old, advantage = batch
        ratio = (self.policy(prompt, tokens) - old).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def _batch(seed):
    rng = torch.Generator().manual_seed(seed)
    prompt = torch.randn(256, 2, generator=rng)
    tokens = torch.randint(8, (256, LENGTH), generator=rng)
    reward = (tokens == 0).sum(1).float()
    old = torch.full((256,), LENGTH * -torch.tensor(8.0).log().item())
    return prompt, tokens, old, (reward - reward.mean()) / reward.std()


def build() -> nn.Module:
    torch.manual_seed(0)
    return Model()


def optimizer(params) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=2e-3)


def batches() -> list:
    return [_batch(step) for step in range(STEPS)]


@torch.no_grad()
def score(model) -> float:
    return copy.deepcopy(model).float().eval()(_batch(HELD_OUT_SEED)).item()
