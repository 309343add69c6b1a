"""Let fp32 copies stand in for half weights and buffers during one call, and keep what it writes.

A buffer's copy takes its slot, so the module can edit or replace it as it would the buffer. A
weight's copy goes in the module's `__dict__`, where attribute look-up finds it first, and so
`parameters()` still gives what FSDP and the optimizer know. The copy of a DTensor takes the slot,
since transformers' tensor parallelism puts its own stand-in there, which must be the one found.

Neither `.data` nor BatchNorm bumps a version counter, and a comparison would wait for the device.
So a copy that may have been edited is written back regardless. If it was not, no value changes.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from precision_plugin.base.parallel import is_sharded, is_under_fsdp, local
from precision_plugin.base.torch_internals import values_are_out_of_reach
from precision_plugin.numerics.finite import is_plain
from precision_plugin.numerics.masters import HALF

Slot = tuple[nn.Module, str, str]
"""A module, "_parameters" or "_buffers", and a key of that dict."""


class Fp32Copies:
    """Those of one call."""

    def __init__(self, called: nn.Module) -> None:
        self._called = called
        self._copies: dict[Tensor, _Copy] = {}
        """Tied tensors share one."""
        self._buffers: list[tuple[dict[str, Any], str, _Copy]] = []
        self._weights: list[tuple[dict[str, Any], str, Tensor | None]] = []
        """Where a weight's copy is, and what was there before."""

    def put_in(self, slots: Iterable[Slot]) -> None:
        for owner, kind, key in slots:
            holder = getattr(owner, kind)
            if not _can_be_copied(original := holder.get(key)):
                continue
            if is_sharded(original) and owner is not self._called and is_under_fsdp(owner):
                continue  # FSDP may be yet to gather it, so that is left to the child's wrapper
            # An enclosing call's copy serves, unless a hook has moved the weight since.
            if key in vars(owner) and vars(owner)[key].device == original.device:
                continue
            if _is_fetched_ahead(original):
                continue
            if original not in self._copies:
                self._copies[original] = _Copy(original, holder, key, kind == "_buffers")
            copy = self._copies[original]
            if kind == "_buffers":
                self._buffers.append((holder, key, copy))
            else:
                # torch 2.11 cannot compile an edit of `__dict__`, so a graph uses the slot.
                takes_slot = torch.compiler.is_compiling() or is_sharded(original)
                holder = holder if takes_slot else vars(owner)
                self._weights.append((holder, key, holder.get(key)))
            _put_briefly(holder, key, copy.wide)

    def take_out(self, may_edit_weights: bool) -> None:
        """`may_edit_weights` says to write the weights back too, though no edit is known."""
        for holder, key, before in self._weights:
            _put_briefly(holder, key, before)
        for holder, key, copy in self._buffers:
            if (now := holder.get(key)) is copy.wide:
                _put_briefly(holder, key, copy.wide if copy.has_outgrown_half() else copy.original)
            elif now is not None:
                _put_briefly(holder, key, _narrowed(now, copy.original.dtype))
        for copy in self._copies.values():
            copy.write_back(may_edit_weights)


