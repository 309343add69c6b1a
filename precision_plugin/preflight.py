"""`audit`: ask before a long run."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from precision_plugin import nested
from precision_plugin.diagnosis import error_kinds
from precision_plugin.diagnosis.boundaries import Recording, errors
from precision_plugin.diagnosis.products import QuickProducts
from precision_plugin.diagnosis.rehearsal import Rehearsal
from precision_plugin.diagnosis.replay import MicroBatch, Replay
from precision_plugin.diagnosis.search import NoRepair, find_repair
from precision_plugin.diagnosis.silent import find_silent_faults
from precision_plugin.diagnosis.untouched import untouched
from precision_plugin.errors import PrecisionError, SettingsError
from precision_plugin.isolation import undo
from precision_plugin.isolation.inputs import InplaceEditTracker, Inputs
from precision_plugin.isolation.save_point import Isolation
from precision_plugin.model import Models, ModelTree, lineage
from precision_plugin.numerics import gradients
from precision_plugin.numerics.regions import Regions, promoted_in
from precision_plugin.ranks import ALONE
from precision_plugin.reporting import messages
from precision_plugin.reporting.audit_table import Audit, ModuleAudit
from precision_plugin.runtime import validation
from precision_plugin.runtime.dtype_selection import DtypeSelection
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
    rewind = undo.chain_undo(
        undo.capture_rng(tree.devices),
        undo.capture_buffers(tree.names),
        undo.capture_metrics(filter(undo.is_metric, tree.names)),
    )

    def forward() -> Tensor:
        gradients.discard(leaves)
        with regions.autocast():
            return _loss_in(loss_fn(batch))

    with torch.enable_grad(), ExitStack() as stack:
        stack.callback(regions.close)
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
        return _audit(Rehearsal(regions, forward, {"batch": batch}, rewind), leaves)


def _audit(rehearsal: Rehearsal, leaves: list[Tensor]) -> Audit:
    regions, notes = rehearsal.regions, []
    plain, exact = rehearsal.take({}), rehearsal.reference()
    if plain.error is not None and not error_kinds.may_be_precision(plain.error):
        raise plain.error
    if exact.error is not None:
        raise PrecisionError(
            f"There is no fp32 run to compare with: {exact.error}"
        ) from exact.error
    if not exact.is_sound:
        raise PrecisionError("The loss is not finite in fp32, so the cause is not precision.")

    if (failure := _repair_what_is_not_finite(rehearsal, leaves)) is not None:
        notes.append(messages.no_repair(failure))
    half = rehearsal.take(regions.plan) if regions.plan else plain
    if half.is_sound:
        regions.apply(find_silent_faults(rehearsal, half, exact.recording)[0])
    underflow, note = _underflow(rehearsal, leaves)

    promoted = promoted_in(regions.plan)
    exclude = [name for name in promoted if set(lineage(name)[1:]).isdisjoint(promoted)]
    rows = _by_module(plain.recording, exact.recording, underflow)
    return Audit(regions.dtype, exclude, rows, [*notes, note])


def _repair_what_is_not_finite(rehearsal: Rehearsal, leaves: list[Tensor]) -> NoRepair | None:
    """Put in force the plan that healing would reach on this batch."""
    regions, inputs = rehearsal.regions, Inputs(rehearsal.values, InplaceEditTracker())
    batch = MicroBatch(rehearsal.forward, inputs, rehearsal.rewind)
    replay = Replay(Isolation(regions.tree), ALONE, [batch], rehearsal.rewind, lambda: leaves)
    with ExitStack() as stack:
        stack.callback(rehearsal.rewind)
        stack.enter_context(QuickProducts())
        for scale in (None, 1.0) if any(leaf.requires_grad for leaf in leaves) else (None,):
            with untouched(regions.tree, inputs):
                finding = None if replay.probe(scale).ok else find_repair(replay, regions, scale)
            if isinstance(finding, NoRepair):
                return finding
            if finding is not None:
                regions.apply(finding.plan)
    return None


def _underflow(rehearsal: Rehearsal, leaves: list[Tensor]) -> tuple[dict[str, float], str]:
    """Measure at the loss scale that a run would begin with. Also return a note on that."""
    regions = rehearsal.regions
    scale = Settings.init_scale if regions.dtype == torch.float16 else 1.0
    half = rehearsal.take(regions.plan, scale)
    while scale > 1 and not math.isfinite(gradients.read(ALONE, (), leaves)[1]):
        half = rehearsal.take(regions.plan, scale := scale / 2)
    exact = rehearsal.reference(scale)
    if (error := half.error or exact.error) is not None:
        return {}, f"Underflow was not measured: {error}".partition("\n")[0]
    shares: dict[str, float] = {}
    for boundary, sample in half.recording.items():
        wanted = exact.recording[boundary].gradient if boundary in exact.recording else None
        if sample.gradient is None or wanted is None or wanted.shape != sample.gradient.shape:
            continue
        tiny = (wanted != 0) & (wanted.abs() < torch.finfo(regions.dtype).tiny)
        lost = tiny & (sample.gradient == 0)
        share, name = float(lost.sum()) / max(int(wanted.count_nonzero()), 1), boundary.giver.module
        shares[name] = max(shares.get(name, 0), share)
    return shares, f"Underflow is at loss scale {scale:,.0f}, after any repair."


def _by_module(
    half: Recording, exact: Recording, underflow: Mapping[str, float]
) -> dict[str, ModuleAudit]:
    measured = errors(half, exact)
    peaks: dict[str, float] = defaultdict(float)
    worst: dict[str, float] = {}
    for boundary, sample in exact.items():
        if boundary.is_result:
            name = boundary.giver.module
            peaks[name] = max(peaks[name], sample.peak)
            if boundary in measured:
                worst[name] = max(worst.get(name, 0), measured[boundary])
    limit = torch.finfo(torch.float16).max
    return {
        name: ModuleAudit(worst.get(name), limit / peak if peak else math.inf, underflow.get(name))
        for name, peak in peaks.items()
    }


def _admit(tree: ModelTree, settings: Settings) -> torch.dtype:
    """Refuse what cannot be audited, and return the dtype."""
    if tree.wrappers.ddp or tree.wrappers.fsdp:
        raise SettingsError("Call audit() before the model is wrapped in DDP or FSDP.")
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
