"""Any optimizer steps compensated weights as it would fp32 masters, and sees nothing unusual."""

import copy
from functools import partial

import optimi
import pytest
import torch
import transformers
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from precision_plugin import Guard, SettingsError
from precision_plugin.numerics.compensation import compensator
from precision_plugin.numerics.compensation.state import REMAINDER
from precision_plugin.numerics.compensation.traits import Split, traits_of
from precision_plugin.rollback.backoff import backed_off
from tests.helpers.compensated import (
    COMPENSATED,
    Clipping,
    Counting,
    Lion,
    Steady,
    Unhooked,
    Wrapping,
    adamw,
    assert_identical,
    everything,
    precise,
)
from tests.helpers.kit import DEVICE, LOUD, batches, build

ADAMW = partial(optim.AdamW, lr=1e-4)
OPTIMIZERS = {
    **{
        name: partial(getattr(optim, name), lr=1e-4)
        for name in "Adam AdamW Adamax NAdam RAdam Adagrad RMSprop ASGD Muon".split()  # noqa: SIM905
    },
    "fused AdamW": partial(ADAMW, fused=True),
    "foreach AdamW": partial(ADAMW, foreach=True, amsgrad=True),
    "SGD": partial(optim.SGD, lr=1e-4),
    "fused SGD": partial(optim.SGD, lr=1e-4, momentum=0.9, fused=True),
    "Adadelta": partial(optim.Adadelta, lr=0.03),
    "Rprop": partial(optim.Rprop, lr=1e-4),
    "Adafactor": partial(optim.Adafactor, lr=1e-3),
    "transformers": partial(transformers.Adafactor, lr=1e-3, relative_step=False),
    "Ranger": partial(optimi.Ranger, lr=1e-4),  # its state has a copy of the weights
    "Lion": partial(Lion, lr=1e-4),
    "Clipping": partial(Clipping, lr=1e-4, momentum=0.9),
}


@pytest.fixture(autouse=True)
def _many_pieces(monkeypatch):
    monkeypatch.setattr(compensator, "_SMALLEST_PIECE", 350)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "Counting", "Wrapping"])
