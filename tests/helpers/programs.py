"""A healthy training program, made from a description, and its comparison with stock's run."""

import math
import random
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from precision_plugin import is_replaying
from tests.helpers import traits
from tests.helpers.kit import DEVICE, actions, batches
from tests.helpers.traits import OUTSIDE, WIDTH

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.02),
    "momentum": partial(torch.optim.SGD, lr=0.005, momentum=0.9, weight_decay=0.01),
    "rmsprop": partial(torch.optim.RMSprop, lr=0.005, foreach=True),
    "adamw": partial(torch.optim.AdamW, lr=0.02),
    "fused adamw": partial(torch.optim.AdamW, lr=0.02, fused=True),
}
SCHEDULERS = {
    "warm-up": partial(lr_scheduler.LinearLR, start_factor=0.1, total_iters=10),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7),
}


@dataclass(frozen=True)
class Loop:
    """What is drawn. Paste the one that a failure prints into `assert_as_stock` to run it again."""

    dtype: str = "fp16"
    steps: int = 6
    accumulate: int = 1
    clip: float | None = None
    optimizer: str = "sgd"
    scheduler: str | None = None
    scale_power: int = 8
    growth_interval: int = 2000
    loss_in_model: bool = True
    validate_every: int | None = None
    check: str = "call"
    snapshot_every: int = 100
    traits: tuple[str, ...] = ()
    observe: bool = False


TRAITS = {trait.__name__: trait for trait in traits.ALL}

