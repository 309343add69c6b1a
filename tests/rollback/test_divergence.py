"""A run that blows up comes back, and one that only has a high loss is left alone."""

import copy
import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from precision_plugin import Guard, RecoveryError, is_replaying
from tests.cases import finite_loss_spike
from tests.helpers.kit import (
    DEVICE,
    actions,
    adam,
    assert_same,
    batches,
    build,
    by_closure,
    by_own_loop,
    only,
    sgd,
    to_device,
)

BF16 = {"dtype": "bf16"}
each_seed = pytest.mark.parametrize("seed", range(3))


def mlp(*widths):
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def normal(*shape):
    return torch.randn(shape).to(DEVICE)


def by_stale_closure(guard, loss_fn, batch, latest=[]):  # noqa: B006
    """As `guard.step(lambda: loss_fn(batch))` in a loop: an old closure sees the newest batch."""
    latest[:] = [batch]
    return guard.step(lambda: loss_fn(latest[0]))


each_way = pytest.mark.parametrize("step", [by_closure, by_stale_closure, by_own_loop])
OPTIMIZERS = {
    "adam": lambda model: torch.optim.Adam(model.parameters(), 1e-2),
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.02, momentum=0.9),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)


def regression(model):
    return lambda batch: F.mse_loss(model(batch[0]).float(), batch[1])


@each_seed
@each_way
def test_a_gan_is_left_alone(step, seed):
    torch.manual_seed(seed)
    maker, critic = mlp(4, 32, 2), mlp(2, 32, 1)
    guards = [
        Guard(
            model, torch.optim.Adam(model.parameters(), lr, (0.5, 0.9)), snapshot_every=20, **BF16
        )
        for model, lr in ((critic, 2e-2), (maker, 2e-3))
    ]

    def critic_loss(batch):
        real, fake = critic(batch[0]).float(), critic(maker(batch[1]).detach()).float()
        return F.softplus(-real).mean() + F.softplus(fake).mean()

    losses = []
    for _ in range(250):
        batch = normal(32, 2) * 0.1 + normal(32, 2).sign() * 3, normal(32, 4)
        step(guards[0], critic_loss, batch)
        losses += [step(guards[1], lambda b: F.softplus(-critic(maker(b[1]))).mean(), batch).loss]
        critic.zero_grad()
    assert max(losses) > 3 * losses[0]
    assert [actions(guard) for guard in guards] == [[], []]


@each_seed
@each_way
def test_a_noisy_policy_gradient_is_left_alone(step, seed):
    torch.manual_seed(seed)
    policy = mlp(4, 16, 3)
    guard = Guard(policy, OPTIMIZERS["adam"](policy), snapshot_every=20, **BF16)

    def loss_fn(batch):
        state, action, advantage = batch
        return -(policy(state).float().log_softmax(-1).gather(1, action) * advantage).mean()

    losses = []
    for _ in range(250):
        state = normal(4, 4)
        action = policy(state).softmax(-1).multinomial(1)
        reward = (action == (state[:, :1] > 0)) + normal(4, 1) / normal(4, 1)  # Cauchy noise
        losses += [step(guard, loss_fn, (state, action, reward - reward.mean())).loss]
    assert min(losses) < -1 < 1 < max(losses)
    assert actions(guard) == []


@each_seed
@pytest.mark.parametrize("blows_up", [False, True])
def test_a_task_that_comes_back_is_not_damage_unless_the_weights_have_grown(blows_up, seed):
    torch.manual_seed(seed)
    model = mlp(4, 32, 32, 2)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    guard = Guard(model, optimizer, snapshot_every=120, **BF16)
    for index in range(239):
        x = normal(16, 4)
        y = -3 * x[:, 2:] if 135 <= index < 205 else x[:, :2]
        if blows_up and index == 205:
            for weight in model.parameters():
                weight.data *= 10
        guard.step(regression(model), (x, y + 0.1 * normal(16, 2)))
    assert actions(guard) == ["rollback"] * blows_up


@each_seed
@each_way
def test_warm_restarts_are_left_alone(step, seed):
    torch.manual_seed(seed)
    model = mlp(4, 32, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, (0.9, 0.9))
    restarts = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 80)
    guard = Guard(model, optimizer, restarts, snapshot_every=20, **BF16)
    data = [(x, x[:, :2]) for x in normal(260, 32, 4)]
    losses = [step(guard, regression(model), batch).loss for batch in data]
    assert max(losses[240:]) > 20 * losses[239]
    assert actions(guard) == []


