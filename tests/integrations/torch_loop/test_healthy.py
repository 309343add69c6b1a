"""With `protect(model, optimizer)`, a healthy loop is stock's, however it is written."""

import contextlib
import copy
import gc
import io
import threading
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

from precision_plugin import PrecisionError, SettingsError, protect
from tests.helpers.kit import DEVICE, Predictor, Sam, adam, assert_same, batches, build, sgd
from tests.helpers.torch_loops import BF16, Gan, assert_as_stock, autocast, make_scaler, recipe


def scaled_loop(make_loss, backward=torch.Tensor.backward):
    def loop(model, optimizer, data):
        scaler, seen = make_scaler(init_scale=3e5, growth_factor=3, backoff_factor=0.3), []
        for batch in data:
            loss = make_loss(model, batch, scaler)
            optimizer.zero_grad(set_to_none=False)
            backward(scaler.scale(loss))
            seen.append([loss.item(), model.head.weight.grad.clone()])
            scaler.step(optimizer)
            scaler.update()
        return seen, scaler.state_dict()

    return loop


def plain(model, batch, _):
    with autocast():
        return F.mse_loss(model(batch["x"]), batch["y"])


def loss_after_the_block(model, batch, _):
    with autocast():
        output = model(batch["x"])
    return F.mse_loss(output.float(), batch["y"])


def by_a_method(model, batch, _):
    with autocast():
        return F.mse_loss(model.predict(batch["x"]), batch["y"])


def checkpointed(model, batch, _):
    with autocast():
        return F.mse_loss(checkpoint(model.eval(), batch["x"], use_reentrant=False), batch["y"])


def with_a_gradient_penalty(model, batch, scaler):
    loss = plain(model, batch, scaler)
    scaled = torch.autograd.grad(scaler.scale(loss), [*model.parameters()], create_graph=True)
    with autocast():
        return loss + sum((each / scaler.get_scale()).square().sum() for each in scaled) * 1e-3


def after_an_attack(model, batch, scaler):
    x = batch["x"].clone().requires_grad_()
    plain(model, batch | {"x": x}, scaler).backward()
    return plain(model, batch | {"x": batch["x"] + 0.01 * x.grad.sign()}, scaler)


def partly_in_fp32(model, batch, _):
    hidden = model.embed(batch["x"])
    with autocast():
        return F.mse_loss(model.head(model.hot(hidden)), batch["y"])


@pytest.mark.parametrize(
    "make_loss",
    [plain, loss_after_the_block, by_a_method, checkpointed, after_an_attack, partly_in_fp32],
)
def test_each_way_to_form_a_loss(make_loss):
    assert assert_as_stock(scaled_loop(make_loss)).incidents


