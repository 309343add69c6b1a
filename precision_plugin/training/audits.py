"""When a run that trains is audited."""

import torch

from precision_plugin.base.model import ROOT
from precision_plugin.healing.audit_schedule import AuditSchedule
from precision_plugin.healing.auditor import AuditedPass, Auditor
from precision_plugin.numerics.regions import Scope
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.replay import Replay
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.training.counters import Counters


class AuditTimes:
    """Adds to an `AuditSchedule` the states of a run in which an audit would be wasted or wrong."""

    def __init__(
        self, auditor: Auditor, precision: Precision, counters: Counters, rollback: RollbackManager
    ) -> None:
        self._auditor, self._precision = auditor, precision
        self._counters, self._rollback = counters, rollback
        self.of_loss_function = AuditSchedule()
        """Each kind of model call has a schedule of its own."""

    def is_due(self, schedule: AuditSchedule) -> bool:
        counters, regions = self._counters, self._precision.regions
        scale = counters.lowest_of_scalers or counters.scale.value
        if not schedule.is_due(counters.step, regions.plan, scale):
            return False
        if not self._auditor.is_on or torch.is_inference_mode_enabled():
            return False
        all_fp32 = ROOT in regions.excluded or regions.plan.get(ROOT) in (Scope.TREE, Scope.FORCED)
        # Weights that are blowing up are inexact too, and promotions would only hide that.
        return not all_fp32 and self._rollback.loss_is_normal(counters.step)

    def begin_loss_function(self, replay: Replay) -> AuditedPass | None:
        """Call if its schedule is due. Returns the pass that is to watch it."""
        modules, now = self._precision.tree.with_wrappers(), self._counters.step
        return self._auditor.begin(self.of_loss_function, now, modules, replay, backward=True)
