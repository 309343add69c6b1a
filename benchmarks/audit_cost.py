"""Time one audit of a healthy model, beside one fp32 training step with AdamW."""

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


def time_audit(guard: Guard, model: nn.Module, batch: dict[str, Tensor]) -> float:
    """The audit has no public switch of its own, so this calls it as a step would."""
    run = guard._runtime

    def under_plan() -> Tensor:
        with run.autocast():
            return model(**batch).loss

    taken = seconds(partial(run.auditor.before_step, under_plan, {"batch": batch}))
    if guard.promoted:
        raise SystemExit(f"The model is not healthy: {guard.promoted}")
    return taken


def measure(name: str, size: int, length: int, rounds: int) -> None:
    model, batch = load(name, size, length)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    times: dict[str, list[float]] = {"fp32": [], "fp16": [], "bf16": []}
    for _ in range(rounds):
        times["fp32"].append(seconds(step))
        for dtype in ("fp16", "bf16"):
            times[dtype].append(time_audit(Guard(model, optimizer, dtype=dtype), model, batch))
    fp32, fp16, bf16 = map(statistics.median, times.values())
    print(
        f"{name}: fp32 step {fp32:.2f} s; "
        f"audit {fp16 / fp32:.1f} steps in fp16, {bf16 / fp32:.1f} in bf16"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    for name in args.models:
        measure(name, args.batch, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
