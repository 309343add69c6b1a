"""`audit`: ask before a long run."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision_plugin.auditing.measurement import Measurement
from precision_plugin.auditing.module_outputs import OutputFigures, OutputPass
from precision_plugin.auditing.quick_products import QuickHalfProducts
from precision_plugin.auditing.replays import keeping_real_run, rerun
from precision_plugin.auditing.suspects import Harm
from precision_plugin.base import nested
from precision_plugin.base.model import ROOT, Models, ModelTree, lineage
from precision_plugin.base.ranks import ALONE
from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.healing.failsafe import GuardFailure
from precision_plugin.healing.healer import Backward, Healer, Unhealed
from precision_plugin.numerics import gradients
from precision_plugin.numerics.regions import Regions, Scope, promoted_in
from precision_plugin.policy import validation
from precision_plugin.policy.dtype_selection import DtypeSelection
from precision_plugin.replay.inputs import EditHistory, Inputs
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import chain_undo
from precision_plugin.reporting import audit_messages
from precision_plugin.reporting.audit_table import Audit, ModuleAudit
from precision_plugin.settings import Settings


def audit(
    model: Models, loss_fn: Callable[[Any], Any], batch: Any, *, dtype: Any = "auto"
) -> Audit:
    """Compare one batch in half precision and in fp32, module by module. Nothing is changed.

    Print the result for a table. Its `exclude` is the list of modules to keep in fp32.

    Args:
        model: A module, or a dict of modules by name, not yet wrapped in DDP or FSDP.
        loss_fn: Called on `batch`, several times. It returns what `Guard.step` expects.
        batch: A real batch. What overflows depends on the data.
        dtype: "fp16", "bf16", or "auto" for what the hardware would be given.
    """
    tree = ModelTree(model)
    regions = Regions(tree, _admit(tree, Settings.parse({"dtype": dtype})), [])
    leaves = [*tree.parameters.values(), *(t for t in nested.tensors(batch) if t.is_leaf)]

    def forward() -> Tensor:
        gradients.discard(leaves)
        with regions.autocast():
            return _loss_in(loss_fn(batch))

    inputs = Inputs({"batch": batch}, EditHistory())
    isolation = Isolation(tree)
    micro_batch = MicroBatch(forward, inputs, isolation.capture_rng())
    replay = Replay(isolation, ALONE, [micro_batch], chain_undo(), lambda: leaves)
    with torch.enable_grad(), closing(regions), keeping_real_run(replay, with_gradients=True):
        try:
            return _Preflight(regions, replay, any(leaf.requires_grad for leaf in leaves)).run()
        finally:
            inputs.restore()


class _TableRun(NamedTuple):
    """One pass, with the figures of each module. If it raised, they go as far as it got."""

    outputs: dict[str, OutputFigures]
    measurement: Measurement
    error: Exception | None

    @property
    def is_finite(self) -> bool:
        return self.error is None and self.measurement.result_is_finite


class _Preflight:
    """Heals what raises or is not finite, then the forward, and then the backward."""

    def __init__(self, regions: Regions, replay: Replay, trains: bool) -> None:
        self.regions, self.replay, self.trains = regions, replay, trains
        self.healer = Healer(lambda: regions)
        self.notes: list[str] = []

    def run(self) -> Audit:
        plain = self.measure(None)
        exact = plain if plain.is_finite else self.measure_in_fp32(plain)
        if plain.measurement.float8_modules:
            self.notes.append(audit_messages.float8_not_audited(plain.measurement.float8_modules))
        self.heal_what_is_not_finite()
        half = self.measure(None) if self.regions.plan else plain
        if half.is_finite:
            self.heal_what_is_silent(half.measurement)
        backward = self.audit_backward() if self.trains else {}

        limit, rows = torch.finfo(torch.float16).max, {}
        for name, figures in (plain.outputs | exact.outputs).items():
            rows[name] = ModuleAudit(
                plain.outputs[name].error if name in plain.outputs else None,
                limit / figures.peak if figures.peak else math.inf,
                backward[name].underflow if name in backward else None,
            )
        promoted = promoted_in(self.regions.plan)
        exclude = [name for name in promoted if set(lineage(name)[1:]).isdisjoint(promoted)]
        return Audit(self.regions.dtype, exclude, rows, list(dict.fromkeys(self.notes)))

    def measure(self, scale: float | None) -> _TableRun:
        with closing(OutputPass(self.regions.tree, self.regions.dtype)) as shadow:
            error = rerun(self.replay, shadow, scale)
            return _TableRun(shadow.outputs, shadow.measurement(), error)

    def measure_in_fp32(self, half: _TableRun) -> _TableRun:
        """Refuse a batch that fails whatever the precision."""
        with self.regions.trying({ROOT: Scope.TREE}):
            exact = self.measure(None)
        if half.error is not None and exact.error is not None:
            if (
                type(half.error) is type(exact.error)
                and half.outputs.keys() == exact.outputs.keys()
            ):
                raise half.error
            raise PrecisionError(
                f"There is no fp32 run to compare with: {exact.error}"
            ) from half.error
        if exact.error is None and not exact.is_finite:
            raise PrecisionError("The loss is not finite in fp32, so the cause is not precision.")
        return exact

    def heal_what_is_not_finite(self) -> None:
        """Put in force the plan that healing would reach on this batch."""
        for backward in (None, Backward()) if self.trains else (None,):
            try:
                with QuickHalfProducts():
                    outcome = self.replay.probe(backward.scale if backward else None)
                    found = self.healer.heal(self.replay, outcome, backward)
            except GuardFailure as failure:
                found = Unhealed(str(failure))
            if isinstance(found, Unhealed):
                self.notes.append(found.cause)
                return

    def heal_what_is_silent(self, measurement: Measurement) -> None:
        verdict = self.healer.audit(self.replay, measurement, may_raise_scale=True).verdict
        self.regions.apply(verdict.plan)
        for finding in verdict.findings:
            if finding.scale is not None or finding.harm is Harm.BUFFER:
                self.notes.append(audit_messages.advised(finding, self.regions.tree))
        if (cause := measurement.failure or verdict.unsettled) is not None:
            self.notes.append(f"The audit is incomplete: {cause}")

    def audit_backward(self) -> dict[str, OutputFigures]:
        """Measure at the loss scale that a run would begin with, and then heal."""
        scale = Settings.init_scale if self.regions.dtype == torch.float16 else 1.0
        with QuickHalfProducts():
            while scale > 1 and not self.replay.probe(scale).ok:
                scale /= 2
        half = self.measure(scale)
        if half.error is not None:
            self.notes.append(f"Underflow was not measured: {half.error}".partition("\n")[0])
            return {}
        self.notes.append(f"Underflow is at loss scale {scale:,.0f}, with the forward repaired.")
        self.heal_what_is_silent(half.measurement)
        return half.outputs


def _admit(tree: ModelTree, settings: Settings) -> torch.dtype:
    """Refuse what cannot be audited, and return the dtype."""
    if tree.wrappers.ddp or tree.wrappers.has_dtensors:
        raise SettingsError("Call audit() before the model is split, or wrapped in DDP or FSDP.")
    validation.check_model(tree, settings)
    if any(map(torch.nn.parameter.is_lazy, tree.parameters.values())):
        raise SettingsError("The model has lazy weights. Run it once before audit().")
    dtype = DtypeSelection(settings, [tree.device], ALONE).dtype
    if dtype == torch.float32:
        raise SettingsError(
            'The dtype here is fp32, so there is nothing to compare. Pass dtype="fp16" or "bf16".'
        )
    return dtype


def _loss_in(returned: Any) -> Tensor:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    loss = loss[0] if isinstance(loss, tuple) and loss else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise PrecisionError("loss_fn must return a scalar loss, or (loss, anything).")
    return loss
