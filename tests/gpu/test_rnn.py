"""cuDNN's RNNs, which run in fp16 under bf16 autocast, and keep their own dropout state."""

import pytest
import torch
from torch import nn

from precision_plugin import Guard
from precision_plugin.replay import rnn_dropout
from tests.helpers.kit import actions, assert_same, build, by_closure, by_own_loop, sgd, train_stock

needs_cudnn = pytest.mark.not_simulated("cuDNN")


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, dropout=0.0, weight=1.0, gain=1.0):
        super().__init__()
        self.rnn = kind(32, 32, num_layers=2, dropout=dropout)
        self.hot, self.weight, self.gain = nn.Linear(32, 32), weight, gain
        self.seen = []

    def forward(self, x):
        hidden = self.rnn(x)[0]
        self.seen.append(hidden.detach().float())
        y = (self.hot(hidden * 100) * self.gain).float() / (100 * self.gain)
        return (y - 1).square().mean() * self.weight


def sequences(count):
    return torch.randn(count, 12, 8, 32, generator=torch.Generator().manual_seed(0)).cuda()


@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize(
    "kind", [nn.RNN, *(pytest.param(each, marks=needs_cudnn) for each in (nn.LSTM, nn.GRU))]
)
def test_a_healthy_rnn_with_dropout_has_the_bits_of_stock(kind, step):
    stock = build(Recurrent, kind, dropout=0.3)
    train_stock(stock, sgd(stock), sequences(5), torch.bfloat16)
    model = build(Recurrent, kind, dropout=0.3)
    guard = Guard(model, sgd(model), dtype="bf16")
    for batch in sequences(5):
        step(guard, model, batch)
    assert actions(guard) == []
    assert_same(model, stock)


def test_a_failed_search_for_the_dropout_state_leaves_the_run_as_stock(monkeypatch):
    def no_room(device):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(rnn_dropout, "_one_layer", no_room)
    test_a_healthy_rnn_with_dropout_has_the_bits_of_stock(nn.RNN, by_closure)


@needs_cudnn
@pytest.mark.parametrize("step", [by_closure, by_own_loop])
@pytest.mark.parametrize("faulty", [0, 2])
def test_a_replay_draws_the_masks_of_its_attempt_and_later_steps_those_of_stock(faulty, step):
    stock = build(Recurrent, dropout=0.5)
    train_stock(stock, sgd(stock, 0), sequences(4), torch.float16, init_scale=16)
    model, seen = build(Recurrent, dropout=0.5), []
    model.rnn.register_forward_hook(lambda *call: seen.append(call[2][0].detach().float()))
    guard = Guard(
        model, sgd(model, 0), dtype="fp16", init_scale=16, audit=False, snapshot_every=None
    )
    for index, batch in enumerate(sequences(4)):
        if index == faulty:
            model.hot.weight.data *= 1e5
            model.weight = 1e-10
        seen.clear()
        assert step(guard, model, batch).applied
        assert len(seen) > 1 or index != faulty
        torch.testing.assert_close(seen[0], stock.seen[index], atol=0, rtol=0)
        torch.testing.assert_close(seen[-1], stock.seen[index], atol=2e-3, rtol=0)


@needs_cudnn
def test_gradients_that_vanish_in_an_lstm_under_bf16_are_restored():
    def gradient(model):
        return torch.cat([weight.grad.flatten() for weight in model.rnn.parameters()])

    (batch,) = sequences(1)
    exact, stock, model = (build(Recurrent, weight=1e-6) for _ in range(3))
    exact(batch).backward()
    with torch.autocast("cuda", torch.bfloat16):
        stock(batch).backward()
    if torch.allclose(gradient(stock), gradient(exact), atol=0.05 * gradient(exact).max().item()):
        pytest.skip("this torch runs the LSTM in bf16")
    optimizer, found = sgd(model), []
    optimizer.register_step_pre_hook(lambda *_: found.append(gradient(model)))
    guard = Guard(model, optimizer, dtype="bf16")
    guard.step(model, batch)
    assert (found[0] - gradient(exact)).norm() < 0.05 * gradient(exact).norm(), guard.incidents
