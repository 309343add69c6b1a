"""One protected run: it makes the parts, hands each the others that it needs, and ends them.

Only the adapters and the three drivers know a `Run`, which `make lint` checks. Everything else is
given what it uses.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.auditing.half_buffers import widen_buffers
from precision_plugin.base.model import Models, ModelTree
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.base.signals import in_signal_handler
from precision_plugin.calls import ownership
from precision_plugin.errors import PrecisionError, RecoveryError
from precision_plugin.healing.auditor import Auditor
from precision_plugin.healing.failsafe import Failsafe
from precision_plugin.healing.healer import Healer
from precision_plugin.numerics.regions import Regions, promoted_in
from precision_plugin.numerics.twins import holds_a_twin
from precision_plugin.policy import master_weights, validation
from precision_plugin.policy.precision import Precision
from precision_plugin.policy.recasts import Recasts
from precision_plugin.replay.inputs import EditHistory
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting.incidents import IncidentLog, metrics, speak_for
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.training_state import Stateful, TrainingState
from precision_plugin.settings import Settings
from precision_plugin.training.audits import AuditTimes
from precision_plugin.training.counters import Counters
from precision_plugin.training.drops import DropHandler
from precision_plugin.training.headroom import HeadroomWatch
from precision_plugin.training.host import Host
from precision_plugin.training.observed_drops import ObservedDrops
from precision_plugin.training.overflows import HarmlessLosses, Overflows
from precision_plugin.training.promotions import PromotionLog
from precision_plugin.training.step import Ledger
from precision_plugin.training.step_healer import StepHealer
from precision_plugin.training.triage import Triage
from precision_plugin.training.update import Updater


class Run:
    """There is one for each run and rank."""

    def __init__(
        self,
        models: Models,
        settings: Settings,
        *,
        log: IncidentLog | None = None,
        patches: Patches | None = None,
        more_to_come: bool = False,
        make_state: Callable[[ModelTree, Ranks], TrainingState] = TrainingState,
    ) -> None:
        """With `more_to_come`, models and optimizers may be added until the next step begins."""
        self.settings = settings
        self.log = log or IncidentLog()
        self.log.is_observing = settings.observe
        self.patches = patches or Patches()
        self.host = Host()
        self.tree = ModelTree(models)
        ownership.take_over(self.tree.names, to_training=True)
        self.ranks = Ranks.world(settings.alone)
        speak_for(self.ranks.rank)
        validation.check_ranks(self.tree, settings, self.ranks)
        self._waiting_optimizers: list[Optimizer] | None = [] if more_to_come else None
        self.micro_batches_communicate: bool | None = None
        """Whether the early ones of the last accumulation needed the other ranks."""
        self.state = make_state(self.tree, self.ranks)
        self.precision = Precision(
            self.tree,
            settings,
            self.ranks,
            needs_autocast=self.state.needs_autocast,
            complete=not more_to_come,
        )
        self._make_parts()
        self._told_at = self.counters.step
        self._begun_at: int | None = None
        self.ranks.news["incident"] = lambda: bool(self.log.listeners.waiting)
        self._after_rescan(dtype_before=None)
        ownership.add(self.precision)

    def _make_parts(self) -> None:
        settings, log, ranks = self.settings, self.log, self.ranks
        state, precision = self.state, self.precision
        self.counters = counters = Counters(settings)
        self.isolation = isolation = Isolation(self.tree)
        self.failsafe = failsafe = Failsafe(log, ranks, lambda: counters.step)

        # Going back.
        self.rollback = rollback = RollbackManager(
            state, settings, isolation.capture_effects, self.guard_state, failsafe, log
        )
        self.drops = drops = (ObservedDrops if settings.observe else DropHandler)(
            settings, counters, precision, state, rollback, log, failsafe, self.guard_state
        )

        # Healing.
        healer = Healer(lambda: precision.regions, settings.heal, settings.observe)
        self.promotions = promotions = PromotionLog(precision, counters, ranks, log)
        watch = HeadroomWatch(precision, counters, ranks, log)
        self.auditor = Auditor(precision, healer, failsafe, promotions, settings.audit, watch.note)
        self.audit_times = AuditTimes(self.auditor, precision, counters, rollback)
        self.overflows = overflows = Overflows(counters, state, ranks, log)
        self.harmless_losses = harmless = HarmlessLosses(log)
        step_healer = StepHealer(
            healer,
            precision,
            counters,
            state,
            rollback,
            drops,
            overflows,
            harmless,
            promotions,
            log,
        )
        self.triage = Triage(step_healer, counters, state, drops, overflows, harmless, failsafe)

        # Ending a step.
        self._compensation = master_weights.Compensation(self.tree, settings, ranks)
        self.recasts = recasts = Recasts(self.tree, settings, log, lambda: counters.step)
        self.updater = updater = Updater(state, counters, rollback, self._compensation, recasts)
        self.ledger = Ledger(
            counters, state, isolation, updater, rollback, drops, overflows, promotions, watch, log
        )
        self.batch_history = EditHistory()
        """What the loss function does to its batch."""

    @property
    def regions(self) -> Regions:
        return self.precision.regions

    @property
    def is_in_step(self) -> bool:
        return self._begun_at == self.counters.step

    # What adapters call.

    def bind(self, host: Host) -> None:
        """Say what the framework supplies, in place of anything that was said before."""
        before, self.host = self.host, host
        self.state.schedulers = list(host.schedulers)
        self.state.registered.update(host.averages)
        self.isolation.owners, self.isolation.capture_logs = host.owners, host.capture_logs
        self.isolation.rescan()
        self.ledger.rescue_dir = host.rescue_dir
        self.rollback.latecomers.checkpointed = host.checkpointed
        self.rollback.use_reader(host.reader)
        if (before.wrappers, before.sharding) != (host.wrappers, host.sharding):
            self.tree.set_outer(host.wrappers, host.sharding)

    def add_model(self, name: str, model: nn.Module) -> None:
        """Add a model, or replace the one of that name. Call `set_optimizers` too."""
        self.tree.roots[name] = model
        self.rescan_model()

    def add_auxiliary(self, name: str, model: nn.Module) -> None:
        """Add a model that is used but not trained. It is never upcast, saved or rolled back."""
        while name in self.tree.modules:
            name += "_"
        self.tree.auxiliaries[name] = model
        self.rescan_model()

    def set_optimizers(self, optimizers: Sequence[Optimizer], more_to_come: bool = False) -> None:
        """Train with these from now on, or with `more_to_come` from the next step."""
        self._waiting_optimizers = list(optimizers) if more_to_come else None
        if more_to_come:
            self._compensation.add(optimizers)
            return
        self._prepare(optimizers)
        self.rollback.forget_snapshots(self.counters.step)  # they do not cover these optimizers

    def register(self, objects: dict[str, Stateful]) -> None:
        """A metric is also put back for a replay, and a copy of a model gets its promotions."""
        self.state.registered.update(objects)
        modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        self.isolation.registered = [*self.isolation.registered, *modules.values()]
        self.isolation.rescan()
        for name, module in modules.items():
            if module not in self.tree.names and holds_a_twin(self.tree, module):
                self.add_auxiliary(name, module)
        self.rollback.take_in_objects(objects)

    def rescan_model(self) -> None:
        """Read the model again, since it has moved, gained a part or been wrapped."""
        before = self.precision.dtype
        tops = self.tree.tops.values()
        modules = {module for top in tops for module in top.modules()}
        ownership.take_over(modules, to_training=True, by=self.precision)
        self.precision.rescan(complete=self._waiting_optimizers is None)
        self._after_rescan(before)

    def before_save(self) -> None:
        """Roll back damaged weights, on all ranks, and tell `rollback.keeper` of any doubt."""
        rollback, ledger = self.rollback, self.ledger
        if in_signal_handler():  # see [Note: signal handlers]
            rollback.keeper.has_doubt = True
        elif self.check_state():
            evidence = ledger.evidence(ledger.latest)
            if (drop := rollback.check_before_save(self.counters.step, evidence)) is not None:
                self.drops.roll_back(drop)

    def before_lone_save(self) -> str | None:
        """The same where other ranks may not be saving. Returns why nothing should be saved."""
        if (drop := self.drops.find_nonfinite_state(ALONE)) is not None:
            return drop.cause
        self.rollback.keeper.has_doubt = self.rollback.looks_wrong(self.counters.step)
        return None

    def after_load(self, step: int | None = None) -> None:
        """The framework has loaded weights, which no earlier snapshot may undo."""
        if step is not None:
            self.counters.jump_to(step)
        self.state.rescan()
        self.rollback.reset()
        self.ledger.latest = None

    def after_resume(self, path: str | os.PathLike[str], has_optimizer: bool = True) -> None:
        """The framework has finished loading from `path`, which a rollback may load again."""
        self.rollback.find_averages()
        self.rollback.keeper.note_resumed(path, has_optimizer)

    def guard_state(self) -> GuardState:
        return GuardState(
            step=self.counters.step,
            dtype=self.precision.dtype,
            hardware=self.precision.selection.hardware,
            scale=self.counters.scale,
            plan=self.regions.plan,
            lr_factor=self.counters.lr_factor,
            budgets=self.counters.budgets,
            counts={} if self.settings.observe else dict(self.log.counts),
            hold=self.rollback.keeper.to_store(),
        )

    def load_guard_state(self, saved: GuardState) -> None:
        self.refresh_if_moved()
        saved.check_against(self.tree)
        if self.settings.observe:  # it may be from a protected run, whose repairs are not made here
            saved = replace(saved, plan={}, lr_factor=1.0, counts=dict(self.log.counts))
        if not self.settings.follows_autocast:  # or the dtype is yet to be seen, and is the user's
            self.precision.selection.announce_change(saved.dtype, saved.hardware)
        self.counters.load(saved.step, saved.lr_factor, saved.budgets)
        if saved.dtype == self.precision.dtype:
            self.counters.restore_scale(saved.scale)
        self.regions.apply(saved.plan)
        self.log.resume(saved.step, saved.counts, promoted_in(saved.plan), self.counters.lr_factor)
        self.rollback.reset(saved)

    def resume(self) -> int | None:
        """Load the newest whole checkpoint in `checkpoint_dir`, and return its step."""
        self._take_new_optimizers()
        if (step := self.rollback.resume(self.load_guard_state)) is not None:
            self.state.discard_gradients()
        return step

    def roll_back(self) -> int:
        """Go back to the last good state between two steps, and return its step."""
        self.refresh_if_moved()
        self._take_new_optimizers()
        if not self.settings.observe:
            self.state.discard_gradients()
        self.overflows.forget()
        self.promotions.provisional.clear()
        self.promotions.share()
        self.ledger.latest = None
        return self.drops.roll_back_on_request()

    def metrics(self) -> dict[str, float]:
        return metrics(self.log, self.counters.scale.value, self.counters.lr_factor)

    def tell_listeners(self) -> None:
        """Call on every rank, once all is done that belongs to a step. See [Note: listeners]."""
        if self._told_at == (step := self.counters.step):
            return
        self._told_at, ranks, listeners = step, self.ranks, self.log.listeners
        # A step is dropped after the ranks' last sum, which otherwise tells of all that waits.
        if (
            listeners.waiting
            if ranks.size == 1
            else ranks.heard_news or self.counters.dropped_in_a_row
        ):
            listeners.tell(ranks)

    def finish(self) -> None:
        """Training has ended, though it may begin again."""
        self._finish()
        self.log.listeners.tell()

    def _finish(self) -> None:
        self.promotions.confirm()
        self.overflows.forget()
        if (damage := self.rollback.find_damage_at_the_end()) is not None:
            with suppress(RecoveryError):  # it would only say that the run must stop
                self.drops.roll_back(damage)
        self.rollback.finish(self.guard_state())
        self.ledger.latest = None
        self.isolation.release()
        self.precision.close_log(self.log, self.counters.step)

    def release_models(self) -> None:
        """End this run, but leave the framework patched for another."""
        if not self.precision.closed:
            self._finish()
            self.precision.close()
            self._compensation.close()
            self.recasts.close()

    def close(self) -> None:
        self.release_models()
        self.patches.close()
        self.log.listeners.tell()

    # What drivers call.

    def refresh_if_moved(self) -> None:
        """Call before any use: the model may have been moved to another device."""
        ownership.note_protected()
        precision = self.precision
        if precision.closed:
            raise PrecisionError("This guard has been closed. Make a new one.")
        if precision.has_moved or self.recasts.needs_rescan:
            self.recasts.needs_rescan = False
            self.rescan_model()

    def autocast(self) -> AbstractContextManager[None]:
        self.refresh_if_moved()
        return self.precision.autocast()

    def begin_step(self) -> None:
        """Catch up with what the user has changed, and take a snapshot if one is due."""
        self.recasts.before_step()
        self.refresh_if_moved()
        validation.check_step(self.tree, self.settings, self.ranks)
        self._take_new_optimizers()
        if self.promotions.wide_buffers:
            widen_buffers(self.tree, self.promotions.wide_buffers)
        if not self.log.is_open:
            selection, host = self.precision.selection.report(), self.host
            self.log.open(
                self.settings, host.log_dir, selection, self.ranks.rank, self.tree, host.has_logger
            )
        rollback, step, self.ledger.latest = self.rollback, self.counters.step, None
        self._begun_at = step
        self.overflows.discard_leftovers()
        rollback.note_step_begins(step)
        is_due = rollback.snapshot_is_due(step)
        is_torn = rollback.restorer.is_half_done and self.ranks.size == 1
        if (is_due or is_torn or not self.state.checked) and self.check_state() and is_due:
            rollback.take_snapshot(self.guard_state())

    def check_state(self) -> bool:
        """Between steps, roll back if anything is non-finite. Returns whether all was well."""
        self.promotions.share()
        if (drop := self.drops.find_nonfinite_state(self.ranks)) is not None:
            self.drops.roll_back(drop)
        return drop is None or bool(drop.buffers)  # statistics are restored alone

    def replay(self, batches: Sequence[MicroBatch], rewind: Undo) -> Replay:
        """Return a replay that all the ranks make together."""
        return Replay(self.isolation, self.ranks, batches, rewind, self.state.measured)

    def _take_new_optimizers(self) -> None:
        if self._waiting_optimizers is not None:
            self.set_optimizers(self._waiting_optimizers)
        elif self.state.has_grown():
            self._take_new_weights()

    def _take_new_weights(self) -> None:
        """Some were unfrozen or added. The restore points stay, if they fit what they had."""
        state, before = self.state, dict(self.state.trained)
        if not state.has_only_gained():
            self.set_optimizers(state.optimizers)
            return
        if self.rollback.snapshots.whole:  # there may be no room for them afterwards
            self.check_state()
        self._prepare(state.optimizers)
        if all(state.trained.get(name) is weight for name, weight in before.items()):
            self.rollback.take_in_weights(state.trained.keys() - before, self.guard_state())
        else:
            self.rollback.forget_snapshots(self.counters.step)

    def _prepare(self, optimizers: Sequence[Optimizer]) -> None:
        self.tree.refresh()
        validation.check_optimizers(optimizers, self.tree, self.settings)
        master_weights.prepare(self.tree, self.settings, self.log, self.counters.step, optimizers)
        self._compensation.set_optimizers(optimizers)
        self.recasts.watch(optimizers)
        self.state.optimizers = list(optimizers)
        self.rescan_model()

    def _after_rescan(self, dtype_before: torch.dtype | None) -> None:
        self.isolation.rescan()
        self.state.rescan()
        if dtype_before != self.precision.dtype and self.settings.sets_the_scale:
            self.counters.reset_scale(dynamic=self.precision.dtype == torch.float16)
