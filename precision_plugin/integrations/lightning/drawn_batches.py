"""A `training_step` that takes `dataloader_iter`: a replay is handed the batches that it drew."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from precision_plugin.base.patches import Patches
from precision_plugin.integrations.lightning import compat
from precision_plugin.replay.inputs import EditHistory, Inputs
from precision_plugin.replay.replaying import is_replaying
from precision_plugin.replay.undo import Undo
from precision_plugin.reporting.incidents import logger
from precision_plugin.training.run import Run


def keep_drawn_batches(run: Run, trainer: Any, patches: Patches) -> None:
    """Call before a driver wraps `training_step`, so that each of its replays comes through."""
    step = trainer.lightning_module.training_step
    if "dataloader_iter" not in inspect.signature(step).parameters:
        return
    logger.warning(
        "training_step takes dataloader_iter, so a replay is handed the batches that it drew.\n"
        "  A bad batch is skipped, but the field at fault is not named, and the batch is not saved."
    )

    def with_draws(original: Callable[..., Any], *args: Any) -> Any:
        *first, kwargs = args
        ((key, source),) = kwargs.items()
        return original(*first, OrderedDict({key: _Draws(run, source)}))

    for loop in compat.optimization_loops(trainer):
        patches.wrap(loop, "run", with_draws)
    patches.wrap(trainer.strategy, "training_step", lambda step, draws: step(draws()))


class _Status(NamedTuple):
    """What the iterator says of itself."""

    done: bool
    fetched: int
    length: int | None

    @classmethod
    def of(cls, source: Any) -> "_Status":
        return cls(source.done, source.fetched, source.length)


class _Draw(NamedTuple):
    item: Any
    inputs: Inputs
    status: _Status
    restore_rng: Undo
    """A data set may draw random numbers, and a replay does not run it."""


class _Draws:
    """What one `training_step` has drawn. Being callable, it is not taken for a batch."""

    def __init__(self, run: Run, source: Any) -> None:
        self._run, self._source = run, source
        self._drawn: list[_Draw] = []
        self._status = _Status.of(source)

    def __call__(self) -> "_Reader":
        """Begin a run. As in stock, each evaluation of a closure draws new batches."""
        if not is_replaying():
            self._drawn, self._status = [], _Status.of(self._source)
        return _Reader(self._status, self._draw)

    def _draw(self, index: int) -> _Draw:
        if index < len(self._drawn):
            self._drawn[index].inputs.restore()
            self._drawn[index].restore_rng()
            return self._drawn[index]
        latest = self._drawn[-1].status if self._drawn else self._status
        if latest != _Status.of(self._source):  # they belong to later steps
            raise StopIteration
        item = next(self._source)
        inputs = Inputs({"batch": item[0]}, EditHistory())
        status = _Status.of(self._source)
        self._drawn.append(_Draw(item, inputs, status, self._run.isolation.capture_rng()))
        return self._drawn[-1]


class _Reader(Iterator[Any]):
    """Stands for Lightning's iterator in one run of `training_step`."""

    def __init__(self, status: _Status, draw: Callable[[int], _Draw]) -> None:
        self.done, self.fetched, self.length = status
        self._draw, self._count = draw, 0

    def __next__(self) -> Any:
        try:
            draw = self._draw(self._count)
        except StopIteration:
            self.done = True
            raise
        self._count += 1
        self.done, self.fetched, self.length = draw.status
        return draw.item
