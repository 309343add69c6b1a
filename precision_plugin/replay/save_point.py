"""Save what a step can write in the model, so that a replay can put it back.

[Note: save points]
Nobody knows that a run will fail, and copying everything in every step is too slow. So:

    every step          attributes one level deep, hooks, small buffers, metrics and logs,
                        and the places that steps are known to write
    first step, audits  everything, and then a comparison that learns which places were written
    before a replay     everything, with tensors copied only when an op is about to edit them

A place that is first written by the very run that fails cannot be put back. It is listed in
`Isolation.missed`, and the message says so.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn

from precision_plugin.base.model import ModelTree, join, unwrap
from precision_plugin.numerics.finite import is_plain
from precision_plugin.replay import rnn_dropout, undo
from precision_plugin.replay.attributes import (
    PATCHED,
    TORCHS_OWN,
    SavedAttributes,
    keeps_its_attributes,
)
from precision_plugin.replay.buffers import LARGEST_SAVED, SmallBuffers, is_always_saved
from precision_plugin.replay.state import CONSTANT_TYPES, FROM_AN_ATTRIBUTE, SavedState
from precision_plugin.replay.tensors import CopyOnWrite, EditDetector, SavedTensor, can_be_saved
from precision_plugin.replay.undo import Undo, chain_undo, nothing

_MANY_MODULES = 64
"""Above this, a step passes over torch's own layers, but for those that were seen to be written or
have buffers. Audits and replays look at all of them again."""
_FIRST_COPIES = 16 * 2**20
"""How many bytes of tensors are copied while it is not yet known which a step edits."""
_FIRST_HOST_COPIES = 256 * 2**20
"""In the very first run, larger buffers and frozen weights are copied to the host, up to this."""


class Place(NamedTuple):
    """An attribute, weight or buffer, by the id of the object that has it."""

    holder: int
    key: str


class SavedValue:
    """The state below one place, with its tensors."""

    def __init__(self, value: Any, seen: set[int]) -> None:
        self._state = SavedState({"": value}, FROM_AN_ATTRIBUTE, seen)
        found = {id(each): each for _, each in self._state.fields if id(each) not in seen}
        seen.update(found)
        self.tensors = [SavedTensor(t) for t in found.values() if is_plain(t) and can_be_saved(t)]

    def __bool__(self) -> bool:
        return bool(self.tensors) or not self._state.is_empty

    def has_changed(self) -> bool:
        """An edit of a tensor in place counts once its `SavedTensor` has been told."""
        return self._state.has_changed() or any(t.edited or t.repointed for t in self.tensors)

    def restore(self) -> None:
        self._state.restore()
        for each in self.tensors:
            each.restore()


class Isolation:
    """Makes save points for a model, and remembers which places its steps write."""

    def __init__(self, tree: ModelTree) -> None:
        self.tree = tree
        self.owners: Sequence[Any] = ()
        """Objects outside the model whose attributes a step may write, such as a Trainer."""
        self.registered: Sequence[nn.Module] = ()
        """Modules outside the model that the user has named, whose metrics a step may update."""
        self.capture_logs: Callable[[], Undo] | None = None
        """Captures what a forward can log to a framework."""
        self.may_rewind: Callable[[str], bool] | None = None
        """Which of the global generators are ours to set, by name. None means all."""
        self.missed: list[str] = []
        """The names of places that the latest attempt wrote, and that were not saved for it."""
        self._written: dict[Place, bool] = {}
        """For each place that steps write, whether they edit its tensors in place."""
        self._learned: set[Hashable] = set()
        """The modules and modes whose writes have been looked for. None is the whole model."""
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
        hooked = (each for each in self.tree.names if each._forward_hooks)
        weights = (weight for module in hooked for weight in module.parameters(recurse=False))
        self.annotated_weights = (
            [] if self.tree.wrappers.shards_weights else [each for each in weights if vars(each)]
        )
        """Those in whose attributes a hook may keep count, as Opacus does."""
        self._learned.clear()
        self._buffers: dict[nn.Module | None, SmallBuffers] = {}
        self._subtrees: dict[nn.Module | None, list[nn.Module]] = {}
        self._rewritten: set[int] = set()
        """The ids of the holders whose attributes a run has been seen to set."""
        self._saved_each_step: dict[nn.Module | None, list[nn.Module]] = {}

    def capture_rng(self) -> Undo:
        return undo.capture_rng(self.tree.devices, self._rnns, self.may_rewind)

    def capture_statistics(self, module: nn.Module | None = None) -> Undo:
        """Capture what a skipped step must not count in: small buffers, metrics and logs."""
        if module not in self._buffers:
            self._buffers[module] = SmallBuffers(self._likely_to_have_buffers(module))
        undo_buffers = self._buffers[module].capture()
        if not self._metrics and self.capture_logs is None:
            return undo_buffers
        undo_logs = nothing if self.capture_logs is None else self.capture_logs()
        return chain_undo(undo_buffers, undo.capture_metrics(self._metrics), undo_logs)

    def capture_effects(self) -> Undo:
        """Capture the generators and the statistics."""
        return chain_undo(self.capture_rng(), self.capture_statistics())

    def release(self) -> None:
        """Let go of the buffers, which the user may be about to move off the device."""
        self._buffers.clear()

    def capture(
        self,
        module: nn.Module | None = None,
        learn: bool = False,
        stepped: Collection[Tensor] = (),
        statistics: Undo | None = None,
    ) -> "SavePoint":
        """Call before the first run of the whole model, or of one module.

        Args:
            learn: Whether to find out which places the run writes. The first such run always does.
            stepped: Weights that an optimizer will update during the run, which are left out.
            statistics: A capture of them that is still current.
        """
        self.missed = []
        modules = self.modules_in(module)
        unit = None if module is None else (id(module), module.training)
        is_first = unit not in self._learned
        saved = modules if learn or is_first else self._likely_written(module, modules)
        if learn:
            self._buffers.clear()
        point = SavePoint(self, modules, saved, statistics or self.capture_statistics(module))
        if learn or is_first:
            self._learned.add(unit)
            point.save(self._all_places(point.holders), stepped)
            point.watch_for_writes(is_first)
        elif self._written:
            within = set(map(id, point.holders))
            point.save([place for place in self._written if place.holder in within], stepped)
        return point

    def capture_everything(self) -> "SavePoint":
        """Call before replays, and run them under the result's `copy_on_write`."""
        self._buffers.clear()
        point = SavePoint(self, self.tree.names, self.tree.names, self.capture_statistics())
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

    def modules_in(self, module: nn.Module | None) -> Collection[nn.Module]:
        """A framework's function may call any model. Wrappers such as DDP are left out."""
        if module not in self._subtrees:
            names = self.tree.names
            is_a_part = module is not None and unwrap(module) in names
            found = self.tree.subtree(module) if module is not None and is_a_part else names
            self._subtrees[module] = [each for each in found if each in names]
        return self._subtrees[module]

    def is_whole_model(self, module: nn.Module) -> bool:
        return len(self.modules_in(module)) == len(self.tree.names)

    def _likely_written(
        self, module: nn.Module | None, modules: Collection[nn.Module]
    ) -> Collection[nn.Module]:
        if len(modules) <= _MANY_MODULES:
            return modules
        if module not in self._saved_each_step:
            self._saved_each_step[module] = [
                each
                for each in modules
                if id(each) in self._rewritten or not keeps_its_attributes(each)
            ]
        return self._saved_each_step[module]

    def _likely_to_have_buffers(self, module: nn.Module | None) -> Collection[nn.Module]:
        if len(modules := self.modules_in(module)) <= _MANY_MODULES:
            return modules
        return [each for each in modules if each._buffers or not keeps_its_attributes(each)]

    def _all_places(self, holders: Sequence[Any]) -> Iterator[Place]:
        """Weights come last, as the least likely to be written."""
        walked = [each for each in holders if not undo.is_metric(each)]
        for holder in walked:
            own = vars(holder)
            for key in own.keys() - TORCHS_OWN - PATCHED:
                if type(own[key]) not in CONSTANT_TYPES:
                    yield Place(id(holder), key)
            for key, buffer in own.get("_buffers", {}).items():
                if buffer is not None and not is_always_saved(buffer):
                    yield Place(id(holder), key)
        # FSDP and ZeRO 3 swap the weights themselves in every forward.
        for holder in () if self.tree.wrappers.shards_weights else walked:
            yield from (Place(id(holder), key) for key in vars(holder).get("_parameters", ()))


