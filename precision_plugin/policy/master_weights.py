"""Give half trainable weights fp32 masters or compensation, or say why they stay as they are."""

import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precision_plugin.base.model import ModelTree
from precision_plugin.base.parallel import local
from precision_plugin.base.ranks import Ranks
from precision_plugin.errors import SettingsError
from precision_plugin.numerics import masters
from precision_plugin.numerics.compensation import state
from precision_plugin.numerics.compensation.compensator import (
    WIDENED_BYTES,
    Compensator,
    bf16_weights,
    obstacle,
    piece_size,
)
from precision_plugin.numerics.compensation.traits import Split, Traits, traits_of
from precision_plugin.numerics.device_memory import STAYS, DeviceMemory, Placement, moments_of
from precision_plugin.reporting import observed_messages
from precision_plugin.reporting.incidents import IncidentLog, logger, speak_for
from precision_plugin.settings import Settings

_NO_ROOM = "fp32 master weights would not fit on the GPU"

_masterless: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The modules of models that can have no masters. That may be found before there is a run."""


def prepare(
    tree: ModelTree,
    settings: Settings,
    log: IncidentLog,
    step: int = 0,
    optimizers: Sequence[Optimizer] = (),
    placement: Placement = STAYS,
) -> None:
    """Upcast, if that is wanted and fits.

    Call on every rank before a framework wraps the model, and again once there are optimizers.
    """
    weights = masters.half_trainable(
        dict.fromkeys([*tree.parameters.values(), *masters.weights_of(optimizers)])
    )
    if settings.observe:
        if weights and settings.master_weights:
            count = sum(p.numel() for p in weights)
            log.record(step, "upcast", observed_messages.would_upcast(count))
        return None
    if not settings.master_weights:
        _refuse_fp16(weights, "master_weights=False")
        return _warn_of_plain_bf16("master_weights=False") if weights else None
    if settings.master_weights == "compensated":
        return _refuse_fp16(weights, 'master_weights="compensated" is for bf16 weights')
    if not _masterless.isdisjoint(tree.names):
        return _refuse_fp16(weights, _NO_ROOM)
    ranks = Ranks.world(settings.alone)
    in_bf16 = all(weight.dtype == torch.bfloat16 for weight in weights)
    if in_bf16 and (wrapper := masters.wrapper_around(tree, weights)):
        _masterless.update(tree.names)
        speak_for(ranks.rank)
        logger.warning(
            "The model is already inside %s, so its weights stay in bf16, and keep 8 more bits in "
            "the optimizer.\n  For fp32 masters, call upcast(model) before you wrap it.",
            wrapper,
        )
        return None
    if weights and not ranks.all(_masters_fit(tree, weights, optimizers, placement)):
        _refuse_fp16(weights, _NO_ROOM)
        _masterless.update(tree.names)
        speak_for(ranks.rank)
        logger.warning(
            "%s, with room for the activations.\n  The weights stay in bf16, and keep 8 more bits "
            'in the optimizer. To start that way: master_weights="compensated"',
            _NO_ROOM,
        )
        return None
    masters.refuse_wrapped(tree, weights)
    buffers = masters.half_buffers(tree)
    if weights or (buffers and not settings.as_found):  # which has no autocast to pair them up
        masters.widen_in(tree, [*weights, *buffers], optimizers)
        count = sum(p.numel() for p in weights)
        log.record(
            step,
            "upcast",
            f"{count:,} trainable weights and {len(buffers)} buffers were in half precision, "
            "where an optimizer's small updates are lost.\n"
            f"  They are now fp32, which takes {2 * count / 2**20:,.1f} MiB more, and as much "
            "again for the gradients and for each optimizer moment.",
        )
    masters.widen_twins(tree)
    return None


def check_wrapped(tree: ModelTree, settings: Settings) -> None:
    """Refuse fp16 weights inside DDP or FSDP. bf16 ones wait for `prepare`, which may keep them."""
    if settings.master_weights is True and not settings.observe:
        half = masters.half_trainable(tree.parameters.values())
        masters.refuse_wrapped(tree, [p for p in half if p.dtype == torch.float16])


class Compensation:
    """Attaches a `Compensator` to each of a run's optimizers whose weights stay in bf16."""

    def __init__(self, tree: ModelTree, settings: Settings, ranks: Ranks) -> None:
        self._tree, self._settings, self._ranks = tree, settings, ranks
        self._attached: dict[Optimizer, Compensator] = {}
        self._given_up: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def add(self, optimizers: Sequence[Optimizer]) -> None:
        """Call as soon as an optimizer is known, since a checkpoint may be loaded into it."""
        for optimizer in optimizers:
            known = optimizer in self._attached or optimizer in self._given_up
            if not known and self._is_wanted(optimizer):
                self._attach(optimizer)

    def set_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Call after `prepare`, with all the optimizers of the run."""
        for optimizer in [each for each in self._attached if each not in optimizers]:
            self._attached.pop(optimizer).close()
        self.add(optimizers)
        for optimizer in optimizers:
            if optimizer not in self._attached and not bf16_weights(optimizer):
                state.remove(optimizer)  # what came with a compensated run's checkpoint

    def inside(self, hooks: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Return the context of an update, in which our step hooks are inside any others."""
        return self._stepping(hooks) if self._attached else hooks

    @contextmanager
    def _stepping(self, hooks: AbstractContextManager[None]) -> Iterator[None]:
        with hooks, ExitStack() as stack:
            for compensator in self._attached.values():
                stack.enter_context(compensator.stepping())
            yield

    def close(self) -> None:
        while self._attached:
            self._attached.popitem()[1].close()
        _masterless.difference_update(self._tree.names)

    def _is_wanted(self, optimizer: Optimizer) -> bool:
        if self._settings.observe:
            return False
        if self._settings.master_weights is not True:
            return bool(self._settings.master_weights and bf16_weights(optimizer))
        if not _masterless.isdisjoint(self._tree.names):
            return bool(bf16_weights(optimizer))
        # A framework may hand over the optimizer before the model.
        kept = {id(p) for module in _masterless for p in module.parameters(recurse=False)}
        return any(id(p) in kept for p in bf16_weights(optimizer))

    def _attach(self, optimizer: Optimizer) -> None:
        asked = self._settings.master_weights == "compensated"
        if (reason := obstacle(optimizer)) is None:
            traits = traits_of(optimizer)
            if not (asked or self._ranks.all(self._fits(optimizer, traits))):
                reason = "that would not fit either"
            else:
                self._attached[optimizer] = Compensator(optimizer, traits, self._ranks)
                if traits.split is Split.NONE:
                    logger.warning(
                        "%s may combine its tensors, so each step widens them all to fp32 at once."
                        "\n  For that moment it needs more memory than fp32 master weights do.",
                        type(optimizer).__name__,
                    )
                return
        if asked:
            raise SettingsError(
                f'master_weights="compensated" cannot be used: {reason}. Set master_weights=True '
                "for fp32 master weights, or use another optimizer."
            )
        self._given_up.add(optimizer)
        wrapper = masters.wrapper_around(self._tree, bf16_weights(optimizer))
        cause = f"they are already inside {wrapper}" if wrapper else _NO_ROOM
        _warn_of_plain_bf16(f"{cause}, and they cannot be compensated: {reason}")

    def _fits(self, optimizer: Optimizer, traits: Traits) -> bool:
        """The widened piece needs no margin: the activations are gone by then."""
        weights = bf16_weights(optimizer)
        sizes = [local(p).numel() for p in weights]
        widened = {
            Split.ELEMENT: piece_size(weights),
            Split.TENSOR: max(piece_size(weights), *sizes),
            Split.NONE: sum(sizes),
        }[traits.split]
        moments = moments_of(optimizer) if traits.state_bytes is None else traits.state_bytes / 2
        memory = DeviceMemory(self._tree, [optimizer], Placement(self._tree.device), moments)
        return memory.fits(weights, max(2, 1 + WIDENED_BYTES * widened / max(sum(sizes), 1)))


