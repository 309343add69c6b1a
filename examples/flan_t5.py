"""Fine-tune google/flan-t5-small three ways: stock fp16, fp16 with the plugin, and fp32.

The model is unmodified. Its activations pass 65,504, so stock fp16 gives NaN on every batch.
"""

import argparse
import copy
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor, nn
from torch.utils.data import DataLoader

from precision_plugin import SafeMixedPrecision

MODEL = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Translator(L.LightningModule):
    def __init__(self, t5: nn.Module) -> None:
        super().__init__()
        self.t5 = copy.deepcopy(t5).train()
        self.losses: list[float] = []

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.t5(**batch).loss

    def on_train_batch_end(self, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def download() -> tuple[Any, Any]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL), tokenizer
    except OSError as error:
        sys.exit(
            f"The model hub could not be reached for {MODEL}: {error}\n\n"
            f"This example needs no download: {sys.executable} examples/plain_loop.py"
        )


def encode(tokenizer: Any, lines: list[str]) -> dict[str, Tensor]:
    english, german = zip(*(line.split("\t") for line in lines), strict=True)
    prompts = [f"Translate to German: {sentence}" for sentence in english]
    batch = tokenizer(prompts, text_target=list(german), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return dict(batch)


def fine_tune(t5: nn.Module, batches: list[Any], **precision: Any) -> Translator:
    torch.manual_seed(0)
    translator = Translator(t5)
    trainer = L.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, barebones=True, **precision)
    trainer.fit(translator, DataLoader(batches, batch_size=None))
    return translator


@torch.no_grad()
def held_out_loss(t5: nn.Module, batch: dict[str, Tensor]) -> float:
    return t5.eval()(**batch).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # An fp16 backward takes seconds on a CPU.
    parser.add_argument("--steps", type=int, choices=range(1, 6), default=3)
    steps = parser.parse_args().steps
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    t5, tokenizer = download()
    lines = Path(__file__).with_name("sentences.tsv").read_text("utf-8").splitlines()
    batches = [encode(tokenizer, lines[2 * step : 2 * step + 2]) for step in range(steps)]
    held_out = encode(tokenizer, lines[2 * steps :])

    plugin = SafeMixedPrecision(dtype="fp16")
    ways = {
        # This is what precision="16-mixed" builds on a GPU. On a CPU that string gives bf16.
        "stock fp16": {"plugins": MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE))},
        "plugin fp16": {"precision": plugin},
        "fp32": {"precision": "32-true"},
    }
    columns = []
    for name, precision in ways.items():
        print(f"Fine-tuning {MODEL} on {DEVICE}: {name}", flush=True)
        run = fine_tune(t5, batches, **precision)
        columns.append([*run.losses, *(held_out_loss(m, held_out) for m in (t5, run.t5))])

    labels = [*(f"step {step}" for step in range(steps)), "held out, before", "held out, after"]
    print(f"\n{'loss':18}" + "".join(f"{name:>13}" for name in ways))
    for label, *losses in zip(labels, *columns, strict=True):
        print(f"{label:18}" + "".join(f"{loss:13.4f}" for loss in losses))

    promoted = plugin.guard.promoted
    weights = {p for name in promoted for p in run.get_submodule(name).parameters()}
    share = sum(p.numel() for p in weights) / t5.num_parameters()
    print(f"\nPromoted to fp32 ({share:.1%} of the parameters):", *promoted, sep="\n  ")


if __name__ == "__main__":
    main()
