"""Whatever faults come in whatever order, no non-finite weight is kept or saved."""

import math
import shutil
import tempfile
from pathlib import Path

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from precision_plugin import Guard, RecoveryError
from precision_plugin.base import nested
from tests.helpers.kit import adam, batches, build, by_closure, by_own_loop

DATA = batches(8)
POISON = st.sampled_from([math.nan, math.inf, -math.inf])


def finite(value):
    return all(tensor.isfinite().all() for tensor in nested.tensors(value))


class Faults(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.guard = Path(tempfile.mkdtemp()), None

    def teardown(self):
        if self.guard:
            self.guard.close()
        shutil.rmtree(self.folder)

    @initialize(
        dtype=st.sampled_from(["fp16", "bf16"]),
        step=st.sampled_from([by_closure, by_own_loop]),
        every=st.integers(1, 3),
    )
    def begin(self, dtype, step, every):
        self.step = step
        self.settings = {"dtype": dtype, "snapshot_every": every, "checkpoint_every": 2}
        self.restart()

    @rule()
    def restart(self):
        if self.guard:
            self.guard.close()
        self.model = build(gain=30, batch_norm=True, dropout=0.1)
        self.optimizer = adam(self.model)
        self.guard = Guard(
            self.model, self.optimizer, checkpoint_dir=self.folder, max_skips=4, **self.settings
        )
        self.guard.resume()
        assert finite([self.model.state_dict(), self.optimizer.state_dict()])
        self.train(1)

    def meet(self, batch):
        """A step is applied only to finite weights, and one that is undone leaves all finite."""
        was_finite, earlier = finite(list(self.model.parameters())), len(self.guard.incidents)
        try:
            applied = self.step(self.guard, self.model, batch).applied
        except RecoveryError:
            applied = False
        done = [each.action for each in self.guard.incidents[earlier:]]
        assert was_finite or "rollback" in done
        # An overflow of the scale takes its course as in stock, through the statistics too.
        assert applied or done[-1:] == ["rescale"] or finite(self.model.state_dict())

    @rule(count=st.integers(1, 4))
    def train(self, count):
        for batch in DATA[:count]:
            self.meet(batch)

    @rule(value=POISON, field=st.sampled_from("xy"))
    def bad_batch(self, value, field):
        self.meet(DATA[4] | {field: DATA[4][field] * value})

    @rule(factor=st.sampled_from([1e3, 1e5, 1e20]), field=st.sampled_from("xy"))
    def overflow(self, factor, field):
        self.meet(DATA[5] | {field: DATA[5][field] * factor})

    @rule(value=POISON, which=st.integers(0, 9))
    def poison_a_weight(self, value, which):
        list(self.model.parameters())[which].data.view(-1)[0] = value

    @precondition(lambda self: self.optimizer.state)
    @rule(value=POISON, key=st.sampled_from(["exp_avg", "exp_avg_sq"]))
    def poison_the_optimizer(self, value, key):
        self.optimizer.state[self.model.hot.weight][key][0, 0] = value

    @invariant()
    def what_is_kept_and_saved_is_finite(self):
        rollback = self.guard._run.rollback
        rollback.store.wait()
        assert finite([snapshot.copy.value for snapshot in rollback.snapshots._kept])
        assert finite([torch.load(file) for file in self.folder.rglob("state.pt")])


TestFaults = Faults.TestCase
TestFaults.settings = settings(max_examples=40, stateful_step_count=20)
