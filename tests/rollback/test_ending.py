"""However a run ends or is cut short, it leaves a whole state."""

import math
from pathlib import Path

import pytest

from precision_plugin import Guard
from tests.helpers.kit import actions, adam, batches, build


def guarded(**settings):
    model = build()
    return model, Guard(model, adam(model), dtype="bf16", **settings)


def train(guard, model, data):
    for batch in data:
        guard.step(model, batch)


def test_close_rolls_back_what_the_last_update_spoilt():
    model, guard = guarded()
    train(guard, model, batches(5))
    model.head.bias.data.fill_(math.nan)
    guard.close()
    assert actions(guard) == ["rollback"]
    assert model.head.bias.isfinite().all()


def test_a_hard_last_batch_does_not_cost_the_checkpoint():
    settings, data = {"checkpoint_dir": "good", "checkpoint_every": 60}, batches(60)
    data[-1]["y"] *= 3
    model, guard = guarded(**settings)
    train(guard, model, data)
    assert not guard._run.rollback.loss_is_normal(60)
    guard.close()
    assert guarded(**settings)[1].resume() == 60


def test_the_next_step_finishes_a_rollback_that_was_interrupted():
    class Counter:
        updates, interrupts = 0, 1

        def state_dict(self):
            return {"updates": self.updates}

        def load_state_dict(self, state):
            self.interrupts -= 1
            if self.interrupts >= 0:
                raise KeyboardInterrupt
            self.updates = state["updates"]

    (model, guard), counter = guarded(), Counter()
    guard.register(counter=counter)
    for batch in batches(11):
        counter.updates += guard.step(model, batch).applied
    model.head.bias.data.fill_(math.nan)
    with pytest.raises(KeyboardInterrupt):
        guard.step(model, batch)
    counter.updates = guard.step(model, batch).applied + counter.updates
    (optimizer,) = guard._run.state.optimizers
    assert actions(guard) == ["rollback"]
    assert counter.updates == optimizer.state[model.head.bias]["step"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"ranks": 1', '"ranks": 0'),
        ('"ranks": 1', '"ranks": 10000000000'),
        ('"ranks": 1', '"ranks": "1"'),
        ('"ranks": 1', '"ranks": ' + "[" * 100_000),
        ('"run"', '"rul"'),
    ],
    ids=["no ranks", "too many", "text", "nested", "no run"],
)
def test_an_altered_manifest_is_passed_over(old, new):
    settings = {"checkpoint_dir": "good", "checkpoint_every": 10}
    model, guard = guarded(**settings)
    train(guard, model, batches(20))
    guard.close()
    (manifest,) = Path("good").glob("*-step-20/rank-0/manifest.json")
    manifest.write_text(manifest.read_text().replace(old, new))
    assert guarded(**settings)[1].resume() == 10