class SavePoint:
    """The state before one run of the user's code. `restore` may be called any number of times."""

    def __init__(
        self,
        isolation: Isolation,
        modules: Collection[nn.Module],
        saved: Collection[nn.Module],
        restore_statistics: Undo,
    ) -> None:
        """It has the hooks of all `modules`, and the attributes of the `saved` ones."""
        self._isolation = isolation
        self.holders = [*saved, *isolation.owners]
        self.restore_statistics = restore_statistics
        self._attributes = SavedAttributes(self.holders + isolation.annotated_weights, modules)
        self._values: dict[Place, SavedValue] = {}
        self._detector: EditDetector | None = None
        self._restore_rng: Undo = nothing

    def restore(self) -> None:
        self.restore_attributes()
        self.restore_statistics()
        self._restore_rng()

    def restore_attributes(self) -> None:
        """Leave the running statistics, in which an earlier run may have left a NaN."""
        self._attributes.restore()
        for value in self._values.values():
            value.restore()

    def end_first_run(self) -> None:
        """Call when it has returned, or has raised."""
        self._attributes.end_first_run()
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

    def watch_for_writes(self, is_first: bool) -> None:
        """Get ready to learn, at `end_first_run`, what the run writes."""
        room, host_room = _FIRST_COPIES, _FIRST_HOST_COPIES * is_first
        for each in self._tensors():
            if each.data.numel() <= LARGEST_SAVED and each.data.nbytes <= room:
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

    def tensors(self) -> list[Tensor]:
        return [each.tensor for each in self._tensors()]

    def _tensors(self) -> list[SavedTensor]:
        return [each for value in self._values.values() for each in value.tensors]