def test_a_gradient_penalty():
    def loop(model, optimizer, data):
        scaler = make_scaler(init_scale=64, growth_interval=100)
        for batch in data:
            optimizer.zero_grad()
            scaler.scale(with_a_gradient_penalty(model, batch, scaler)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert_as_stock(loop)


@pytest.mark.parametrize(
    "backward",
    [
        lambda root: root.backward(create_graph=False),
        lambda root: (root / 2).backward(),
        lambda root: root.backward(torch.full_like(root, 0.5)),
        lambda root: torch.autograd.backward(root),
        lambda root: torch.autograd.backward([root, root / 4]),
        lambda root: [root.backward(retain_graph=True), root.backward()],
    ],
)
def test_each_way_to_begin_a_backward(backward):
    assert_as_stock(scaled_loop(plain, lambda root: backward(root)))


@pytest.mark.parametrize("dtype", [torch.float16, BF16, torch.float32])
@pytest.mark.parametrize("fused", [False, True])
def test_the_documented_recipe(dtype, fused):
    guard = assert_as_stock(partial(recipe, dtype=dtype), make_optimizer=partial(adam, fused=fused))
    assert guard.dtype == dtype


def test_a_backward_inside_the_autocast_and_an_evaluation_outside_it():
    def loop(model, optimizer, data):
        for batch in data:
            with autocast(BF16):
                F.mse_loss(model.train()(batch["x"]), batch["y"]).backward()
                optimizer.step()
                optimizer.zero_grad()
            seen = model.eval()(batch["x"])
            with torch.no_grad(), autocast():
                other = model(batch["x"])
        return seen, other

    assert_as_stock(loop)


def test_a_model_that_opens_its_own_autocast():
    class Own(Predictor):
        def forward(self, x):
            with autocast(BF16):
                return self.predict(x).float()

    guard = assert_as_stock(partial(recipe, dtype=torch.float32), lambda: build(Own, 1, 0.1, True))
    assert guard.dtype == BF16


def test_gradients_that_are_set_by_hand():
    def loop(model, optimizer, data):
        scaler = make_scaler(init_scale=2.0**20)
        for batch in data:
            made = torch.autograd.grad(scaler.scale(plain(model, batch, 0)), [*model.parameters()])
            for weight, gradient in zip(model.parameters(), made, strict=True):
                weight.grad = gradient
            scaler.step(optimizer)
            scaler.update()
        return scaler.state_dict()

    assert assert_as_stock(loop).incidents


@pytest.mark.parametrize(
    "make_optimizer", [Sam.of, lambda model: torch.optim.LBFGS(model.parameters(), 0.1, 3)]
)
def test_an_optimizer_that_takes_a_closure(make_optimizer):
    def loop(model, optimizer, data):
        def closure(batch):
            optimizer.zero_grad()
            with autocast(BF16):
                loss = F.mse_loss(model(batch["x"]), batch["y"])
            loss.backward()
            return loss

        return [optimizer.step(partial(closure, batch)).item() for batch in data[:6]]

    assert_as_stock(loop, make_optimizer=make_optimizer)


@pytest.mark.parametrize("scalers", [1, 2])
def test_a_gan(scalers):
    def loop(gan, optimizers, data):
        made = [make_scaler(init_scale=2.0**20), make_scaler(init_scale=2.0**8)]
        return gan.fit(optimizers, data, [made[0], made[scalers - 1]])

    assert assert_as_stock(loop, lambda: build(Gan), Gan.optimizers).incidents


def test_a_gan_with_a_guard_for_each_network():
    def train(protected):
        gan = build(Gan)
        optimizers = gan.optimizers()
        guards = [*map(protect, [gan.critic, gan.generator], optimizers)] if protected else []
        seen = gan.fit(optimizers, batches(24), [make_scaler(init_scale=2.0**20)] * 2)
        assert not any(guard.promoted for guard in guards)
        return gan, seen

    (stock, expected), (ours, seen) = train(False), train(True)
    assert seen == expected
    assert_same(ours, stock)


def test_another_run_in_the_process_is_left_alone():
    stock, other, model = (build(Predictor) for _ in range(3))
    expected = recipe(stock, adam(stock), batches(6, bad=[2]))
    guard = protect(model, adam(model))
    torch.testing.assert_close(
        recipe(other, adam(other), batches(6, bad=[2])), expected, equal_nan=True
    )
    assert (guard.incidents, guard.state_dict()["step"]) == ([], 0)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_does_not_warn_and_all_is_put_back(scheduler_first):
    def patchable():
        scaler = torch.amp.GradScaler
        return torch.Tensor.backward, torch.autograd.backward, dict(vars(scaler))

    model, before = build(Predictor), patchable()
    optimizer, attributes = sgd(model), [dict(vars(each)) for each in model.modules()]
    make = partial(torch.optim.lr_scheduler.StepLR, optimizer, 1)
    scheduler = make() if scheduler_first else None
    guard, scheduler = protect(model, optimizer), scheduler or make()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        recipe(model, optimizer, batches(1), BF16)
        scheduler.step()
    guard.close()
    assert patchable() == before
    assert [vars(each) for each in model.modules()] == attributes
    assert recipe(model, optimizer, batches(1), BF16)
    assert guard.state_dict()["step"] == 1


def test_a_copy_or_a_pickle_has_nothing_of_ours():
    model = build(Predictor)
    protect(model, optimizer := adam(model))
    recipe(model, optimizer, batches(2))
    torch.save([model, optimizer, copy.deepcopy(model)], file := io.BytesIO())
    assert b"precision_plugin" not in file.getvalue()


def test_the_model_can_be_traced_scripted_and_exported():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)).to(DEVICE), batches(1)[0]["x"]
    protect(model, optimizer := adam(model))
    recipe(model, optimizer, batches(4), torch.float32)
    exported = torch.export.export(model, (x,)).module()
    for each in (torch.jit.trace(model, x), torch.jit.script(model), exported, torch.vmap(model)):
        torch.testing.assert_close(each(x), model(x))


