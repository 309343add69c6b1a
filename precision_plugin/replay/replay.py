"""Run the micro-batches of a step again, from the state in which they first ran.

[Note: replays]
A replay is one of two things. A *probe* is an experiment: it runs eagerly, with no hooks of a
framework's, and all that it did is undone. An *attempt* runs as training does, and if it is good,
its gradients and effects are the step's. Before either, the model, the batch and the generators go
back to how the first run found them: see [Note: save points].

All the ranks replay together, and each outcome is shared before anyone looks at it. So the code
above this makes the same decisions everywhere, and has no distributed logic of its own.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.base import error_kinds
from precision_plugin.base.model import ModelTree
from precision_plugin.base.ranks import Ranks, could_not_be_shared, process_rank
from precision_plugin.errors import PrecisionError
from precision_plugin.numerics import gradients, norms
from precision_plugin.replay.draws import RngReplay
from precision_plugin.replay.graphless import Graphless
from precision_plugin.replay.inputs import Inputs
from precision_plugin.replay.origin import Origin, ranked_over_ranks
from precision_plugin.replay.outcome import Outcome, run_checked
from precision_plugin.replay.replaying import replaying
from precision_plugin.replay.save_point import Isolation, SavePoint
from precision_plugin.replay.undo import Undo, nothing


class InputsChanged(PrecisionError):
    """An input was edited in place and there is no copy of it, so a replay would prove nothing."""


@dataclass(slots=True)
class MicroBatch:
    """One forward and backward. This is all that an adapter has to provide for a replay."""

    forward: Callable[[], Tensor | None]
    """Computes the loss, under autocast. None means that there is nothing to learn from."""
    inputs: Inputs
    restore_rng: Undo
    """Puts the generators as they were when this micro-batch began."""
    backward: Callable[[Tensor], object] = Tensor.backward
    """Backpropagates a scaled loss, with whatever hooks the framework runs around that."""
    bare_backward: Callable[[Tensor], object] = Tensor.backward
    """Does so for an experiment, with none that can be left out."""
    restore_state: Undo = nothing
    """Puts the model back likewise, unless it just follows on from the micro-batch before."""

    def from_any_state(self) -> "MicroBatch":
        """Return one that leaves the model as it finds it, to be kept after its step has ended."""
        return MicroBatch(
            self.forward, self.inputs, self.restore_rng, self.backward, self.bare_backward
        )

    def run(self, ranks: Ranks, scale: float | None) -> Tensor | None:
        """Return the loss, after backpropagating it unless `scale` is None."""
        loss = self.forward()
        ranks.sync()  # a rank that has raised would be missed in the backward's all-reduce
        if loss is not None and scale is not None:
            self.backward(scaled(loss, scale))
        return None if loss is None else loss.detach()


def scaled(loss: Tensor, scale: float) -> Tensor:
    return loss if scale == 1 else gradients.widened(loss) * scale


class Tracer(Protocol):
    """Follows the ops of one probe, to tell where a value that is not finite was born."""

    @property
    def outside_autocast(self) -> set[str]:
        """The modules that the user called with autocast off."""

    @property
    def sent(self) -> list[Origin]:
        """The origins of whatever this rank gave to a collective that was not finite."""

    def watching(self, fields: Iterable[tuple[str, Tensor]]) -> AbstractContextManager[None]: ...

    def watch_custom_functions(self, loss: Tensor) -> None: ...

    def origins_of(self, results: Iterable[Tensor]) -> list[Origin]: ...

    def origins_of_error(self, error: BaseException) -> list[Origin]: ...


@dataclass
class Replay:
    """Some micro-batches, and how to get back to the state before them."""

    isolation: Isolation
    ranks: Ranks
    """Those that replay together. They all see the same outcomes."""
    batches: Sequence[MicroBatch]
    rewind: Undo
    """Restores buffers and metrics, and discards the gradients that the batches made."""
    measured: Callable[[], Sequence[gradients.HasGradient]]
    """Returns the tensors whose gradients must be finite."""
    carried: gradients.Stash = field(default_factory=list)
    """Unscaled gradients from before the batches, which an attempt adds to."""
    outside_autocast: set[str] = field(default_factory=set)
    """Modules that traced runs saw the user call with autocast off."""
    make_room: list[Callable[[], object]] = field(default_factory=list)
    """These free what the failed run left on the device: before a redo, or if a probe needs it."""
    excuses_loss: bool = False
    """Whether the loss is known not to be finite, and to do no harm."""
    _needs_graph: bool = field(default=False, init=False)
    _rng: RngReplay = field(default_factory=RngReplay)
    _start: SavePoint | None = field(default=None, init=False)

    @property
    def tree(self) -> ModelTree:
        return self.isolation.tree

    def reset(self) -> SavePoint:
        """Go back to the state before the batches. The first call undoes the failed attempt."""
        if self._start is None:
            self.rewind()
            for batch in self.batches[:1]:
                batch.restore_state()
            self._start = self.isolation.capture_everything()
        else:
            self.rewind()
            self._start.restore()
        return self._start

    def attempt(self, scale: float | None, *, same_draws: bool = False) -> Outcome:
        """Run as training does. If this one is good, its gradients and effects are the step's.

        Pass `same_draws` once a promotion has changed the dtypes that dropout sees.
        """

        def run(batch: MicroBatch) -> Tensor | None:
            return batch.run(self.ranks, scale)

        pinned = self._rng.reused() if same_draws else nullcontext()
        self._free_failed_run()
        start = self.reset()
        gradients.put_back(self.carried, scale or 1)
        with pinned, torch.compiler.set_stance("force_eager") if same_draws else nullcontext():
            outcome = self._run(run, measure=scale is not None)
        start.learn_writes()
        return outcome

    def probe(
        self, scale: float | None, new_trace: Callable[[ModelTree], Tracer] | None = None
    ) -> Outcome:
        """Run as an experiment, with no framework hooks, and no backward if `scale` is None."""
        trace = new_trace(self.tree) if new_trace else None
        graphless = Graphless() if scale is None and not self._needs_graph else None
        losses = []

        def run(batch: MicroBatch) -> Tensor | None:
            with trace.watching(batch.inputs.fields) if trace else nullcontext():
                with graphless.running() if graphless else nullcontext():
                    loss = batch.forward()
                with _disable_current_modes():
                    self.ranks.sync()
                if loss is None:
                    return None
                if scale is not None:
                    if trace:
                        trace.watch_custom_functions(loss)
                    batch.bare_backward(scaled(loss, scale))
            losses.append(loss.detach())
            return losses[-1]

        outcome = self.experiment(run, backward=scale is not None)
        if outcome.error is not None and self._can_try_again(outcome.error, graphless):
            trace = None  # it holds activations too
            _free_frames(outcome.error)
            return self.probe(scale, new_trace)
        if trace is not None:
            outcome.origins = self._origins(trace, outcome, losses)
        if outcome.error is not None:
            outcome.stack = "".join(traceback.format_tb(outcome.error.__traceback__))
            _free_frames(outcome.error)
        return outcome

    def experiment(
        self, run: Callable[[MicroBatch], Tensor | None], backward: bool, same_draws: bool = True
    ) -> Outcome:
        """Call `run` on each batch, eagerly, and undo all that it did but for a `backward`."""
        start = self.reset()

        def isolated(batch: MicroBatch) -> Tensor | None:
            with start.copy_on_write(), self._rng.reused() if same_draws else nullcontext():
                return run(batch)

        try:
            with ExitStack() as stack:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                if not backward:  # a forward may hold one of its own, as adversarial training does
                    stack.enter_context(gradients.set_aside(self.tree.parameters.values()))
                    stack.enter_context(self.tree.wrappers.without_backward())
                return self._run(isolated, measure=backward, catching=True)
        finally:
            torch.clear_autocast_cache()  # its casts may be of a snapshot's weights
            start.learn_writes()
            start.restore()

    def _can_try_again(self, error: Exception, graphless: Graphless | None) -> bool:
        """Remove the obstacle, if it was one of our own making that ended a probe."""
        if error_kinds.is_out_of_memory(error):
            return self._free_failed_run()
        if graphless is not None:
            self._needs_graph = not self.ranks.all(not graphless.got_in_the_way(error))
        return graphless is not None and self._needs_graph

    def _free_failed_run(self) -> bool:
        make_room, self.make_room = self.make_room, []
        for free in make_room:
            free()
        return bool(make_room)

    def _origins(self, trace: Tracer, outcome: Outcome, losses: list[Tensor]) -> list[Origin]:
        """Pool what the ranks' traces have found."""
        own = []
        if outcome.error is not None and not self.ranks.raised_elsewhere(outcome.error):
            own = trace.origins_of_error(outcome.error)
        elif outcome.error is None and not outcome.ok:
            grads = [t.grad for t in self.measured() if t.grad is not None]
            own = trace.origins_of(grads if outcome.forward_ok else losses)
        own, sent = ([replace(o, rank=process_rank()) for o in each] for each in (own, trace.sent))
        pooled, sent_by_all = [], []
        for found, theirs, outside in self.ranks.gather((own, sent, trace.outside_autocast)):
            self.outside_autocast |= outside
            pooled += found
            sent_by_all += theirs
        return ranked_over_ranks(pooled, sent_by_all)

    def _run(
        self, run: Callable[[MicroBatch], Tensor | None], measure: bool, catching: bool = False
    ) -> Outcome:
        def is_result(error: Exception) -> bool:
            expected = error_kinds.may_be_precision(error) or error_kinds.is_out_of_memory(error)
            final = error_kinds.is_fatal(error) or isinstance(error, PrecisionError)
            return (catching or expected) and not (final or could_not_be_shared(error))

        def work() -> Outcome:
            losses = []
            for batch in self.batches:
                torch.clear_autocast_cache()  # or a trace would miss the casts of the weights
                batch.restore_state()
                batch.restore_rng()
                if not self.ranks.all(batch.inputs.restore()):
                    raise InputsChanged
                if (loss := run(batch)) is not None:
                    losses.append(loss)
                self.ranks.sync()
            figures = norms.read(self.ranks, losses, self.measured() if measure else ())
            return Outcome(*figures, loss_is_excused=self.excuses_loss)

        with replaying():
            return run_checked(self.tree, self.ranks, work, is_result)


def _free_frames(error: BaseException | None) -> None:
    """They hold activations, as do those of an exception that was being handled at the time.

    Such a chain is often a cycle, and a full device does not start Python's collector.
    """
    users = sys.exception()  # the step may have been called from a handler of theirs
    while error is not None and error is not users and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
