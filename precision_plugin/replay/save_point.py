"""One isolation for every replay: what a step can write is saved, and put back.

Nobody knows that an attempt will fail, and copying everything on every step is too slow. So:

    every step          attributes one level deep, hooks, small buffers, metrics and logs,
                        and the places that steps are known to write
    first step, audits  everything, and then a comparison that shows which places were written
    before a replay     everything, with tensors copied only when an op is about to edit them
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from precision_plugin.base.model import ModelTree, join, unwrap
from precision_plugin.replay import rnn_dropout, undo
from precision_plugin.replay.attributes import (
    PATCHED,
    TORCHS_OWN,
    SavedAttributes,
    keeps_its_attributes,
)
from precision_plugin.replay.tensors import CopyOnWrite, EditDetector, SavedTensor
from precision_plugin.replay.undo import Undo, chain_undo
from precision_plugin.replay.values import CONSTANT_TYPES, SavedValue

_MANY_MODULES = 256
"""Above this, a step saves the attributes of torch's own layers only where they are written."""
_FIRST_COPIES = 16 * 2**20
"""How many bytes of tensors are copied while it is not yet known which a step edits."""
_FIRST_HOST_COPIES = 256 * 2**20
"""In the very first run, larger buffers and frozen weights are copied to the host, up to this."""


class Place(NamedTuple):
    """An attribute, weight or buffer, by the id of the object that has it."""

    holder: int
    key: str


class Isolation:
    """Makes save points for a model, and remembers which places its steps write."""

    def __init__(self, tree: ModelTree) -> None:
        self.tree = tree
        self.owners: Sequence[Any] = ()
        """Objects outside the model whose attributes a step may write, such as a Trainer."""
        self.registered: Sequence[nn.Module] = ()
        """Modules outside the model that the user has named, whose metrics a step may update."""
        self.capture_logs: Callable[[], Undo] = chain_undo
        self.missed: list[str] = []
        """The names of places that the latest attempt wrote, and that were not saved for it."""
        self._written: dict[Place, bool] = {}
        """For each place that steps write, whether they edit its tensors in place."""
        self._studied: set[Hashable] = set()
        self.rescan()

    def rescan(self) -> None:
        outside = (each for module in self.registered for each in module.modules())
        self._metrics = list(filter(undo.is_metric, [*self.tree.names, *outside]))
        self._rnns = list(filter(rnn_dropout.has_dropout, self.tree.names))
        self._holders: dict[int, Any] = {id(module): module for module in self.tree.names}
        self._holders |= {id(owner): owner for owner in self.owners}
        self._written = {
            p: edits for p, edits in self._written.items() if p.holder in self._holders
        }
        self._studied.clear()
        self._subtrees: dict[nn.Module, list[nn.Module]] = {}
        self._rewritten: set[int] = set()
        """The ids of the holders whose attributes a run has been seen to set."""
        self._saved_each_step: dict[nn.Module | None, list[nn.Module]] = {}

    def capture_rng(self) -> Undo:
        return undo.capture_rng(self.tree.devices, self._rnns)

    def capture_statistics(self, modules: Collection[nn.Module] | None = None) -> Undo:
        """Capture what a skipped step must not count in: small buffers, metrics and logs."""
        buffers = undo.capture_buffers(self.tree.names if modules is None else modules)
        return chain_undo(buffers, undo.capture_metrics(self._metrics), self.capture_logs())

    def capture(
        self, module: nn.Module | None = None, study: bool = False, stepped: Collection[Tensor] = ()
    ) -> "SavePoint":
        """Call before the first run of the whole model, or of one module, and `seal` after it.

        The first such run, and any with `study`, shows which places are written. The weights that
        an optimizer has `stepped` by then are left out.
        """
        self.missed = []
        modules = self._modules_in(module)
        unit = None if module is None else (id(module), module.training)
        study = study or unit not in self._studied
        point = SavePoint(self, modules, modules if study else self._likely_written(module))
        if study:
            is_first = unit not in self._studied
            self._studied.add(unit)
            point.save(self._all_places(point.holders), stepped)
            point.study(is_first)
        elif self._written:
            within = set(map(id, point.holders))
            point.save([place for place in self._written if place.holder in within], stepped)
        return point

    def capture_everything(self) -> "SavePoint":
        """Call before replays, and run them under the result's `copy_on_write`."""
        point = SavePoint(self, self.tree.names, self.tree.names)
        point.save(self._all_places(point.holders))
        point.save_hooks_and_generators()
        return point

    def edits_in_place(self, place: Place) -> bool:
        return self._written.get(place, False)

    def learn(self, place: Place, edits: bool, was_saved: bool) -> None:
        """Note that steps write `place`."""
        is_news = place not in self._written or edits > self._written[place]
        self.learn_rewritten([self._holders[place.holder]])
        self._written[place] = edits or self.edits_in_place(place)
        if is_news and not was_saved:
            holder = self._holders[place.holder]
            owner = (
                self.tree.names[holder] if isinstance(holder, nn.Module) else type(holder).__name__
            )
            self.missed.append(join(owner, place.key))

    def learn_rewritten(self, holders: Iterable[Any]) -> None:
        if new := set(map(id, holders)) - self._rewritten:
            self._rewritten |= new
            self._saved_each_step.clear()

    def value_at(self, place: Place) -> Any:
        own = vars(self._holders[place.holder])
        for slots in (own, own.get("_parameters", ()), own.get("_buffers", ())):
            if place.key in slots:
                return slots[place.key]
        return None

    def out_of_bounds(self) -> set[int]:
        """Return the ids of what a walk from an attribute must not enter."""
        sharded = self.tree.parameters.values() if self.tree.wrappers.shards_weights else ()
        return {*self._holders, *map(id, sharded)}  # ZeRO 3 also keeps them in attributes

    def _modules_in(self, module: nn.Module | None) -> Collection[nn.Module]:
        """A framework's function may call any model. Wrappers such as DDP are left out."""
        if module is None or unwrap(module) not in self.tree.names:
            return self.tree.names
        if module not in self._subtrees:
            self._subtrees[module] = [m for m in self.tree.subtree(module) if m in self.tree.names]
        return self._subtrees[module]

    def _likely_written(self, module: nn.Module | None) -> Collection[nn.Module]:
        if len(modules := self._modules_in(module)) <= _MANY_MODULES:
            return modules
        key = None if modules is self.tree.names else module
        if key not in self._saved_each_step:
            self._saved_each_step[key] = [
                each
                for each in modules
                if id(each) in self._rewritten or not keeps_its_attributes(each)
            ]
        return self._saved_each_step[key]

    def _all_places(self, holders: Sequence[Any]) -> Iterator[Place]:
        """Weights come last, as the least likely to be written."""
        walked = [each for each in holders if not undo.is_metric(each)]
        for holder in walked:
            own = vars(holder)
            for key in own.keys() - TORCHS_OWN - PATCHED:
                if type(own[key]) not in CONSTANT_TYPES:
                    yield Place(id(holder), key)
            for key, buffer in own.get("_buffers", {}).items():
                if buffer is not None and not undo.is_always_saved(buffer):
                    yield Place(id(holder), key)
        # FSDP and ZeRO 3 swap the weights themselves in every forward.
        for holder in () if self.tree.wrappers.shards_weights else walked:
            yield from (Place(id(holder), key) for key in vars(holder).get("_parameters", ()))