def test_the_weights_move_as_masters_do(name):
    make = (OPTIMIZERS | {"Counting": Counting, "Wrapping": Wrapping})[name]
    run = Steady(make).run(20)
    expected = Steady(make, master_weights=True).run(20).movement()
    assert all(p.dtype == torch.bfloat16 for p in run.model)
    assert (run.movement() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_dict_resumes_exactly_and_opens_in_stock(name):
    unbroken, resumed = Steady(OPTIMIZERS[name]).run(3), Steady(OPTIMIZERS[name])
    saved = copy.deepcopy(unbroken.optimizer.state_dict())
    resumed.model.load_state_dict(unbroken.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(saved))
    resumed.generator.set_state(unbroken.generator.get_state())
    assert_identical(*(everything(r.run(3).model, r.optimizer) for r in (unbroken, resumed)))

    weights = [p.detach().clone().requires_grad_() for p in unbroken.model]
    (stock := OPTIMIZERS[name](weights)).load_state_dict(saved)
    sum(p.sum() for p in weights).backward()
    stock.step()


def test_state_may_be_loaded_before_the_guard_is_made():
    unbroken = Steady(ADAMW).run(3)

    def loaded(weights):
        optimizer = ADAMW(weights)
        optimizer.load_state_dict(copy.deepcopy(unbroken.optimizer.state_dict()))
        return optimizer

    resumed = Steady(loaded)
    resumed.model.load_state_dict(unbroken.model.state_dict())
    resumed.generator.set_state(unbroken.generator.get_state())
    assert_identical(*(everything(r.run(3).model, r.optimizer) for r in (unbroken, resumed)))


def test_the_state_of_fp32_masters_opens_and_the_reverse():
    masters, run = Steady(ADAMW, master_weights=True).run(2), Steady(ADAMW).run(2)
    theirs, ours = (copy.deepcopy(each.optimizer.state_dict()) for each in (masters, run))
    run.optimizer.load_state_dict(theirs)
    masters.optimizer.load_state_dict(ours)
    assert masters.run(1).optimizer.state[masters.model[0]]["step"] == 3
    assert run.run(1).optimizer.state[run.model[0]]["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("make", "split"),
    [
        (Lion, Split.TENSOR),
        (partial(Lion, lr=0), Split.TENSOR),
        (OPTIMIZERS["transformers"], Split.TENSOR),
        (type("Renamed", (optim.AdamW,), {}), Split.TENSOR),
        (partial(Clipping, lr=0), Split.NONE),
        (Counting, Split.NONE),
        (Wrapping, Split.NONE),
    ],
)
def test_an_unknown_optimizer_is_split_only_if_that_changes_nothing(make, split):
    model, random_state = build().bfloat16(), torch.get_rng_state()
    optimizer = make(list(model.parameters()))
    optim.lr_scheduler.StepLR(optimizer, 1)
    assert traits_of(optimizer).split is split
    assert not optimizer.state
    assert torch.equal(torch.get_rng_state(), random_state)


def test_state_is_bf16_only_where_the_optimizer_would_have_it_so():
    run = Steady(Lion).run(2)
    dtypes = {key: value.dtype for key, value in run.optimizer.state[run.model[0]].items()}
    assert dtypes == {"mean": torch.bfloat16, "seen": torch.float32, REMAINDER: torch.int8}


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Lion"])
def test_hooks_see_one_step_of_the_bf16_weights(name):
    run, seen = Steady(OPTIMIZERS[name]), []

    def note(optimizer, *_):
        seen.append([p.dtype for p in optimizer.param_groups[0]["params"]])

    run.optimizer.register_step_pre_hook(note)
    run.optimizer.register_step_post_hook(note)
    with register_optimizer_step_post_hook(note):
        run.run(2)
    assert seen == [[torch.bfloat16] * 3] * 6


@pytest.mark.parametrize("make", [ADAMW, optim.Adafactor, partial(Clipping, lr=1e-4)])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_runs_once_on_the_bf16_weights(make, by_keyword):
    run, seen = Steady(make), []

    def closure():
        seen.append({p.dtype for p in run.model})
        (loss := run.loss(run.trends)).backward()
        return loss

    loss = run.optimizer.step(closure=closure) if by_keyword else run.optimizer.step(closure)
    assert seen == [{torch.bfloat16}]
    assert run.loss(run.trends) <= loss
    assert run.movement().any()


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_the_back_off_reaches_every_piece(name):
    lowered, run = Steady(partial(OPTIMIZERS[name], lr=5e-5)), Steady(OPTIMIZERS[name])
    with backed_off([run.optimizer], 0.5):
        run.run(1)
    assert_identical(run.movement(), lowered.run(1).movement())


@pytest.mark.parametrize("failing_call", [1, 3])
def test_a_step_that_raises_leaves_nothing_widened(failing_call, monkeypatch):
    run, calls, tanh = Steady(Lion).run(1), [], torch.Tensor.tanh

    def fail(tensor):
        calls.append(tensor)
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return tanh(tensor)

    monkeypatch.setattr(torch.Tensor, "tanh", fail)
    with pytest.raises(KeyboardInterrupt):
        run.run(1)
    assert [p.dtype for p in run.optimizer.param_groups[0]["params"]] == [torch.bfloat16] * 3
    run.run(1)


@pytest.mark.skipif(DEVICE != "cpu", reason="the simulated device has no sparse tensors")
@pytest.mark.parametrize("make", [optim.SparseAdam, partial(optim.SGD, momentum=0.9)])
def test_sparse_gradients(make):
    table = torch.nn.Embedding.from_pretrained(torch.ones(6, 4), False, sparse=True).bfloat16()
    guard = Guard(table, optimizer := make(table.parameters(), lr=1e-4), **COMPENSATED)
    for _ in range(3):
        guard.step(lambda: table(torch.tensor([1, 2])).float().sum())
    moved = (precise(table.weight, optimizer) < 1).all(1)
    assert moved.tolist() == [False, True, True, False, False, False]


def test_fp32_frozen_and_unfrozen_weights_beside_the_bf16_ones():
    model = build().bfloat16()
    model.head.float()
    model.embed.requires_grad_(False)
    optimizer = optim.AdamW(model.named_parameters(), 2e-5)
    guard = Guard(model, optimizer, **COMPENSATED)
    guard.step(model, batches(1)[0])
    model.embed.requires_grad_(True)
    guard.step(model, batches(1)[0])
    states = [optimizer.state[each.weight] for each in (model.embed, model.hot, model.head)]
    assert [(each["step"], REMAINDER in each) for each in states] == [
        (1, True),
        (2, True),
        (2, False),
    ]


def test_a_promoted_module_keeps_its_bf16_weights():
    model = build(gain=LOUD).bfloat16()
    guard = Guard(model, adamw(model), **COMPENSATED | {"dtype": "fp16", "init_scale": 16})
    assert all(guard.step(model, batch).applied for batch in batches(2))
    assert guard.promoted[0] == "hot"
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_close_leaves_a_stock_optimizer():
    run, stock = Steady(ADAMW).run(2), ADAMW([torch.ones(1)])
    second = Guard(run.model, run.optimizer, **COMPENSATED)
    run.guard.close()
    assert REMAINDER in run.optimizer.state[run.model[0]]
    second.close()
    assert vars(run.optimizer).keys() == vars(stock).keys()
    assert run.optimizer.param_groups[0].keys() == stock.param_groups[0].keys()
    assert not run.optimizer._optimizer_step_pre_hooks
    assert not run.optimizer._optimizer_step_post_hooks
    assert run.optimizer.state[run.model[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_a_copy_of_the_weights_is_fp32_until_close():
    run = Steady(OPTIMIZERS["Ranger"]).run(2)
    state = run.optimizer.state[run.model[0]]
    assert (state["la_param"].dtype, state["exp_avg"].dtype) == (torch.float32, torch.bfloat16)
    run.guard.close()
    assert state["la_param"].dtype == torch.bfloat16


def test_what_cannot_be_compensated_is_refused_with_the_reason():
    with pytest.raises(SettingsError, match="Unhooked has no step hooks"):
        Steady(Unhooked)
    with pytest.raises(SettingsError, match=r"Forgetful\.state_dict\(\) leaves out"):
        Steady(type("Forgetful", (Lion,), {"state_dict": lambda _: {}}))
    model = build().half()
    with pytest.raises(SettingsError, match="is for bf16 weights"):
        Guard(model, adamw(model), **COMPENSATED)
