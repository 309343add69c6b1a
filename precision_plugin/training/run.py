"""The core of a protected run. Adapters use only its public methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.auditing.half_buffers import widen_buffers
from precision_plugin.base import error_kinds
from precision_plugin.base.model import Models, ModelTree
from precision_plugin.base.patches import Patches
from precision_plugin.base.ranks import Ranks, process_rank
from precision_plugin.calls import claims
from precision_plugin.errors import RecoveryError, SettingsError
from precision_plugin.healing.failsafe import Failsafe
from precision_plugin.numerics import fused, gradients
from precision_plugin.numerics.regions import Regions, promoted_in
from precision_plugin.numerics.twins import holds_a_twin
from precision_plugin.policy import master_weights, validation
from precision_plugin.policy.precision import Precision
from precision_plugin.replay.inputs import InplaceEditTracker
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.reporting.incidents import IncidentLog, metrics, speak_for
from precision_plugin.rollback.backoff import backed_off
from precision_plugin.rollback.dropped_step import DroppedStep
from precision_plugin.rollback.guard_state import GuardState
from precision_plugin.rollback.manager import RollbackManager
from precision_plugin.rollback.training_state import Stateful, TrainingState
from precision_plugin.settings import Settings
from precision_plugin.training.auditor import Auditor
from precision_plugin.training.drops import DropHandler
from precision_plugin.training.harmless_losses import HarmlessLosses
from precision_plugin.training.host import Host
from precision_plugin.training.overflows import Overflows
from precision_plugin.training.promotions import PromotionLog
from precision_plugin.training.run_state import RunState

T = TypeVar("T")

_WARY_STEPS = 8


class Runtime:
    """Holds the owners of a run's state. There is one for each run and rank."""

    any_used = False
    """Whether any run in this process has had a model to protect."""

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
        self.patches = patches or Patches()
        self.host = Host()
        self.tree = ModelTree(models)
        claims.take_over(self.tree.names, to_training=True)
        self.ranks = Ranks.world(settings.alone)
        speak_for(self.ranks.rank)
        validation.check_ranks(settings, self.ranks)
        self.run = run = RunState(settings)
        self.state = state = make_state(self.tree, self.ranks)
        self.isolation = Isolation(self.tree)
        self.failsafe = failsafe = Failsafe(self.log, self.ranks, lambda: run.step)
        self.overflows = Overflows(run, state, self.ranks, self.log)
        self.harmless_losses = HarmlessLosses(self.log)
        self.rollback = RollbackManager(
            state, settings, self.capture_all, self.guard_state, failsafe
        )
        self.precision = precision = Precision(
            self.tree,
            settings,
            self.ranks,
            needs_autocast=state.needs_autocast,
            complete=not more_to_come,
        )
        self.promotions = PromotionLog(precision, run, self.ranks, self.log)
        self.drops = DropHandler(
            settings, run, precision, state, self.rollback, self.log, failsafe, self.guard_state
        )
        self.auditor = Auditor(
            settings, run, precision, self.promotions, self.rollback, self.ranks, self.log, failsafe
        )
        self._compensation = master_weights.Compensation(self.tree, settings, self.ranks)
        self.edit_tracker = InplaceEditTracker()
        self.latest: Replay | None = None
        """The last step that was applied, until the next begins."""
        self.micro_batches_communicate: bool | None = None
        """Whether the early ones of the last accumulation needed the other ranks."""
        self._wary_steps = range(0)
        self._waiting_optimizers: list[Optimizer] | None = [] if more_to_come else None
        self._after_rescan(dtype_before=None)
        claims.add(self.precision)

    @property
    def regions(self) -> Regions:
        return self.precision.regions

    # What adapters call.

    def bind(self, host: Host) -> None:
        """Say what the framework supplies, in place of anything that was said before."""
        before, self.host = self.host, host
        self.state.schedulers = list(host.schedulers)
        self.state.registered.update(host.averages)
        self.isolation.owners, self.isolation.capture_logs = host.owners, host.capture_logs
        self.isolation.rescan()
        if (before.wrappers, before.sharding) != (host.wrappers, host.sharding):
            self.tree.set_outer(host.wrappers, host.sharding)

    def add_model(self, name: str, model: nn.Module) -> None:
        """Add a model, or replace the one of that name. Call `set_optimizers` too."""
        self.tree.roots[name] = model
        self.rescan_model()

    def add_companion(self, name: str, model: nn.Module) -> None:
        """Add a model that is used but not trained. It is never upcast, saved or rolled back."""
        while name in self.tree.modules:
            name += "_"
        self.tree.companions[name] = model
        self.rescan_model()

    def set_optimizers(self, optimizers: Sequence[Optimizer], more_to_come: bool = False) -> None:
        """Train with these from now on, or with `more_to_come` from the next step."""
        self._waiting_optimizers = list(optimizers) if more_to_come else None
        if more_to_come:
            self._compensation.add(optimizers)
            return
        self.tree.refresh()
        validation.check_optimizers(optimizers, self.tree, self.settings)
        master_weights.prepare(self.tree, self.settings, self.log, self.run.step, optimizers)
        self._compensation.set_optimizers(optimizers)
        self.state.optimizers = list(optimizers)
        self.rescan_model()
        self.rollback.forget_snapshots(self.run.step)  # they do not cover these optimizers

    def register(self, objects: dict[str, Stateful]) -> None:
        """A metric is also put back for a replay, and a copy of a model gets its promotions."""
        self.state.registered.update(objects)
        modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        self.isolation.registered = [*self.isolation.registered, *modules.values()]
        self.isolation.rescan()
        for name, module in modules.items():
            if module not in self.tree.names and holds_a_twin(self.tree, module):
                self.add_companion(name, module)
        self.rollback.forget_snapshots(self.run.step)

    def rescan_model(self) -> None:
        """Read the model again, since it has moved, gained a part or been wrapped."""
        before = self.precision.dtype
        tops = self.tree.tops.values()
        claims.take_over({module for top in tops for module in top.modules()}, to_training=True)
        self.precision.rescan(complete=self._waiting_optimizers is None)
        self._after_rescan(before)

    def before_save(self) -> bool:
        """Roll back damaged weights, on all ranks. False means that doubt remains.

        The framework should then delete no older checkpoint.
        """
        if not self.check_state():
            return True
        verdict = self.rollback.check_before_save(self.run.step, self.latest)
        if isinstance(verdict, DroppedStep):
            self.drops.roll_back(verdict)
        return bool(verdict)

    def after_load(self, step: int | None = None) -> None:
        """The framework has loaded weights, which no earlier snapshot may undo."""
        if step is not None:
            self.run.jump_to(step)
        self.state.rescan()
        self.rollback.reset()
        self.latest = None

    def guard_state(self) -> GuardState:
        return GuardState(
            step=self.run.step,
            dtype=self.precision.dtype,
            hardware=self.precision.selection.hardware,
            scale=self.run.scale,
            plan=self.regions.plan,
            lr_factor=self.run.lr_factor,
            budgets=self.run.budgets,
            counts=dict(self.log.counts),
        )

    def load_guard_state(self, saved: GuardState) -> None:
        self.refresh_if_moved()
        saved.check_against(self.tree)
        self.precision.selection.announce_change(saved.dtype, saved.hardware)
        self.run.load(saved.step, saved.lr_factor, saved.budgets)
        if saved.dtype == self.precision.dtype:
            self.run.restore_scale(saved.scale)
        self.regions.apply(saved.plan)
        self.log.resume(saved.step, saved.counts, promoted_in(saved.plan), self.run.lr_factor)
        self.rollback.reset()

    def resume(self) -> int | None:
        """Load the newest whole checkpoint in `checkpoint_dir`, and return its step."""
        self._take_new_optimizers()
        if (saved := self.rollback.resume()) is None:
            return None
        self.state.discard_gradients()
        self.load_guard_state(saved)
        return saved.step

    def metrics(self) -> dict[str, float]:
        return metrics(self.log, self.run.scale.value, self.run.lr_factor)

    def note_exception(self, error: BaseException) -> None:
        """If this means that the device has died, save what can still be saved."""
        if error_kinds.is_fatal(error):
            self.rollback.save_after_device_error(self.run.step, self.host.rescue_dir)

    def finish(self) -> None:
        """Training has ended, though it may begin again."""
        self.promotions.confirm()
        self.overflows.forget()
        if (damage := self.rollback.find_damage_at_the_end()) is not None:
            with suppress(RecoveryError):  # it would only say that the run must stop
                self.drops.roll_back(damage)
        self.rollback.finish(self.guard_state())
        self.latest = None
        self.log.close(self.run.step, promoted_in(self.regions.plan))

    def release_models(self) -> None:
        """End this run, but leave the framework patched for another."""
        if not self.precision.closed:
            self.finish()
            self.precision.close()
            self._compensation.close()

    def close(self) -> None:
        self.release_models()
        self.patches.close()

    # What drivers call.

    @property
    def checks_each_call(self) -> bool:
        return self.settings.check == "call" or self.is_wary

    @property
    def is_wary(self) -> bool:
        """After a skip or a rollback no check is put off, in case the fault returns."""
        return self.run.step in self._wary_steps

    def be_wary(self) -> None:
        self._wary_steps = range(self.run.step, self.run.step + _WARY_STEPS)

    def refresh_if_moved(self) -> None:
        """Call before any use: the model may have been moved to another device."""
        Runtime.any_used = True
        self.precision.check_open()
        if self.precision.has_moved:
            self.rescan_model()

    def autocast(self) -> AbstractContextManager[None]:
        self.refresh_if_moved()
        return self.precision.autocast()

    def begin_step(self) -> None:
        self.refresh_if_moved()
        if self.ranks.size == 1 and not self.settings.alone and process_rank() is not None:
            raise SettingsError("Make the guard after init_process_group, so that the ranks agree.")
        validation.check_even_inputs(self.tree)
        validation.check_not_capturing(self.tree)
        self._take_new_optimizers()
        widen_buffers(self.tree, self.promotions.wide_buffers)
        self.latest = None
        if not self.log.is_open:
            selection, host = self.precision.selection.report(), self.host
            self.log.open(
                self.settings, host.log_dir, selection, self.ranks.rank, self.tree, host.has_logger
            )
        self.overflows.discard_leftovers()
        self.rollback.note_step_begins(self.run.step)
        due = self.rollback.snapshot_is_due(self.run.step)
        is_torn = self.rollback.is_half_restored and self.ranks.size == 1
        if (due or is_torn or not self.state.checked) and self.check_state() and due:
            self.rollback.take_snapshot(self.guard_state())

    def check_state(self) -> bool:
        """Between steps, roll back if anything is non-finite. Returns whether all was well."""
        self.promotions.share()
        if (drop := self.drops.find_nonfinite_state(self.ranks)) is not None:
            self.drops.roll_back(drop)
        return drop is None or bool(drop.buffers)  # statistics are restored alone

    def update(self, apply: Callable[[], T], factor: float | Tensor = 1.0) -> T:
        """Call `apply`, which steps the optimizers, with the gradients multiplied by `factor`."""
        with self.gradients_multiplied(factor), self.optimizers_hooked():
            return apply()

    def gradients_multiplied(self, factor: float | Tensor) -> AbstractContextManager[None]:
        """Get ready for an update, which must be made inside the result."""
        self.rollback.snapshots.wait()
        if not gradients.is_one(factor):
            optimizers, device = self.state.optimizers, self.state.only_device
            plain = not self.tree.wrappers.fsdp and self.run.lr_factor == 1
            # The kernel divides, which for a clipping factor would not give stock's bits.
            is_number = not isinstance(factor, Tensor)
            if device and plain and is_number and fused.can_multiply(optimizers, float(factor)):
                return fused.multiplying(optimizers[0], float(factor), device)
            gradients.multiply(self.state.optimized(), factor)
        return nullcontext()

    @contextmanager
    def optimizers_hooked(self) -> Iterator[None]:
        """Around an update: back off the learning rate and, inside that, compensate."""
        factor = self.run.lr_factor
        rates = nullcontext() if factor == 1 else backed_off(self.state.optimizers, factor)
        with self.rollback.updating(), self._compensation.inside(rates):
            yield
        torch.clear_autocast_cache()  # an autocast may be open around the update

    def unscaled_weights(self) -> list[Tensor]:
        """Return the weights whose gradients the user can see, and so must find unscaled."""
        visible = self.state.visible()
        return [*visible, *self.outside_optimizers()] if visible else visible

    def outside_optimizers(self) -> list[Tensor]:
        """Return the trainable weights that no optimizer holds, if their gradients get scaled."""
        return [] if self.run.scale.growth_interval is None else self._outsiders

    @property
    def gradients_survive_replays(self) -> bool:
        """DeepSpeed and FSDP hold gradients in places from which they cannot be set aside."""
        return bool(self.state.visible()) and not self.tree.wrappers.fsdp

    def replay(
        self,
        batches: Sequence[MicroBatch],
        rewind: Undo,
        measured: Callable[[], Sequence[gradients.HasGradient]] | None = None,
    ) -> Replay:
        """Return a replay that all the ranks make together."""
        return Replay(self.isolation, self.ranks, batches, rewind, measured or self.state.measured)

    def capture_rng(self) -> Undo:
        return self.isolation.capture_rng()

    def capture_all(self, modules: Iterable[nn.Module] | None = None) -> Undo:
        """Capture the generators, small buffers, metrics and logs."""
        return chain_undo(self.capture_rng(), self.isolation.capture_statistics())

    @contextmanager
    def on_error(self, *clean_ups: Undo) -> Iterator[None]:
        """Let an exception through unchanged, with nothing left half done."""
        try:
            yield
        except BaseException as error:
            self.note_exception(error)
            if not (isinstance(error, RecoveryError) or error_kinds.is_fatal(error)):
                chain_undo(*clean_ups)()
            raise

    def _take_new_optimizers(self) -> None:
        if self._waiting_optimizers is not None:
            self.set_optimizers(self._waiting_optimizers)
        elif self.state.has_grown():
            self.set_optimizers(self.state.optimizers)

    def _after_rescan(self, dtype_before: torch.dtype | None) -> None:
        self.isolation.rescan()
        self.state.rescan()
        held = set(self.state.optimized())
        self._outsiders = [p for p in self.state.trained.values() if p not in held]
        if dtype_before != self.precision.dtype:
            self.run.reset_scale(dynamic=self.precision.dtype == torch.float16)
