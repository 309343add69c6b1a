"""Time the step that heals one forward fault in a T5, and the healed model against fp32."""

import argparse
import copy
import statistics
from functools import partial

import torch
import transformers
from loops import MAX_NORM, adamw, closure, stock
from models import Workload
from timing import DEVICE, GPU, advance, in_turns, machine, seconds, show, show_turns
from torch import Tensor, nn

from precision_plugin import Guard

ROUNDS = 3
TEXT = "Translate to German: The train leaves at noon."


class Echo(nn.Module):
    """Teaches a T5 to repeat its input."""

    def __init__(self, t5: nn.Module) -> None:
        super().__init__()
        self.t5 = copy.deepcopy(t5).to(DEVICE).train()

    def forward(self, ids: Tensor) -> Tensor:
        return self.t5(input_ids=ids, labels=ids, use_cache=False).loss


def loud_t5() -> nn.Module:
    """Has the shape of flan-t5-small, and one layer that overflows as that model's do."""
    config = transformers.T5Config(
        d_ff=1024, num_heads=6, num_layers=8, feed_forward_proj="gated-gelu"
    )
    config.decoder_start_token_id = 0
    t5 = transformers.T5ForConditionalGeneration(config)
    with torch.no_grad():
        t5.encoder.block[6].layer[1].DenseReluDense.wo.weight *= 1e5
    return t5


def time_one_repair(work: Workload) -> None:
    """Take a promotion away from a healed run, which has to find it again."""
    model = work.model()
    guard = Guard(model, adamw(model), max_grad_norm=MAX_NORM, dtype="fp16")
    regions = guard._run.regions

    def step() -> None:
        torch.manual_seed(0)  # whether a layer overflows can depend on the dropout
        guard.step(model, work.batches[0])

    for _ in range(5):
        step()
    healthy, healing, name = [], [], guard.promoted[0]
    for _ in range(ROUNDS):
        healthy.append(seconds(step))
        regions.apply({other: scope for other, scope in regions.plan.items() if other != name})
        healing.append(seconds(step))
        if name not in guard.promoted:
            raise SystemExit(f"{name} was not found again.")
    times = {"a healthy step": healthy, "the step that heals": healing}
    show(f"One fault, in {name}", {key: statistics.median(each) for key, each in times.items()})


def time_healed(work: Workload) -> None:
    loops = {"fp32": stock(work, torch.float32), "healed fp16": closure(work, torch.float16)}
    for loop in loops.values():
        advance(loop, 5)
    show_turns("After the repair, 30 steps", in_turns(loops, 30))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="one to download, such as google/flan-t5-small")
    name = parser.parse_args().model
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained(name) if name else loud_t5()
    ids = torch.randint(3, 32000, (32, 512) if GPU else (1, 8))
    if name:  # random tokens do not set off a trained model's outliers
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    work = Workload(partial(Echo, t5), ids[None].to(DEVICE))
    print(f"{machine()}; {name or 'a random T5'}, batch {' x '.join(map(str, ids.shape))}")
    time_one_repair(work)
    if GPU:  # on most CPUs fp16 is the slower
        time_healed(work)


if __name__ == "__main__":
    main()
