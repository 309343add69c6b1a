"""Time what an audit adds to a healthy step, beside one fp32 training step with AdamW."""

import argparse
import statistics
from functools import partial

import torch
import transformers
from timing import DEVICE, seconds
from torch import Tensor, nn

from precision_plugin import Guard

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "microsoft/resnet-50"]
TEXT = (
    "The committee met on Tuesday to discuss the budget for next year, and after a long debate it "
    "agreed to spend more on schools, roads and the public library. "
)


def load(name: str, size: int, length: int) -> tuple[nn.Module, dict[str, Tensor]]:
    if "resnet" in name:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        batch = {"pixel_values": torch.randn(size, 3, 224, 224), "labels": torch.arange(size)}
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT * (size * length // 24 + 1))
        rows = torch.tensor(ids.input_ids[: size * length]).view(size, length)
        batch = {"input_ids": rows, "labels": rows}
    return model.to(DEVICE).train(), {key: value.to(DEVICE) for key, value in batch.items()}


def first_step(model: nn.Module, batch: dict[str, Tensor], dtype: str, audit: bool) -> float:
    """A guard audits its first step, so each measurement makes a new one."""
    optimizer = torch.optim.SGD(model.parameters(), 0)
    guard = Guard(model, optimizer, dtype=dtype, audit=audit, init_scale=256, snapshot_every=None)
    taken = seconds(partial(guard.step, lambda batch: model(**batch).loss, batch))
    guard.close()
    if guard.incidents:
        raise SystemExit(f"The model is not healthy: {guard.incidents[0].message}")
    return taken


def measure(name: str, size: int, length: int, rounds: int, dtypes: list[str]) -> None:
    model, batch = load(name, size, length)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    times: dict[str, list[float]] = {key: [] for key in ("fp32", *dtypes)}
    for _ in range(rounds):
        times["fp32"].append(seconds(step))
        for dtype in dtypes:
            audited, plain = (first_step(model, batch, dtype, audit) for audit in (True, False))
            times[dtype].append(audited - plain)
    fp32 = statistics.median(times.pop("fp32"))
    added = (f"{statistics.median(each) / fp32:.1f} in {dtype}" for dtype, each in times.items())
    print(f"{name}: an fp32 step takes {fp32:.2f} s, and an audit adds {', '.join(added)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["bf16"])
    args = parser.parse_args()
    torch.manual_seed(0)
    for name in args.models:
        measure(name, args.batch, args.tokens, args.rounds, args.dtypes)


if __name__ == "__main__":
    main()