def _masters_fit(
    tree: ModelTree, weights: list[Tensor], optimizers: Sequence[Optimizer], placement: Placement
) -> bool:
    """Until the optimizer is known, assume Adam.

    fp16 weights have nothing to fall back on, so they are refused only if they cannot fit.
    """
    in_fp16 = any(p.dtype == torch.float16 for p in weights)
    moments = max(map(moments_of, optimizers), default=0 if in_fp16 else 2)
    wider = 2 * (2 + moments)  # the weights, the gradients and each moment
    memory = DeviceMemory(tree, optimizers, placement, moments)
    return memory.fits(weights, wider if in_fp16 else 2 * (wider + 2))  # autocast saves a half copy


def _refuse_fp16(weights: Sequence[Tensor], reason: str) -> None:
    if any(p.dtype == torch.float16 for p in weights):
        raise SettingsError(
            f"The trainable weights are fp16 and {reason}. An optimizer cannot train them: its "
            "epsilon and squared gradients round to zero. Allow master_weights, load the model in "
            "bf16, or train an adapter over a frozen base."
        )


def _warn_of_plain_bf16(reason: str) -> None:
    warnings.warn(
        f"The trainable weights stay in bf16 because {reason}. Updates below 0.4% of a weight "
        "will be rounded away.",
        stacklevel=3,
    )