@each_seed
@each_way
@each_optimizer
@pytest.mark.parametrize("trained_before", [0, 300])
def test_wrong_labels_met_by_a_confident_classifier_are_left_alone(
    trained_before, optimizer, step, seed
):
    torch.manual_seed(seed)
    model = mlp(4, 16, 2)
    optimizer = OPTIMIZERS[optimizer](model)
    data = [(x + 2 * x.sign(), (x[:, 0] > 0).long()) for x in normal(trained_before + 150, 32, 4)]

    def loss_fn(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    for batch in data[:trained_before]:
        loss_fn(batch).backward()
        optimizer.step(), optimizer.zero_grad()
    guard = Guard(model, optimizer, **BF16)
    data = [(x, 1 - y if i == 110 else y) for i, (x, y) in enumerate(data[trained_before:])]
    losses = [step(guard, loss_fn, batch).loss for batch in data]
    assert losses[110] > 1000 * losses[109]
    assert actions(guard) == []


@each_seed
@each_way
@each_optimizer
@pytest.mark.parametrize("harder", ["other targets", "noise"])
def test_a_harder_task_is_left_alone(harder, optimizer, step, seed):
    torch.manual_seed(seed)
    model = mlp(4, 32, 2)
    guard = Guard(model, OPTIMIZERS[optimizer](model), **BF16)
    easy = [(x, x[:, :2] + 0.2 * normal(32, 2)) for x in normal(120, 32, 4)]
    targets = (lambda x: 4 * x[:, 2:]) if harder == "other targets" else lambda x: 6 * normal(32, 2)
    data = easy + [(x, targets(x)) for x in normal(100, 32, 4)]
    losses = [step(guard, regression(model), batch).loss for batch in data]
    assert losses[120] > 100 * losses[119]
    assert actions(guard) == []


@each_way
@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (1, -100), (1, -0.1), (1e3, 0)])
def test_a_finite_blow_up_is_undone_whatever_the_sign_of_the_loss(step, factor, shift):
    case, model = finite_loss_spike, finite_loss_spike.build().to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.05 / factor, momentum=0.9)
    guard = Guard(model, optimizer, **BF16)
    for x, y in to_device(case.batches()):
        step(guard, lambda b: regression(model.net)(b) * factor + shift, (x, y))
    assert case.BAD_STEP < only(guard, "rollback").step <= case.BAD_STEP + 5
    assert case.score(model.cpu()) < 0.3


def test_a_replay_finds_a_blow_up_of_a_tiny_loss():
    model = finite_loss_spike.build().to(DEVICE)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 5e4, momentum=0.9), **BF16)
    for batch in to_device(finite_loss_spike.batches()):
        guard.step(lambda b: model(b) * 1e-6, batch)
    assert only(guard, "rollback").step == 36


def test_mild_damage_is_undone_only_once_it_has_lasted():
    model = mlp(4, 32, 2)
    optimizer = OPTIMIZERS["adam"](model)
    guard = Guard(model, optimizer, **BF16)
    for index, x in enumerate(normal(150, 32, 4)):
        if index == 114:
            hook = optimizer.register_step_post_hook(lambda *_: model[2].weight.data.mul_(-0.5))
        if index == 115:
            optimizer.param_groups[0]["lr"] = 1e-5
            hook.remove()
        guard.step(regression(model), (x, x[:, :2]))
    assert only(guard, "rollback").step == 139
    assert "before step 100" in only(guard, "rollback").message


@each_way
def test_weights_that_overflow_in_any_precision(step):
    model = mlp(4, 8, 2)
    guard = Guard(model, sgd(model), **BF16)
    results = []
    for index, x in enumerate(normal(20, 32, 4)):
        for weight in model.parameters() if index == 12 else ():
            weight.data *= 1e25
        results += [step(guard, regression(model), (x, x[:, :2])).applied]
    assert (actions(guard)[-1], results[15:]) == ("rollback", [True] * 5)


def test_looking_into_a_high_loss_leaves_no_trace():
    def train(**settings):
        model, calls = build(dropout=0.2, batch_norm=True), []
        guard = Guard(model, adam(model), **BF16, **settings)
        for index, batch in enumerate(batches(70)):
            batch["y"] += 50 * (index >= 40)
            result = guard.step(lambda b: (calls.append(b) or (loss := model(b)), loss), batch)
            assert result.outputs == [result.loss]
        return model, len(calls)

    (watched, many), (unwatched, few) = train(), train(snapshot_every=None)
    assert many > few
    assert_same(watched, unwatched)


