"""After a repair, the state is as if only the last attempt had run."""

import collections
import math
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.profiler import profile

from precision_plugin import Guard, is_replaying
from precision_plugin.replay import generators
from tests.helpers import entry_points
from tests.helpers.kit import (
    DEVICE,
    LOUD,
    Apply,
    Compiler,
    actions,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    only,
    sgd,
)

FP16 = {"dtype": "fp16", "init_scale": 256}
every_entry_point = pytest.mark.parametrize("train", entry_points.ALL)


class Stateful(nn.Module):
    """Writes every kind of place, and its output depends on them all."""

    def __init__(self):
        super().__init__()
        self.state = {"carried": {"h": torch.zeros(16, device=DEVICE)}}
        self.history = SimpleNamespace(recent=collections.deque(maxlen=2), seen=set())
        self.counts = collections.Counter()
        self.generators = [np.random.default_rng(0), random.Random(0), torch.Generator()]
        self.teacher = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.repointed = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.register_buffer("queue", torch.zeros(2**20 + 1))
        self.total, self.calls = torch.zeros(()), 0

    def forward(self, x):
        numpy, python, own = self.generators
        noise = numpy.random() + python.random() + torch.rand((), generator=own).item()
        mean = x.detach().float().mean(0) * 1e-6
        self.state["carried"]["h"] = self.state["carried"]["h"] + mean
        self.history.recent.append(noise)
        self.history.seen.add(self.calls)
        self.counts["calls"] += 1
        self.teacher.data.add_(mean)
        self.repointed.data = self.repointed.data + mean
        self.queue[self.calls] += 1
        self.total += 1
        self.calls += 1
        return x + self.state["carried"]["h"] + self.teacher + self.repointed + noise

    def summary(self):
        return self.calls, self.total.item(), self.counts, self.history


@every_entry_point
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("fault_at", [0, 3])
def test_a_promotion_leaves_the_state_of_one_run(train, fault_at, accumulate):
    def run(**settings):
        model, data = build(gain=3e3, middle=Stateful()), batches(6)
        data[fault_at]["x"] *= 100
        return model, train(model, sgd(model), data, accumulate, **FP16, **settings)

    (model, guard), (expected, _) = run(), run(exclude=["hot"])
    assert actions(guard) == ["promote"]
    assert model.middle.summary() == expected.middle.summary()
    assert_same(model, expected, tolerance=2e-3)


def test_a_skip_for_the_users_own_loss_puts_back_attributes_with_the_buffers():
    model = build(middle=Stateful())
    guard = Guard(model, sgd(model), dtype="bf16")
    for gain in (1, float("nan"), 1):
        with guard.autocast():
            loss = model(batches(1)[0]) * gain
        guard.backward(loss)
        guard.step()
    assert (actions(guard), model.middle.calls) == (["skip"], 2)


@every_entry_point
def test_a_skipped_batch_leaves_no_nan_in_what_is_carried(train):
    model = build(middle=Stateful())
    guard = train(model, sgd(model), batches(5, bad=[2]), **FP16)
    assert (actions(guard), model.middle.calls) == (["skip"], 4)
    assert model.middle.state["carried"]["h"].isfinite().all()


@pytest.mark.parametrize(
    "train", [entry_points.closure, entry_points.automatic, entry_points.own_loop]
)
def test_looking_for_evidence_of_divergence_leaves_no_trace(train):
    def run(**settings):
        model, data = build(middle=Stateful()), batches(45)
        for batch in data[15:]:
            batch["y"] *= 100
        calls = []
        model.register_forward_hook(lambda *_: calls.append(None))
        assert train(model, sgd(model, 1e-4), data, dtype="bf16", **settings).incidents == []
        return model, len(calls)

    (model, calls), (expected, fewer) = run(), run(snapshot_every=None)
    assert calls > fewer == 45
    assert model.middle.summary() == expected.middle.summary()
    assert_same(model, expected)


def test_what_a_hook_did_between_micro_batches_survives_a_redo():
    class Counting(entry_points.Task):
        def on_train_batch_start(self, batch, index):
            self.started = [*getattr(self, "started", []), index]

    model, plugin = build(), entry_points.fp16(init_scale=2.0**30)
    task = Counting(model, sgd(model))
    trainer = entry_points.make_trainer(precision=plugin, accumulate_grad_batches=3)
    trainer.fit(task, entry_points.loader(batches(3)))
    assert (actions(plugin.guard), task.started) == (["rescale"], [0, 1, 2])


