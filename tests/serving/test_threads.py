"""A served model beside other threads: its own workers, other requests, and samplers."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from precision_plugin import is_replaying, protect
from precision_plugin.serving import lock
from tests.helpers.kit import DEVICE, LOUD, Apply, Predictor, batches, build

X = batches(1)[0]["x"].half()
DRAWS = {"torch": lambda: torch.rand(()).item(), "python": random.random, "numpy": np.random.rand}


def served(model):
    return model.half().eval().requires_grad_(False)


def by_pool(jobs):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda job: job(), jobs))


def by_bare_lock(jobs):
    """The caller waits in C, so its stack does not show that it is waiting."""
    results, done = [], threading.Lock()
    done.acquire()
    threading.Thread(target=lambda: (results.extend(job() for job in jobs), done.release())).start()
    done.acquire()
    return results


class Ensemble(nn.Module):
    def __init__(self, spread, gain=1.0):
        super().__init__()
        self.members, self.spread = nn.ModuleList([Predictor(), Predictor(gain)]), spread

    def forward(self, x):
        return sum(self.spread([lambda member=member: member(x) for member in self.members]))


def answers(model, requests=1):
    results = []
    threads = [
        threading.Thread(target=lambda: results.extend(model(X) for _ in range(3)), daemon=True)
        for _ in range(requests)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(results) == 3 * requests, "a call did not return"
    return results


@pytest.mark.parametrize("requests", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"exclude": ["members.1.head"], "heal": False}], ids=str)
def test_a_forward_that_waits_for_workers_answers(settings, requests):
    model = served(build(Ensemble, by_pool))
    expected = model(X)
    protect(model, **settings)
    for output in answers(model, requests):
        tolerance = 1e-2 if settings else 0
        torch.testing.assert_close(output.half(), expected, atol=tolerance, rtol=0)


def test_so_does_one_whose_wait_cannot_be_seen(monkeypatch):
    monkeypatch.setattr(lock, "_STALLED_AFTER", 0.2)
    model = served(build(Ensemble, by_bare_lock))
    expected = model(X)
    protect(model)
    assert all(torch.equal(output, expected) for output in answers(model))


@pytest.mark.parametrize("requests", [1, 3])
def test_an_overflow_in_a_worker_is_healed(requests):
    model = served(build(Ensemble, by_pool, gain=LOUD))
    assert not model(X).isfinite().all()
    expected = model.float()(X.float())
    guard = protect(model.half())
    for output in answers(model, requests):
        torch.testing.assert_close(output.float(), expected, atol=2e-2, rtol=0)
    assert guard.promoted
    assert all(name.startswith("members.1") for name in guard.promoted)


@contextmanager
def sampler(draw):
    """Yield what has another thread, which lives all along, draw a number."""
    with ThreadPoolExecutor(1) as pool:
        drawn = [pool.submit(draw).result()]
        yield drawn, lambda: drawn.append(pool.submit(draw).result())


@pytest.mark.parametrize("generator", DRAWS)
@pytest.mark.parametrize("healthy_calls", [0, 2])
def test_no_number_of_another_threads_comes_twice(generator, healthy_calls):
    with sampler(DRAWS[generator]) as (drawn, draw):
        model = served(build(Predictor, gain=30, middle=Apply(lambda x: draw() or x)))
        guard = protect(model)
        for _ in range(healthy_calls):
            model(X)
        assert model(X * 1e4).isfinite().all()
        draw()
    assert guard.promoted
    assert len(set(drawn)) == len(drawn) > 3


@pytest.mark.parametrize("beside_a_thread", [False, True])
def test_a_healed_call_that_draws_leaves_the_generator_where_stock_does(beside_a_thread):
    def run(protected):
        model = served(build(Predictor, gain=LOUD, middle=Apply(lambda x: x + torch.rand_like(x))))
        guard = protect(model) if protected else None
        with sampler(int) if beside_a_thread else torch.no_grad():
            output = model(X)
        return guard, output, torch.rand(2, device=DEVICE).tolist()

    (_, _, expected), (guard, output, after) = run(False), run(True)
    assert (bool(guard.promoted), bool(output.isfinite().all()), after) == (True, True, expected)


@pytest.mark.parametrize("who_draws", ["the model", "another thread"])
def test_draws_do_not_make_calls_take_turns(who_draws):
    barrier = threading.Barrier(2)
    with sampler(DRAWS["torch"]) as (_, elsewhere):
        meanwhile = [DRAWS["torch"] if who_draws == "the model" else elsewhere]
        pause = lambda x: (is_replaying() or meanwhile[0](), x)[1]  # noqa: E731
        protect(model := served(build(Predictor, middle=Apply(pause))))
        answers(model)
    meanwhile[0] = lambda: barrier.wait(20)
    answers(model, requests=2)
    assert not barrier.broken
