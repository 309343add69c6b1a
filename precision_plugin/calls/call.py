"""One outermost call of a module, and what has been learned of calls like it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from precision_plugin.base import nested
from precision_plugin.base.ranks import ALONE, Ranks
from precision_plugin.calls.output_check import OutputCheck, tensors_of
from precision_plugin.healing.audit_schedule import AuditSchedule
from precision_plugin.healing.auditor import AuditedPass
from precision_plugin.healing.recurrence import Recurrence
from precision_plugin.numerics.finite import is_finite
from precision_plugin.replay.inputs import EditHistory, Inputs
from precision_plugin.replay.outcome import Outcome
from precision_plugin.replay.replay import MicroBatch, Replay
from precision_plugin.replay.save_point import Isolation
from precision_plugin.replay.undo import Undo, nothing


class Masks(Enum):
    """Whether a module returns -inf on purpose, as it does in masked logits."""

    NEVER = auto()
    HANDS_ON = auto()
    """Only when it is given some. That excuses no call whose input is finite."""
    MAKES = auto()


@dataclass(slots=True)
class CallKind:
    """Calls of one module, in one mode, with arguments that are alike."""

    schedule: AuditSchedule = field(default_factory=AuditSchedule)
    history: EditHistory = field(default_factory=EditHistory)
    recurrence: Recurrence = field(default_factory=Recurrence)
    calls: int = 0
    writes_state: bool = False
    """Whether they are known to change the model. Serving saves no state for those that do not."""
    draws: bool = False
    """Whether they are known to draw from torch's generators."""
    always_communicates: bool | None = None
    """Whether each that has run to its end had a collective in it. None before the first."""


def signature_of(inputs: Inputs) -> Hashable:
    """A prompt and a next token differ in how many tensors the cache holds."""
    return len(inputs.fields).bit_length(), *map(type, inputs.values.values())


def named_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {f"argument {index}": value for index, value in enumerate(args)} | kwargs


@dataclass(eq=False)
class Call:
    """What it takes to make a call again.

    It never holds the output, since a call that is trained on lives as long as that output's graph.
    """

    module: nn.Module
    forward: Callable[[], Any]
    """Makes the call, under the plan that is then in force."""
    inputs: Inputs
    kind: CallKind
    is_checked: bool = True
    """False if its output is left for the step to judge."""
    restore: Undo = nothing
    """Puts the model as it was before the call."""
    restore_statistics: Undo = nothing
    restore_rng: Undo = nothing
    ranks: Ranks = ALONE
    """Those that made the call together."""
    audit: AuditedPass | None = None
    """The pass that watched the call, and is waiting for its backward."""
    healed: bool = False
    has_lost_graph: bool = False
    """Whether the output that failed stands in for one whose graph could not be made again."""

    def inputs_are_finite(self) -> bool:
        return all(is_finite(tensor) for _, tensor in self.inputs.fields)

    def replay(self, isolation: Isolation, ranks: Ranks | None = None) -> Replay:
        """Return one for an audit, which is given the whole output."""
        return self._replay(isolation, ranks or self.ranks, lambda: tensors_of(self.forward()))

    def checked_replay(self, isolation: Isolation, check: OutputCheck) -> tuple[Replay, list[Any]]:
        """Also return a list that holds the output of the latest run, unless that raised."""
        outputs: list[Any] = []

        def forward() -> Tensor:
            outputs.clear()
            outputs.append(self.forward())
            return check.peak(outputs[0])

        return self._replay(isolation, self.ranks, forward), outputs

    def _replay(self, isolation: Isolation, ranks: Ranks, forward: Callable[[], Any]) -> Replay:
        batch = MicroBatch(forward, self.inputs, self.restore_rng, restore_state=self.restore)
        return Replay(isolation, ranks, [batch], nothing, list)


class Fault(Protocol):
    """A client's reason why a call could not be healed."""

    @property
    def in_fp32_too(self) -> bool: ...


F = TypeVar("F", bound=Fault)

Heal = Callable[[Replay, Outcome], Outcome | F]
"""A client's use of the healer. It returns a finite redo, or why there is none."""


@dataclass(slots=True)
class Checked(Generic[F]):
    """How a call has ended. Only this holds the output, so that a redo can have its memory."""

    output: Any
    outcome: Outcome
    """If it has an `error`, there is no output, and the client must raise that."""
    fault: F | None = None
    first_dtypes: list[torch.dtype] | None = None
    """If a redo has replaced the output, the dtypes that the first one had."""

    def dtypes(self) -> list[torch.dtype]:
        return [tensor.dtype for tensor in nested.tensors(self.output)]