@pytest.mark.parametrize("fault", ["blow-up", "weights", "moments"])
def test_the_steps_after_a_rollback_are_those_of_a_run_restored_from_the_snapshot(fault):
    def start():
        model = build(batch_norm=True, dropout=0.1)
        optimizer, ema = adam(model), torch.optim.swa_utils.AveragedModel(model, use_buffers=False)
        guard = Guard(model, optimizer, dtype="fp16", init_scale=256, growth_interval=7)
        guard.register(ema=ema)
        return model, optimizer, ema, guard

    def train(model, _, ema, guard, data):
        for batch in data:
            if not guard.step(model, batch).applied:
                return
            ema.update_parameters(model)

    run, restored, data = start(), start(), batches(60)
    train(*run, data[:16])
    at_16 = copy.deepcopy([each.state_dict() for each in run])
    train(*run, data[16:30])
    weight = run[0].head.weight
    victim = run[1].state[weight]["exp_avg"] if fault == "moments" else weight.data
    victim *= 300 if fault == "blow-up" else math.nan
    train(*run, data[30:])
    assert "before step 16" in only(run[3], "rollback").message
    for each, state in zip(restored, at_16, strict=True):
        each.load_state_dict(state)
    for each in (run, restored):
        torch.manual_seed(1)
        train(*each, data[40:])
    assert_same(run[0], restored[0]), assert_same(run[2], restored[2])
    assert run[3].loss_scale == restored[3].loss_scale


def poisoned_at(guard, model, steps, count):
    for index, batch in enumerate(batches(count)):
        if index in steps:
            model.hot.weight.data[0, 0] = math.nan
        guard.step(model, batch)
    return [each.message.split("before step ")[1].split(".")[0] for each in guard.incidents]


def test_a_snapshot_is_trusted_after_healthy_steps_and_the_older_one_is_next():
    for steps, expected in {(35,): ["16"], (45,): ["32"], (45, 50): ["32", "16"]}.items():
        model = build()
        assert poisoned_at(Guard(model, sgd(model), **BF16), model, steps, 55) == expected


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.StepLR(o, 3, 0.9),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
        lambda o: lr_scheduler.OneCycleLR(o, 0.05, total_steps=30, cycle_momentum=False),
    ],
)
@pytest.mark.parametrize(("backoff", "factor"), [(0.5, 0.25), (1, 1)])
def test_the_back_off_scales_updates_and_leaves_the_schedule_alone(schedule, backoff, factor):
    model, unbroken = build(), sgd(build())
    optimizer, reference = sgd(model), schedule(unbroken)
    guard = Guard(model, optimizer, schedule(optimizer), lr_backoff=backoff, dtype="fp32")
    poisoned_at(guard, model, (5, 9, 13), 20)
    for _ in range(17):
        unbroken.step(), reference.step()
    assert optimizer.param_groups[0]["lr"] == (rate := reference.get_last_lr()[0])
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    result = guard.step(model, batches(1)[0])
    moved = (nn.utils.parameters_to_vector(model.parameters()).detach() - before).norm()
    assert float(moved) == pytest.approx(factor * rate * result.grad_norm, rel=1e-2)


def test_a_teacher_that_follows_the_weights_is_rolled_back_with_them():
    student = build()
    teacher, fixed = (copy.deepcopy(student).requires_grad_(False) for _ in range(2))
    guard = Guard({"student": student, "teacher": teacher, "fixed": fixed}, sgd(student), **BF16)
    for index, batch in enumerate(batches(16)):
        if guard.step(student, batch).applied:
            student.hot.weight.data *= math.nan if index == 13 else 1
            teacher.hot.weight.data.lerp_(student.hot.weight.data, 0.1)
    assert actions(guard) == ["rollback"]
    assert teacher.hot.weight.isfinite().all()
    held = guard._run.rollback.snapshots.good.copy.value["model"]
    assert [name for name in held if not name.startswith("student")] == ["teacher.hot.weight"]


def test_a_spent_budget_leaves_and_saves_the_good_state_and_names_the_likely_cause(tmp_path):
    model = build()
    model.register_parameter("idle", nn.Parameter(torch.zeros(2, device=DEVICE)))
    start = copy.deepcopy(model)
    guard = Guard(model, adam(model, eps=0), checkpoint_dir=tmp_path, **BF16)
    with pytest.raises(RecoveryError, match=r"(?s)max_rollbacks=5.*eps of 0.*guard\.resume"):
        [guard.step(lambda b: model(b) + 0 * model.idle.sum(), batch) for batch in batches(30)]
    assert_same(model, start)
    model.head.weight.data += 1
    assert guard.resume() is not None
    assert_same(model, start)


def test_harder_data_is_judged_by_replay_a_few_times_and_not_in_every_step():
    model, replayed = mlp(4, 32, 2), set()
    guard = Guard(model, torch.optim.SGD(model.parameters(), 1e-5), **BF16)
    model.register_forward_hook(lambda *_: replayed.add(index) if is_replaying() else None)
    for index, x in enumerate(normal(90, 256, 4)):
        guard.step(regression(model), (x, x[:, :2] * (30 if index >= 40 else 1)))
    assert actions(guard) == []
    assert replayed == {40, 41, 44}