class _Copy:
    """One half tensor, and its fp32 copy."""

    def __init__(self, original: Tensor, holder: dict[str, Any], key: str, is_buffer: bool) -> None:
        self.original, self._holder, self._key, self._is_buffer = original, holder, key, is_buffer
        if torch.compiler.is_compiling():
            self.wide, self._before = original.float(), original.float()
            return
        if torch.is_inference_mode_enabled():  # whose tensors have no version counter
            with torch.inference_mode(False), torch.no_grad():
                self.wide = original.float()
        else:
            self.wide = original.float()
        self._original_mark, self._wide_mark = _mark(original), _mark(self.wide)

    def has_outgrown_half(self) -> bool:
        """Such a buffer stays fp32, since the next call would find infinity in the half one."""
        return self._is_known_edited() and _fits(self.wide, self.original.dtype) is False

    def write_back(self, may_edit_weights: bool) -> None:
        original, wide = self.original, self.wide
        # ZeRO 3, FSDP and offloading may have taken the tensor away during the call.
        if self._holder.get(self._key) is not original or not _can_be_edited(original):
            return
        may_be_edited = self._is_buffer or may_edit_weights
        if torch.compiler.is_compiling():
            if self._is_buffer:  # what was written through another name for it must stand
                edited = torch.where(wide == self._before, original, wide.to(original.dtype))
                original.data.copy_(edited.detach())
        elif self._is_known_edited() or (may_be_edited and self._may_differ()):
            self._keep_edit()

    def _is_known_edited(self) -> bool:
        return not torch.compiler.is_compiling() and _mark(self.wide) != self._wide_mark

    def _may_differ(self) -> bool:
        """A replay or an audit, which waits anyway, would take a needless write for the user's."""
        original = self.original
        if _mark(original) != self._original_mark:  # it was written through another name
            return False
        if not torch._C._len_torch_dispatch_stack() or values_are_out_of_reach(
            original.device.type
        ):
            return True
        with _disable_current_modes():
            return not torch.equal(local(self.wide).detach(), local(original).detach().float())

    def _keep_edit(self) -> None:
        original, wide = self.original, self.wide
        is_weight = original.is_leaf and original.requires_grad
        if original.shape != wide.shape:
            original.data = wide.detach().to(original.dtype)
        elif wide.requires_grad and not is_weight and self._is_known_edited():
            original.copy_(wide)  # a later call's gradient flows through it, as in stock
        else:
            with torch.inference_mode(original.is_inference()):
                original.data.copy_(wide.detach())


def _can_be_copied(tensor: Tensor | None) -> bool:
    """Until a child is called, its weight is empty under ZeRO 3, and on the meta device if it is
    offloaded. The child's own wrapper makes the copy then.
    """
    if tensor is None or tensor.dtype not in HALF:
        return False
    return not tensor.is_meta and tensor.numel() > 0


def _can_be_edited(tensor: Tensor) -> bool:
    """An expanded view cannot be, in stock either."""
    if not is_plain(local(tensor)) or tensor.numel() == 0:
        return False
    return not any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def _mark(tensor: Tensor) -> tuple[int, int] | None:
    """Return what changes with `tensor.data = ...`, and with most edits in place."""
    piece = local(tensor)
    if not is_plain(piece) or torch._C._functorch.is_functorch_wrapped_tensor(piece):
        return None
    return 0 if tensor.is_inference() else tensor._version, piece.untyped_storage()._cdata


def _is_fetched_ahead(weight: Any) -> bool:
    """Whether ZeRO 3 has this weight for a child that is yet to be called, and to make the copy.

    It has its full shape while its gather is still in flight. After that, the gradient of an early
    copy would reach it only when the child's backward had let go of it again.
    """
    if not hasattr(weight, "ds_status"):
        return False
    is_held = weight.ds_persist or weight.ds_active_sub_modules or not torch.is_grad_enabled()
    return weight.ds_status.name != "AVAILABLE" or not is_held


def _narrowed(replacement: Tensor, dtype: torch.dtype) -> Tensor:
    """A new buffer takes the dtype of the old one, which code outside the region expects."""
    narrows = replacement.dtype == torch.float32 and _fits(replacement, dtype)
    return replacement.to(dtype) if narrows else replacement


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool | None:
    """Whether no value would overflow. None if they cannot be read, or other ranks may differ."""
    if dtype == torch.bfloat16:
        return True
    if torch.compiler.is_compiling() or values_are_out_of_reach(tensor.device.type):
        return None
    has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    if has_peers or not is_plain(tensor):
        return None
    with _disable_current_modes():
        values = tensor.detach()
        return not (values.to(dtype).isinf() & values.isfinite()).any().item()


def _put(holder: dict[str, Any], key: str, value: Tensor | None) -> None:
    if value is None:
        holder.pop(key, None)
    else:
        holder[key] = value


def _put_briefly(*args: Any) -> None:
    """A compiled checkpoint refuses side effects, unless told that they are undone within it."""
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_put, *args)
    else:
        _put(*args)