def test_an_evaluation_in_another_thread_is_let_through():
    model, seen = build(Predictor), []
    protect(model, optimizer := adam(model))
    recipe(model, optimizer, batches(2))
    evaluate = torch.no_grad()(lambda: seen.append(plain(model, batches(1)[0], None)))
    (thread := threading.Thread(target=evaluate)).start()
    thread.join()
    evaluate()
    assert seen[0] == seen[1]


def test_a_forward_with_no_backward_leaves_no_recorder_on():
    model = build(Predictor)
    protect(model, adam(model))
    loss = plain(model, batches(1)[0], None)
    assert len(_get_current_function_mode_stack()) == 1
    del loss
    assert _get_current_function_mode_stack() == []


def test_nor_does_one_whose_output_is_kept():
    model = build(Predictor)
    protect(model, adam(model))
    loss, other = plain(model, batches(1)[0], None), torch.ones(1)
    for _ in range(20_000):
        other.size()
    gc.collect(0)
    assert (_get_current_function_mode_stack(), loss.requires_grad) == ([], True)


def test_a_second_line_replaces_the_first():
    model = build(Predictor)
    first, second = protect(model, optimizer := adam(model)), protect(model, optimizer)
    recipe(model, optimizer, batches(3))
    assert [each.state_dict()["step"] for each in (first, second)] == [0, 3]


def test_mistakes_are_named():
    model = build(Predictor)
    with pytest.raises(SettingsError, match="must be a torch Optimizer"):
        protect(model, "adam")
    with pytest.raises(SettingsError, match="holds none of the model's"):
        protect(model, adam(build(Predictor)))
    with pytest.raises(PrecisionError, match=r"call optimizer.step\(\)"):
        protect(model, adam(model)).step()


def test_an_update_inside_the_autocast_leaves_its_cache_as_stock_does():
    def loop(model, optimizer, data):
        for batch in data:
            with autocast(BF16):
                for _ in range(2):
                    F.mse_loss(model(batch["x"]), batch["y"]).backward()
                    optimizer.step()
                    optimizer.zero_grad()

    assert_as_stock(loop)


def test_a_teacher_keeps_its_fast_path_in_a_recorded_step():
    teacher = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(DEVICE).eval()

    def loop(model, optimizer, data):
        seen = []
        for batch in data[:2]:
            with autocast(BF16):
                output = model(batch["x"])
                with torch.no_grad():
                    seen.append(teacher(batch["x"][None])[0, :, :2])
                loss = F.mse_loss(output, seen[-1])
            loss.backward()
            optimizer.step()
        return seen

    assert_as_stock(loop)


def test_a_backward_that_raises_leaves_the_gradients_of_those_before_it():
    def run_out(_):
        raise torch.OutOfMemoryError("mine")

    def loop(model, optimizer, data):
        for index, batch in enumerate(data):
            with autocast(BF16):
                loss = F.mse_loss(output := model(batch["x"]), batch["y"])
            if index == 9:
                output.register_hook(run_out)
            with contextlib.suppress(torch.OutOfMemoryError):
                loss.backward()
            if index % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()

    assert_as_stock(loop)