class SavePoint:
    """The state before one run of the user's code. `restore` may be called any number of times."""

    def __init__(
        self, isolation: Isolation, modules: Collection[nn.Module], saved: Collection[nn.Module]
    ) -> None:
        """It has the buffers and hooks of all `modules`, and the attributes of the `saved` ones."""
        self._isolation = isolation
        self.holders = [*saved, *isolation.owners]
        self.restore_statistics = isolation.capture_statistics(modules)
        self._attributes = SavedAttributes(self.holders, modules)
        self._values: dict[Place, SavedValue] = {}
        self._detector: EditDetector | None = None
        self._restore_rng = chain_undo()

    def restore(self) -> None:
        self.restore_attributes()
        self.restore_statistics()
        self._restore_rng()

    def restore_attributes(self) -> None:
        """Leave the running statistics, in which an earlier run may have left a NaN."""
        self._attributes.restore()
        for value in self._values.values():
            value.restore()

    def seal(self) -> None:
        """Call when the first run has ended, or has raised."""
        self._attributes.seal()
        if self._detector is None:
            return
        self._detector.mark_edited()
        self._detector = None
        self._values = dict(self.learn_writes(by_first_run=True))

    def learn_writes(self, by_first_run: bool = False) -> list[tuple[Place, SavedValue]]:
        """Tell the isolation which places have changed since, and return them."""
        self._isolation.learn_rewritten(self._attributes.changed())
        changed = [(place, value) for place, value in self._values.items() if value.has_changed()]
        for place, value in changed:
            edited = [each for each in value.tensors if each.edited]
            saved = by_first_run and all(each.copy is not None for each in edited)
            self._isolation.learn(place, bool(edited), saved)
        return changed

    def copy_on_write(self) -> AbstractContextManager[Any]:
        return CopyOnWrite(self._tensors())

    def save(self, places: Iterable[Place], leave_out: Collection[Tensor] = ()) -> None:
        seen = self._isolation.out_of_bounds() | set(map(id, leave_out))
        for place in places:
            if value := SavedValue(self._isolation.value_at(place), seen):
                self._values[place] = value
                for each in value.tensors if self._isolation.edits_in_place(place) else ():
                    each.keep_copy()

    def study(self, is_first: bool) -> None:
        """Get ready to learn, at `seal`, what the run writes."""
        room, host_room = _FIRST_COPIES, _FIRST_HOST_COPIES * is_first
        for each in self._tensors():
            if each.data.numel() <= undo.LARGEST_SAVED and each.data.nbytes <= room:
                room -= each.data.nbytes
                each.keep_copy()
            elif each.data.nbytes <= host_room and not each.tensor.requires_grad:
                host_room -= each.data.nbytes
                each.keep_copy("cpu")
        self._attributes.save_hooks()
        self._detector = EditDetector(self._tensors())

    def save_hooks_and_generators(self) -> None:
        self._attributes.save_hooks()
        self._restore_rng = self._isolation.capture_rng()

    def _tensors(self) -> list[SavedTensor]:
        return [each for value in self._values.values() for each in value.tensors]
