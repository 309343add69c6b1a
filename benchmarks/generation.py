"""Greedy generation in fp16: unprotected, protected, and from a plan with the checks off.

    python benchmarks/generation.py
    python benchmarks/generation.py google/flan-t5-small distilbert/distilgpt2

With no name it builds a model of distilgpt2's shape, and needs no download. The three take turns.
The first request is given apart, since it holds the first audits and any repair. Every later one
counts, with the audits that fall due in it.
"""

import argparse
import copy
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from timing import DEVICE, GPU, machine, seconds
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precision_plugin import protect

PROMPT = "Translate to German: The committee met on Tuesday to discuss the budget for the schools."
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "cpu", "numpy", "equal"}


class CountReads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


def load(name: str | None) -> tuple[nn.Module, Tensor]:
    if name is None:
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        return model, torch.randint(1000, (1, 20))
    seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt")
    return auto.from_pretrained(name, dtype=torch.float32), prompt.input_ids


def cost(work: Callable[[], object]) -> float:
    """On a CPU it is the time of this process, which other programs disturb less."""
    if GPU:
        return seconds(work)
    start = time.process_time()
    work()
    return time.process_time() - start


def live_bytes() -> int:
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter))
    storages = (each.untyped_storage() for each in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def compare(name: str | None, requests: int, tokens: int) -> None:
    stock, prompt = load(name)
    stock, prompt = stock.half().eval().to(DEVICE), prompt.to(DEVICE)
    models = {"unprotected": stock, "protected": copy.deepcopy(stock)}
    models["from a plan"] = copy.deepcopy(stock)

    @torch.inference_mode()
    def generate(way: str) -> Tensor:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return models[way].generate(prompt, do_sample=False, **lengths)

    at_rest = live_bytes()
    guard = protect(models["protected"])
    first = {way: cost(lambda way=way: generate(way)) for way in ("unprotected", "protected")}
    with tempfile.TemporaryDirectory() as folder:
        protect(models["from a plan"], plan=guard.save_plan(folder), heal=False, audit=False)
    first["from a plan"] = cost(lambda: generate("from a plan"))

    reads = {}
    for way in models:
        generate(way)  # a repair has the next request audited
        with CountReads() as counter:
            generate(way)
        reads[way] = counter.count - reads.get("unprotected", 0)

    times: dict[str, list[float]] = {way: [] for way in models}
    order = list(models)
    for _ in range(requests):
        for way in order:
            times[way].append(cost(lambda way=way: generate(way)))
        order = [*order[1:], order[0]]

    base = times["unprotected"]
    print(f"{name or 'a random GPT-2 of 6 layers'}: {requests} requests of {tokens} tokens")
    print(f"  {'':14}{'first':>9}{'a token':>12}{'in all':>9}{'median':>9}  more waits a request")
    for way, taken in times.items():
        median = statistics.median(a / b for a, b in zip(taken, base, strict=True))
        print(
            f"  {way:14}{first[way]:7.2f} s{1000 * sum(taken) / requests / tokens:9.2f} ms"
            f"{sum(taken) / sum(base):7.3f} x{median:7.3f} x  {reads[way] * (way != 'unprotected')}"
        )
    grown = live_bytes() - at_rest
    print(f"  {len(guard.promoted)} promoted; tensors at rest grew by {grown:,} bytes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[None])
    parser.add_argument("--requests", type=int, default=33)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in options.names:
        compare(name, options.requests, options.tokens)


if __name__ == "__main__":
    main()