loops = st.builds(
    Loop,
    dtype=st.sampled_from(["fp16", "bf16", "fp16", "fp32"]),
    steps=st.sampled_from([2, 6, 16, 30, 60]),
    accumulate=st.integers(1, 3),
    clip=st.sampled_from([None, 0.3, 100.0]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    scheduler=st.sampled_from([None, *SCHEDULERS]),
    scale_power=st.sampled_from([8, 16, 19, 23]),
    growth_interval=st.sampled_from([2000, 3, 1]),
    loss_in_model=st.sampled_from([True, False]),
    validate_every=st.sampled_from([None, 5]),
    check=st.sampled_from(["call", "step"]),
    snapshot_every=st.sampled_from([100, 4]),
    traits=st.lists(st.sampled_from(list(TRAITS)), unique=True, max_size=6).map(tuple),
)
"""The plainest value of each comes first, which is what a failure shrinks to."""


def count_call(name):
    if is_replaying():
        OUTSIDE["replayed steps"].add(len(OUTSIDE["after each step"]))
    else:
        OUTSIDE["calls"][name] += 1


class Model(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.returns_loss = loop.loss_in_model
        self.embed, self.head = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 2)
        self.traits = nn.Sequential(*(TRAITS[name]() for name in loop.traits))

    def forward(self, batch):
        count_call("forward")
        hidden = self.embed(batch["x"].to(self.embed.weight.dtype))  # DeepSpeed has no autocast
        prediction = self.head(self.traits(hidden).tanh())
        return self.criterion(prediction, batch) if self.returns_loss else prediction

    def criterion(self, prediction, batch):
        count_call("criterion")
        prediction = prediction.float()
        error = prediction - batch["y"]
        # A matrix product, so that the bits show whether this ran under autocast.
        loss = (error.T @ (error / error.numel())).float().diagonal().sum()
        for trait in self.traits:
            loss = trait.edit_loss(loss, prediction, batch)
        return loss


def compute_loss(wrapped, model, batch):
    """`wrapped` is what the framework made of `model`."""
    output = wrapped(batch)
    loss = output if model.returns_loss else model.criterion(output, batch)
    record("losses", loss)
    return loss


def record(name, value):
    """Keep a value that the user's code saw."""
    if not is_replaying():
        OUTSIDE.setdefault(name, []).append(torch.as_tensor(value).detach().clone())


class Program:
    """The user's side of a run. An entry point trains it, and calls `after_step` and `finish`."""

    def __init__(self, loop, rank=0):
        OUTSIDE.clear()
        OUTSIDE.update({"calls": Counter(), "replayed steps": set(), "after each step": []})
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        self.loop, self.model = loop, Model(loop).to(DEVICE)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        groups = [{"params": [each for each in trained if each.ndim == ndim]} for ndim in (2, 1)]
        self.optimizer = OPTIMIZERS[loop.optimizer](groups)
        self.scheduler = SCHEDULERS[loop.scheduler](self.optimizer) if loop.scheduler else None
        count = loop.steps * loop.accumulate
        self.data, self.held_out = batches((rank + 1) * count)[-count:], batches(3)
        for trait in self.model.traits:
            trait.before_training(self.model)
            for index, batch in [*enumerate(self.data), *enumerate(self.held_out)]:
                trait.edit_batch(batch, index)

    def windows(self):
        """Return the micro-batches of each optimizer step."""
        size = self.loop.accumulate
        return [self.data[start : start + size] for start in range(0, len(self.data), size)]

    def validate_if_due(self, wrapped, autocast=nullcontext):
        """For the entry points that have no validation loop of their own."""
        every = self.loop.validate_every
        if every and len(OUTSIDE["after each step"]) % every == 0:
            wrapped.eval()
            for batch in self.held_out:
                with torch.no_grad(), autocast():
                    compute_loss(wrapped, self.model, batch)
            wrapped.train()

    def after_step(self, scale):
        history = OUTSIDE["after each step"]
        history.append({"scale": float(scale), "lr": self.optimizer.param_groups[0]["lr"]})
        for trait in self.model.traits:
            trait.after_step(self.model, len(history))

    def optimizer_state(self):
        """A fused optimizer makes its zeros even in a step that stock drops."""
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        states = [self.optimizer.state.get(weight, {}) for weight in weights]
        return [state if state.get("step", 1) else {} for state in states]

    def finish(self, guard, **extra):
        """Close the guard, if there is one. `extra` is what only this entry point can show."""
        compared = {
            "calls": dict(OUTSIDE["calls"]),
            "after each step": OUTSIDE["after each step"],
            "losses": OUTSIDE["losses"],
            "gradient norms": OUTSIDE.get("gradient norms", []),
            "weights and buffers": self.model.state_dict(),
            "optimizer state": self.optimizer_state(),
            "scheduler": self.scheduler and self.scheduler.last_epoch,
            "kept by traits": [trait.kept() for trait in self.model.traits],
            "generators": generator_states(),
        }
        ending = Ending(compared | extra, sorted(OUTSIDE["replayed steps"]), [])
        if guard is not None:
            ending.actions = actions(guard)
            ending.was_inexact = any("is inexact" in each.message for each in guard.incidents)
            guard.close()
        return ending


def generator_states():
    of_gpu = [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
    return [torch.get_rng_state(), *of_gpu, random.random(), np.random.rand()]


@dataclass
class Ending:
    compared: dict
    replayed_steps: list[int]
    actions: list[str]
    was_inexact: bool = False
    """Whether the audit proved half precision far off, as it is for a few stacks of traits."""

    def scales(self):
        return [step["scale"] for step in self.compared["after each step"]]

    def overflows(self):
        return sum(after < before for before, after in pairwise(self.scales()))


def differences(ours, stock):
    """Describe each part of a run that is not stock's, bit for bit."""
    found = []
    for name, expected in stock.items():
        try:
            torch.testing.assert_close(
                ours[name], expected, atol=0, rtol=0, equal_nan=True, check_device=False
            )
        except AssertionError as error:
            found.append(f"{name}: {' '.join(str(error).split())}")
    return found


def replays_allowed(loop, stock):
    """In how many steps the user's code may run again: one for each cause that the run gives."""
    allowed = sum(TRAITS[name].replayed_steps for name in loop.traits)
    if loop.validate_every and any(TRAITS[name].replays_validation for name in loop.traits):
        allowed += math.ceil(loop.steps / loop.validate_every)
    worked = 0
    for before, after in pairwise([2**loop.scale_power, *stock.scales()]):
        if after >= before:
            worked = max(worked, before)
        elif loop.dtype == "fp16" and 16 * after <= worked:
            return allowed + 1  # a falling scale
    return allowed


def assert_same_ending(loop, ours, stock):
    found = differences(ours.compared, stock.compared)
    if len(ours.replayed_steps) > replays_allowed(loop, stock):
        found.append(f"the user's code ran again in steps {ours.replayed_steps}")
    assert not found, "\n".join([repr(loop), *found, f"the guard's actions: {ours.actions}"])


def assert_as_stock(train, loop):
    """Train the loop through an entry point, without protection and with it. Return both."""
    stock, ours = train(Program(loop), False), train(Program(loop), True)
    assert_same_ending(loop, ours, stock)
    return ours, stock
