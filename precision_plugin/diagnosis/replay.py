"""Run the micro-batches of a step again, from the state in which they first ran."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from precision_plugin.diagnosis import symptoms
from precision_plugin.diagnosis.draws import Draws
from precision_plugin.diagnosis.inputs import Inputs, InputsChanged
from precision_plugin.diagnosis.origin import Origin
from precision_plugin.diagnosis.rewind import Undo
from precision_plugin.diagnosis.trace import Trace
from precision_plugin.model import ModelTree
from precision_plugin.numerics import gradients


@dataclass
class MicroBatch:
    """One forward and backward. This is all that an adapter has to provide for a replay."""

    forward: Callable[[], Tensor | None]
    """Computes the loss, under autocast. None means that there is nothing to learn from."""
    inputs: Inputs
    prepare: Undo
    """Restores what must be as it was when this micro-batch began, such as the generators."""
    backward: Callable[[Tensor], object] = Tensor.backward
    """Backpropagates a scaled loss, with whatever hooks the framework runs around that."""

    def run(self, scale: float | None) -> Tensor | None:
        """Return the loss, after backpropagating it unless `scale` is None."""
        loss = self.forward()
        if loss is not None and scale is not None:
            self.backward(scaled(loss, scale))
        return None if loss is None else loss.detach()


def scaled(loss: Tensor, scale: float) -> Tensor:
    if scale == 1:
        return loss
    return loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale


@dataclass
class Outcome:
    """How one run went."""

    loss: float = math.nan
    norm: float = math.nan
    """The norm of the gradients, still scaled."""
    error: Exception | None = None
    origins: list[Origin] = field(default_factory=list)
    """After a traced run that failed, the likeliest cause first."""

    @property
    def forward_ok(self) -> bool:
        return self.error is None and math.isfinite(self.loss)

    @property
    def ok(self) -> bool:
        return self.forward_ok and math.isfinite(self.norm)


@dataclass
class Replay:
    """Some micro-batches, and how to get back to the state before them."""

    tree: ModelTree
    batches: Sequence[MicroBatch]
    rewind: Undo
    """Restores buffers and metrics, and discards the gradients that the batches made."""
    measured: Callable[[], Sequence[Tensor]]
    """Returns the tensors whose gradients must be finite."""
    outside_autocast: set[str] = field(default_factory=set)
    """Modules that traced runs saw the user call with autocast off."""
    _draws: Draws = field(default_factory=Draws)

    def attempt(self, scale: float | None, *, same_draws: bool = False) -> Outcome:
        """Run as training does. If this one is good, its gradients are the step's.

        Pass `same_draws` once a promotion has changed the dtypes that dropout sees.
        """
        pinned = self._draws.reused() if same_draws else nullcontext()
        with pinned, torch.compiler.set_stance("force_eager") if same_draws else nullcontext():
            return self._run(lambda batch: batch.run(scale), measure=scale is not None)

    def probe(self, scale: float | None, *, traced: bool = False) -> Outcome:
        """Run as an experiment, with no framework hooks, and no backward if `scale` is None."""
        trace = Trace(self.tree) if traced else None
        losses = []

        def run(batch: MicroBatch) -> Tensor | None:
            with (
                self._draws.reused(),
                trace.watching(batch.inputs.fields) if trace else nullcontext(),
            ):
                loss = batch.forward()
                if loss is None:
                    return None
                if scale is not None:
                    if trace:
                        trace.watch_custom_functions(loss)
                    scaled(loss, scale).backward()
            losses.append(loss.detach())
            return losses[-1]

        with torch.compiler.set_stance("force_eager"):
            outcome = self._run(run, measure=scale is not None, catching=True)
        if trace is not None:
            self.outside_autocast |= trace.sites.outside_autocast
            if outcome.error is not None:
                outcome.origins = trace.origins_of_error(outcome.error)
            elif not outcome.ok:
                grads = [t.grad for t in self.measured() if t.grad is not None]
                outcome.origins = trace.origins_of(grads if outcome.forward_ok else losses)
        if outcome.error is not None:
            outcome.error.__traceback__ = None  # its frames hold the activations
        return outcome

    def _run(
        self, run: Callable[[MicroBatch], Tensor | None], measure: bool, catching: bool = False
    ) -> Outcome:
        losses = []
        self.rewind()
        try:
            for batch in self.batches:
                batch.prepare()
                batch.inputs.restore()
                if (loss := run(batch)) is not None:
                    losses.append(loss)
            return Outcome(*gradients.read(losses, self.measured() if measure else ()))
        except Exception as error:
            expected = symptoms.may_be_precision(error) or symptoms.is_out_of_memory(error)
            if symptoms.is_fatal(error) or isinstance(error, InputsChanged):
                raise
            if not (catching or expected):
                raise
            return Outcome(error=error)
