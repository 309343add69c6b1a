"""The state of a protected run, and the actions that end a step."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from precision_plugin.diagnosis import rewind, symptoms
from precision_plugin.diagnosis.inputs import Habit
from precision_plugin.diagnosis.origin import Origin
from precision_plugin.diagnosis.replay import MicroBatch
from precision_plugin.diagnosis.rewind import Undo
from precision_plugin.errors import PrecisionError, RecoveryError
from precision_plugin.model import Models, ModelTree
from precision_plugin.numerics import gradients
from precision_plugin.numerics.exclusions import excluded_names
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Regions
from precision_plugin.recovery import snapshots
from precision_plugin.recovery.budgets import SKIP_WINDOW, Budgets
from precision_plugin.recovery.saved import Saved
from precision_plugin.recovery.snapshots import Snapshot, Snapshots
from precision_plugin.recovery.state import TrainingState
from precision_plugin.reporting.incidents import IncidentLog, logger
from precision_plugin.settings import Settings
from precision_plugin.stepping import admission
from precision_plugin.stepping.choice import Choice

_RNG_REWINDS = 3
"""After this many dropped steps in a row, the generators move on: the draw may be the cause."""


@dataclass(frozen=True)
class Drop:
    """The verdict that a step will not be applied."""

    action: Literal["skip", "rollback", "rescale"]
    cause: str
    origin: Origin | None = None
    in_fp32_too: bool = False


class Supervisor:
    """One per run, whatever the entry point."""

    def __init__(self, models: Models, settings: Settings, log: IncidentLog | None = None) -> None:
        self.settings = settings
        self.log = log or IncidentLog()
        self.tree = ModelTree(models)
        self.state = TrainingState(self.tree)
        self.snapshots = Snapshots(settings.snapshot_every)
        self.budgets = Budgets()
        self.habit = Habit()
        self.scale = LossScale()
        self.step = 0
        self.ledgers: list[Callable[[], Undo]] = []
        """An adapter adds one for each record of its own that a forward writes to."""
        self.fallback_dir: Path | None = None
        """Where to save if the device dies and no `checkpoint_dir` is set."""
        self._dropped_in_a_row = 0
        self._closed = False
        self._fatal: BaseException | None = None
        self.survey()

    def survey(self) -> None:
        """Read the model: at the start, and when it has moved or gained a part."""
        tree, settings = self.tree, self.settings
        tree.refresh()
        admission.check_model(tree)
        excluded = excluded_names(settings.exclude, tree)
        devices = [device for device in tree.devices if device.type != "cpu"] or [tree.device]
        before: Regions | None = getattr(self, "regions", None)
        if before is None or self.choice.devices != devices:
            self.choice: Choice = Choice(settings, devices)
            self.choice.announce()
        dtype = self.choice.dtype
        self.regions: Regions = Regions(tree, dtype, excluded)
        self.regions.apply(before.plan if before else {})
        self._metrics = list(filter(rewind.is_metric, tree.names))
        self._anchor = [(p, p.device) for p in list(tree.parameters.values())[:1]]
        self.state.survey()
        if before is None or before.dtype != dtype:
            dynamic = LossScale(settings.init_scale, settings.min_scale, settings.growth_interval)
            self.scale = dynamic if dtype == torch.float16 else LossScale()

    def adopt(self, optimizers: Sequence[Optimizer]) -> None:
        """Start training with these optimizers. Older snapshots do not cover them."""
        self.tree.refresh()
        admission.check_optimizers(optimizers, self.tree)
        admission.make_masters(self.tree, self.settings, self.log, self.step, optimizers)
        self.state.optimizers = list(optimizers)
        self.survey()
        self.snapshots.clear()

    def autocast(self) -> torch.autocast:
        self._keep_up()
        return self.regions.autocast()

    def capture_rng(self) -> Undo:
        return rewind.capture_rng(self.tree.devices)

    def capture_records(self) -> Undo:
        """Capture metrics and logs."""
        ledgers = (capture() for capture in self.ledgers)
        return rewind.together(rewind.capture_metrics(self._metrics), *ledgers)

    def capture_effects(self, modules: Iterable[nn.Module] | None = None) -> Undo:
        """Capture buffers, metrics and logs."""
        buffers = rewind.capture_buffers(self.tree.names if modules is None else modules)
        return rewind.together(buffers, self.capture_records())

    def discard_gradients(self) -> None:
        gradients.discard(self.state.trained.values())

    def begin_step(self) -> None:
        self._keep_up()
        if self.state.has_grown():
            self.adopt(self.state.optimizers)
        due = self.snapshots.due(self.step)
        if (due or not self.state.checked) and self.check_state() and due:
            self.snapshots.make_room()
            state = self.state.capture()
            self.snapshots.add(Snapshot(self.step, state, self.scale, self.regions.plan))

    def find_poison(self) -> Drop | None:
        name = self.state.poisoned()
        return None if name is None else Drop("rollback", f"{name} is no longer finite.")

    def check_state(self) -> bool:
        """Between steps, roll back if anything is non-finite. Returns whether all was well."""
        if (drop := self.find_poison()) is not None:
            self._roll_back(drop)
        return drop is None

    def end_applied(self, batches: Sequence[MicroBatch] = (), loss: float = 0.0) -> None:
        snapshot = self.snapshots.newest
        if batches and snapshot is not None and snapshot.witness is None:
            snapshot.witness = batches, loss
        self.scale = self.scale.after_good_step()
        self.budgets.note_applied(self.settings.snapshot_every)
        self._dropped_in_a_row = 0
        self.step += 1

    def end_dropped(self, drop: Drop, undo_effects: Undo, undo_rng: Undo) -> None:
        """Erase the step's traces, then act on the verdict."""
        self.discard_gradients()
        undo_effects()
        self._dropped_in_a_row += 1
        if self._dropped_in_a_row <= _RNG_REWINDS or (drop.origin and drop.origin.field):
            undo_rng()
        try:
            if drop.action == "rollback":
                self._roll_back(drop)
            elif drop.action == "skip":
                self._skip(drop)
            else:
                self.log.record(self.step, drop.action, drop.cause)
        finally:
            self.step += 1

    @contextmanager
    def on_error(self, clean_up: Undo) -> Iterator[None]:
        """Let an exception through unchanged, with nothing left half done."""
        try:
            yield
        except BaseException as error:
            if symptoms.is_fatal(error):
                self.rescue(error)
            elif not isinstance(error, RecoveryError):
                clean_up()
            raise

    def rescue(self, error: BaseException) -> None:
        """After a device assert, save the newest snapshot. This must not touch the device."""
        if self._fatal is None and (snapshot := self.snapshots.newest) is not None:
            self._fatal = error
            folder = self.settings.checkpoint_dir or self.fallback_dir
            saved = self._write(snapshot, folder or Path(tempfile.mkdtemp("-precision-plugin")))
            logger.error(
                "step %d: a device-side assert ended the run, and cannot be replayed.\n"
                "  A NaN reaching binary_cross_entropy is one cause, a bad index another.\n  %s",
                *(self.step, saved),
            )

    def save(self) -> Saved:
        choice, plan, counts = self.choice, self.regions.plan, dict(self.log.counts)
        return Saved(
            self.step, choice.dtype, choice.hardware, self.scale, plan, self.budgets, counts
        )

    def load(self, saved: Saved) -> None:
        saved.check_against(self.tree)
        self.choice.announce_change(saved.dtype, saved.hardware)
        self.step, self.budgets = saved.step, saved.budgets
        self.log.counts.clear()
        self.log.counts.update(saved.counts)
        if saved.dtype == self.regions.dtype:
            self.scale = self.scale.at(saved.scale.value, saved.scale.good_steps)
        self.regions.apply(saved.plan)
        self.snapshots.clear()

    def close(self) -> None:
        self.regions.close()
        self.snapshots.clear()
        self._closed = True

    def _keep_up(self) -> None:
        if self._closed:
            raise PrecisionError("This guard has been closed. Make a new one.")
        if any(weight.device != device for weight, device in self._anchor):
            self.survey()

    def _skip(self, drop: Drop) -> None:
        self.log.record(self.step, "skip", f"{drop.cause}\n  The step was skipped.", drop.origin)
        if (spent := self.budgets.spend_skip(self.step)) > self.settings.max_skips:
            self._give_up(
                f"{spent} of the last {SKIP_WINDOW:,} steps were skipped "
                f"(max_skips={self.settings.max_skips}). The latest cause: {drop.cause}\n"
                "  Fix that, or raise max_skips."
            )

    def _roll_back(self, drop: Drop) -> None:
        snapshot = self.snapshots.for_rollback(self.step)
        if snapshot is None:
            off = self.settings.snapshot_every is None
            why = "snapshot_every=None turns them off" if off else "no step had been run yet"
            raise RecoveryError(
                f"step {self.step}: {drop.cause} There is no snapshot to go back to: {why}."
            )
        self.state.restore(snapshot.state)
        self.scale = snapshot.scale
        self.regions.apply(snapshot.plan)
        self.log.record(
            self.step,
            "rollback",
            f"{drop.cause}\n  Model and optimizer are back where they were before step "
            f"{snapshot.step}. The data and the schedule go on.",
        )
        if (spent := self.budgets.spend_rollback()) > self.settings.max_rollbacks:
            self._give_up(
                f"{spent} rollbacks with no healthy stretch between them "
                f"(max_rollbacks={self.settings.max_rollbacks}). The latest cause: {drop.cause}\n"
                "  Try a lower learning rate, a longer warm-up or gradient clipping."
            )

    def _give_up(self, why: str) -> NoReturn:
        where = "The model holds the last good state. Set checkpoint_dir to have it saved."
        if (folder := self.settings.checkpoint_dir) is not None:
            state = Snapshot(self.step, self.state.capture(), self.scale, self.regions.plan)
            where = self._write(state, folder)
        raise RecoveryError(f"step {self.step}: {why}\n  {where}")

    def _write(self, snapshot: Snapshot, folder: Path) -> str:
        saved = replace(self.save(), step=snapshot.step, scale=snapshot.scale, plan=snapshot.plan)
        contents: dict[str, Any] = {**snapshot.state, "guard": saved.to_dict()}
        try:
            return f"The last good state is in {snapshots.write(contents, folder, snapshot.step)}"
        except (OSError, RuntimeError) as error:  # it must not hide the reason for stopping
            return f"The last good state could not be saved in {folder}: {error}"
