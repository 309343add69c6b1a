"""The least that a training driver must do to audit a step."""

from contextlib import closing

import torch

from precision_plugin.auditing.repairs import search
from precision_plugin.auditing.shadow_pass import ShadowPass
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import ALONE
from precision_plugin.numerics.regions import Regions, promoted_in
from tests.helpers.kit import batches

FP16, BF16 = torch.float16, torch.bfloat16


class Audited:
    """Shadows one step of `model`, and searches. `calls` counts the runs of the model."""

    def __init__(
        self,
        model,
        batch=None,
        dtype=FP16,
        *,
        scale=None,
        backward=True,
        exclude=(),
        kind=ShadowPass,
        budget=None,
        ranks=ALONE,
        max_scale=2.0**24,
    ):
        self.model, self.batch = model, batches(1)[0] if batch is None else batch
        self.tree = ModelTree(model)
        self.regions = Regions(self.tree, dtype, list(exclude))
        self.calls = 0
        self._rng = torch.get_rng_state()
        self._buffers = {name: each.clone() for name, each in self.tree.buffers().items()}
        scale = scale or (256.0 if dtype == FP16 else 1.0)
        with closing(kind(self.tree, dtype, budget)) as shadow:
            self.loss = self._run(shadow, scale if backward else None)
            self.measurement = shadow.measurement()
        self.verdict = search(
            self.measurement, self._rerun, self.regions, ranks, max_scale=max_scale
        )
        self.promoted, self.findings = promoted_in(self.verdict.plan), self.verdict.findings

    def _run(self, shadow, scale):
        self.calls += 1
        with shadow.watching(), self.regions.autocast():
            loss = self.model(self.batch)
        shadow.note_result(loss)
        if scale is not None:
            with shadow.watching(scale):
                (loss.float() * scale).backward()
        return loss.detach()

    def _rerun(self, shadow, scale):
        torch.set_rng_state(self._rng)
        self.model.zero_grad()
        self.tree.wrappers.reshard()
        for name, buffer in self.tree.buffers().items():
            buffer.data.copy_(self._buffers[name])
        try:
            self._run(shadow, scale)
        except Exception as error:
            return error
        return None


def unwatched(model, batch=None, dtype=FP16):
    """Return the loss of the same step with no audit."""
    with Regions(ModelTree(model), dtype, []).autocast():
        loss = model(batches(1)[0] if batch is None else batch)
    (loss.float() * (256.0 if dtype == FP16 else 1.0)).backward()
    return loss.detach()


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def worst_output(measurement):
    return max(each.error for each in measurement.handovers if not each.giver.backward)
