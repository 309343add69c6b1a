"""The state of a protected run, and the actions that begin and end a step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.diagnosis import rewind, symptoms
from precision_plugin.diagnosis.inputs import Habit
from precision_plugin.diagnosis.origin import Origin
from precision_plugin.diagnosis.replay import MicroBatch, Replay
from precision_plugin.diagnosis.rewind import Undo
from precision_plugin.errors import PrecisionError, RecoveryError, SettingsError
from precision_plugin.model import Models, ModelTree
from precision_plugin.numerics import fused, gradients
from precision_plugin.numerics.exclusions import excluded_names
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Regions, merged, promoted_in
from precision_plugin.ranks import Ranks, process_rank
from precision_plugin.recovery.backoff import backed_off
from precision_plugin.recovery.snapshots import Witness
from precision_plugin.recovery.state import TrainingState
from precision_plugin.reporting import messages
from precision_plugin.reporting.incidents import IncidentLog, figures, speak_for
from precision_plugin.settings import Settings
from precision_plugin.stepping import admission, compiled
from precision_plugin.stepping.auditor import Auditor
from precision_plugin.stepping.choice import Choice
from precision_plugin.stepping.recourse import Recourse
from precision_plugin.stepping.verdict import Drop

T = TypeVar("T")

_PERSISTENT = 3
"""After this many dropped steps in a row, suspect the random draw and the size of the weights."""


class Supervisor:
    """One per run and rank, whatever the entry point."""

    any_used = False
    """Whether any run in this process has had a model to protect."""

    def __init__(
        self,
        models: Models,
        settings: Settings,
        log: IncidentLog | None = None,
        awaited: list[Optimizer] | None = None,
        make_state: Callable[[ModelTree, Ranks], TrainingState] = TrainingState,
    ) -> None:
        self.settings = settings
        self.awaited = awaited
        """Optimizers to adopt at the next step. Until then, more models may come."""
        self.depth = 0
        """How many of our autocast contexts are open."""
        self.on_close: list[Callable[[], None]] = []
        self.log = log or IncidentLog()
        self.tree = ModelTree(models)
        self.ranks = Ranks.world()
        speak_for(self.ranks.rank)
        admission.check_ranks(settings, self.ranks)
        self.state = make_state(self.tree, self.ranks)
        self.recourse = Recourse(self)
        self.auditor = Auditor(self)
        self.default_log_dir: str | None = None
        """The framework's own run folder."""
        self.habit = Habit()
        self.scale = LossScale()
        self.step = 0
        self.ledgers: list[Callable[[], Undo]] = []
        """An adapter adds one for each record of its own that a forward writes to."""
        self.unshared: list[tuple[str, Origin]] = []
        """Promotions that this rank made by itself, each with its message."""
        self.dropped_in_a_row = 0
        self._closed = False
        self.survey()

    def survey(self) -> None:
        """Read the model: at the start, and when it has moved or gained a part."""
        tree, settings = self.tree, self.settings
        tree.refresh()
        admission.check_model(tree, settings)
        excluded = excluded_names(settings.exclude, tree, strict=self.awaited is None)
        devices = [device for device in tree.devices if device.type != "cpu"] or [tree.device]
        before: Regions | None = getattr(self, "regions", None)
        if before is None or self.choice.devices != devices:
            self.choice: Choice = Choice(settings, devices, self.ranks)
            self.choice.announce()
        dtype = self.choice.dtype
        if before is not None:
            before.close()
        self.regions: Regions = Regions(tree, dtype, excluded, self.state.needs_autocast)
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
        self.recourse.snapshots.clear()

    def adopt_newcomers(self) -> None:
        if self.awaited is not None:
            optimizers, self.awaited = self.awaited, None
            self.adopt(optimizers)
        elif self.state.has_grown():
            self.adopt(self.state.optimizers)

    @contextmanager
    def autocast(self) -> Iterator[None]:
        self.keep_up()
        assumed = compiled.swap_backward_autocast("off") if self.depth == 0 else None
        self.depth += 1
        try:
            with self.regions.autocast():
                yield
        finally:
            self.depth -= 1
            if assumed is not None:
                compiled.swap_backward_autocast(assumed)

    def outside_autocast(self) -> torch.autocast:
        """For a backward, which autocast would put back in half even for a promoted module."""
        return torch.autocast(self.tree.device.type, enabled=False)

    def update(self, apply: Callable[[], T], factor: float | Tensor = 1.0) -> T:
        """Call `apply`, which steps the optimizers, with the gradients multiplied by `factor`."""
        optimizers = self.state.optimizers
        self.recourse.snapshots.wait()
        if not gradients.is_one(factor):
            device = self.state.only_device
            if device and not self.tree.wrappers.fsdp and fused.can_multiply(optimizers, factor):
                with fused.multiplying(optimizers[0], factor, device):
                    return self.update(apply)
            gradients.multiply(self.state.visible(), factor)
        if self.recourse.lr_factor == 1:
            return apply()
        with backed_off(optimizers, self.recourse.lr_factor):
            return apply()

    def replay(
        self,
        batches: Sequence[MicroBatch],
        undo: Undo,
        measured: Callable[[], Sequence[Tensor]] | None = None,
    ) -> Replay:
        """Return a replay that all the ranks make together."""
        return Replay(self.tree, self.ranks, batches, undo, measured or self.state.measured)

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

    def capture_all(self) -> Undo:
        return rewind.together(self.capture_rng(), self.capture_effects())

    def discard_gradients(self) -> None:
        self.state.discard_gradients()

    def begin_step(self) -> None:
        self.keep_up()
        if self.ranks.size == 1 and process_rank() is not None:
            raise SettingsError("Make the guard after init_process_group, so that the ranks agree.")
        self.adopt_newcomers()
        if not self.log.is_open:
            self.log.open(
                self.settings, self.default_log_dir, self.choice.report(), self.ranks.rank
            )
        self.recourse.before_step()

    def share_promotions(self) -> None:
        """Take over what other ranks have promoted by themselves, in a model call or evaluation."""
        if self.ranks.all(not self.unshared):
            return
        own = self.regions.plan
        plans, news = zip(*self.ranks.gather((own, self.unshared)), strict=True)
        self.unshared = []
        self.regions.apply(merged(plans))
        firsts = {origin.module: (text, origin) for told in news[::-1] for text, origin in told}
        for name, (text, origin) in firsts.items():
            if name not in own:
                self.log.record(self.step, "promote", text, origin)

    def find_poison(self, ranks: Ranks) -> Drop | None:
        name = self.state.poisoned()
        where = f" on rank {self.ranks.rank}" if self.ranks.size > 1 else ""
        return ranks.first(
            Drop("rollback", f"{name} is no longer finite{where}.") if name else None
        )

    def check_state(self) -> bool:
        """Between steps, roll back if anything is non-finite. Returns whether all was well."""
        self.share_promotions()
        if (drop := self.find_poison(self.ranks)) is not None:
            self.recourse.roll_back(drop)
        return drop is None

    def end_applied(self, loss: float, norm: float, batches: Sequence[MicroBatch] = ()) -> None:
        """`batches` are given if they can compute `loss` again."""
        self.share_promotions()
        self.log.note_step(self.step, loss, self.scale.value, norm)
        self.recourse.note_applied(Witness(batches, loss) if batches else None)
        self.scale = self.scale.after_good_step()
        self.dropped_in_a_row = 0
        self.step += 1

    def end_dropped(self, drop: Drop, undo_effects: Undo, undo_rng: Undo) -> None:
        """Erase the step's traces, then act on the verdict."""
        self.discard_gradients()
        undo_effects()
        self.share_promotions()
        self.dropped_in_a_row += 1
        if self.dropped_in_a_row <= _PERSISTENT or (drop.origin and drop.origin.field):
            undo_rng()
        if self.dropped_in_a_row >= _PERSISTENT and drop.action != "rollback":
            examination = self.recourse.examination()
            drop = (
                Drop("rollback", messages.OUTGROWN)
                if examination and examination.outgrown()
                else drop
            )
        try:
            if drop.action == "rollback":
                self.recourse.roll_back(drop)
            elif drop.action == "skip":
                self.recourse.skip(drop)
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
                self.recourse.rescue()
            elif not isinstance(error, RecoveryError):
                clean_up()
            raise

    def figures(self) -> dict[str, float]:
        return figures(self.log, self.scale.value, self.recourse.lr_factor)

    def finish(self) -> None:
        """Training has ended, though it may begin again."""
        self.recourse.finish()
        self.log.close(self.step, promoted_in(self.regions.plan))

    def close(self) -> None:
        self.finish()
        self.regions.close()
        for undo in self.on_close:
            undo()
        self._closed = True

    def keep_up(self) -> None:
        """Call before any use: the model may have been moved to another device."""
        Supervisor.any_used = True
        if self._closed:
            raise PrecisionError("This guard has been closed. Make a new one.")
        if any(weight.device != device for weight, device in self._anchor):
            self.survey()
