"""What a framework supplies to a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from precision_plugin.base.parallel import Sharding
from precision_plugin.replay.undo import Undo
from precision_plugin.rollback.reader import Reader
from precision_plugin.rollback.training_state import Stateful


@dataclass(frozen=True, kw_only=True)
class Host:
    """An adapter describes its framework with one of these, and hands it to `Run.bind`."""

    wrappers: Sequence[nn.Module] = ()
    """What the framework has put around the models, such as DDP."""
    sharding: Mapping[nn.Module, Sharding] = field(default_factory=dict)
    """For a wrapper that shards weights in a way of its own, how to deal with that."""
    roots_are_replayable: bool = True
    """False where a model's own `forward` is a one-shot redirection, as under Lightning's DDP."""
    owners: Sequence[Any] = ()
    """Objects outside the model whose attributes a step may write, such as a Trainer."""
    capture_logs: Callable[[], Undo] | None = None
    """Captures what a forward can log to the framework."""
    schedulers: Sequence[Any] = ()
    """They are saved and resumed, but not rolled back."""
    averages: Mapping[str, Stateful] = field(default_factory=dict)
    """Averaged copies of the weights, which are rolled back with the model."""
    checkpointed: Callable[[], Mapping[str, Any]] = dict
    """Returns the other objects that it saves. Any that copy the weights are rolled back too."""
    reader: Reader | None = None
    """Loads its checkpoints, for a rollback."""
    log_dir: str | None = None
    """The framework's own run folder, for when the `log_dir` setting is not given."""
    has_logger: bool = True
    """If not, a healthy run writes nothing in `log_dir`."""
    rescue_dir: str | None = None
    """Where to save if the device dies and no `checkpoint_dir` is set."""
