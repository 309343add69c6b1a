"""Serve google/flan-t5-small in fp16, and save what it took as a plan."""

import tempfile
from typing import Any

import torch
import transformers

from precision_plugin import protect

MODEL = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = "Translate to German: The house is wonderful, and the garden is full of flowers."


def load(dtype: torch.dtype) -> Any:
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(DEVICE, dtype)


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(DEVICE)

    def show(title: str, model: Any) -> None:
        tokens = model.generate(**prompt, max_new_tokens=24)[0]
        print(f"{title:18}{tokenizer.decode(tokens, skip_special_tokens=True)}", flush=True)

    show("fp32", load(torch.float32))

    model = load(torch.float16)
    guard = protect(model)
    show("fp16, protected", model)

    with tempfile.TemporaryDirectory() as folder:
        model = load(torch.float16)
        protect(model, plan=guard.save_plan(folder), heal=False, audit=False)
    show("fp16, from a plan", model)


if __name__ == "__main__":
    main()