@pytest.mark.parametrize("first_asked_at", [0, 2])
def test_hooks_go_together_with_the_flag_that_says_they_are_installed(first_asked_at):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=3, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(8)[None]
    guard = Guard(model, sgd(model), dtype="fp16", init_scale=16)

    def loss_fn(asked):
        out = model(ids, labels=ids, output_hidden_states=asked)
        return out.loss * (1e6 if asked else 1), len(out.hidden_states or ())

    counts = [guard.step(loss_fn, step >= first_asked_at).outputs[0] for step in range(4)]
    assert guard.incidents[0].step == first_asked_at
    assert counts[first_asked_at:] == [4] * (4 - first_asked_at)


def test_a_write_that_could_not_be_undone_is_said_and_then_learned():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept = {"sum": 0.0}

        def forward(self, x):
            if x.shape[0] == 8:
                self.kept["sum"] = self.kept["sum"] + x.detach().sum()
            return x + 0 * self.kept["sum"]

    model, (batch,) = build(gain=3e3, middle=Late()), batches(1)
    guard = Guard(model, sgd(model), **FP16)
    guard.step(model, batch)
    guard.step(model, {"x": batch["x"][:8] * 100, "y": batch["y"][:8]})
    message = only(guard, "skip").message
    assert "middle.kept, which could not be put back" in message
    assert "fp32 too" not in message
    model.middle.kept["sum"] = 0.0
    assert guard.step(model, {"x": batch["x"][:8] * 100, "y": batch["y"][:8]}).applied


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
def test_a_healthy_step_does_not_copy_a_large_constant(step):
    model = build().cpu()
    model.register_buffer("table", torch.zeros(2**22), persistent=False)
    batch = {key: value.cpu() for key, value in batches(1)[0].items()}
    guard = Guard(model, sgd(model), snapshot_every=None, **FP16)
    step(guard, model, batch)
    with profile(profile_memory=True) as seen:
        step(guard, model, batch)
    assert max(event.self_cpu_memory_usage for event in seen.events()) < 2**20


@pytest.mark.parametrize("where", ["between the micro-batches", "in the loss function"])
def test_a_skip_does_not_rewind_the_generator_that_draws_the_data(where):
    model, data, drawn = build(), batches(50, bad=[7]), []
    guard = Guard(model, sgd(model), **FP16)

    def draw():
        index = int(torch.randint(50, ()))
        drawn.extend([] if is_replaying() else [index])
        return data[index]

    torch.manual_seed(0)
    for _ in range(60):
        if where == "in the loss function":
            guard.step(lambda: sum(model(draw()) for _ in range(2)))
            continue
        for _ in range(2):
            batch = draw()
            with guard.autocast():
                loss = model(batch)
            guard.backward(loss)
        guard.step()
    torch.manual_seed(0)
    assert drawn == [int(torch.randint(50, ())) for _ in range(120)]
    assert 7 in drawn


@every_entry_point
def test_is_replaying_tells_every_later_run_from_the_first(train):
    forward, backward, elsewhere = [], [], []

    def look(x):
        forward.append(is_replaying())
        x.register_hook(
            lambda _: backward.append((was, is_replaying()))
        ) if x.requires_grad else None
        was = forward[-1]
        thread = threading.Thread(target=lambda: elsewhere.append(is_replaying()))
        thread.start()
        thread.join()
        return x

    model = build(middle=Apply(look))
    train(model, sgd(model), batches(3), dtype="fp16", init_scale=2.0**20, min_scale=2.0**20)
    assert (forward.count(False), any(forward), any(elsewhere)) == (3, True, False)
    assert all(was == now for was, now in backward)
    assert not is_replaying()


def test_is_replaying_can_be_compiled():
    model = build(gain=LOUD, middle=Apply(lambda x: x * (1 if is_replaying() else math.pi)))
    compiled = Compiler()(model)
    assert Guard(compiled, sgd(model), **FP16).step(compiled, batches(1)[0]).applied


def test_in_a_large_model_what_is_set_on_a_stock_layer_is_learned_and_put_back():
    model, data = (
        build(gain=30, middle=nn.Sequential(*(nn.Identity() for _ in range(300)))),
        batches(5),
    )
    model.embed.calls = 0
    model.embed.register_forward_pre_hook(lambda layer, _: setattr(layer, "calls", layer.calls + 1))
    data[3]["x"] *= 1e4
    assert entry_points.own_loop(model, sgd(model), data, **FP16).promoted
    assert model.embed.calls == 5


def test_numpys_state_is_right_whatever_was_drawn():
    for draw in (np.random.rand, np.random.randn, np.random.randn, float, np.random.seed) * 2:
        draw()
        assert generators.same(
            generators.get_states([])["numpy"], np.random.get_state(legacy=False)
        )
