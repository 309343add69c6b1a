"""Fine-tune distilgpt2, loaded in bf16, with fp32 masters, with compensation and with neither.

The text is the Python language reference, which comes with Python. The model is downloaded.
"""

import warnings
from pydoc_data.topics import topics

import torch
import transformers
from timing import DEVICE, machine
from torch import Tensor, nn

from precision_plugin import Guard

MODEL, RATE = "distilbert/distilgpt2", 2e-5
STEPS, ROWS, LENGTH, HELD_OUT = 100, 2, 64, 24


def load() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE)


def passages() -> Tensor:
    """Return rows of tokens in a fixed order. No paragraph appears twice."""
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer("\n".join(dict.fromkeys(paragraphs)), verbose=False).input_ids)
    rows = ids.unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)


@torch.no_grad()
def held_out_loss(model: nn.Module, rows: Tensor) -> float:
    """Round the weights to bf16, as they would be shipped, and evaluate them in fp32."""
    model.bfloat16().float().eval()
    return torch.stack([model(x, labels=x).loss for x in rows.split(4)]).mean().item()


def train(rows: Tensor, seed: int, master_weights: bool | str) -> nn.Module:
    model = load().train()
    torch.manual_seed(seed)
    batches = rows[torch.randperm(len(rows))[: STEPS * ROWS]].split(ROWS)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    settings = {"dtype": "bf16", "audit": False, "snapshot_every": None}
    guard = Guard(model, optimizer, max_grad_norm=1.0, master_weights=master_weights, **settings)
    for batch in batches:
        guard.step(lambda x: model(x, labels=x).loss, batch)
    guard.close()
    return model


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The trainable weights stay in bf16")
    transformers.logging.disable_progress_bar()
    rows = passages()
    held_out, rows = rows[:HELD_OUT], rows[HELD_OUT:]
    start = held_out_loss(load(), held_out)
    print(f"{machine()}\nFall in held-out loss from {start:.4f}, after {STEPS} steps")
    for seed in range(3):
        falls = {}
        for name, how in (("masters", True), ("compensated", "compensated"), ("plain", False)):
            falls[name] = start - held_out_loss(train(rows, seed, how), held_out)
            share = falls[name] / falls["masters"]
            print(f"  seed {seed}  {name:14}{falls[name]:8.4f}{share:8.1%}", flush=True)
