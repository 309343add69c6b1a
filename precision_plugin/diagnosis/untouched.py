"""Undo what a forward does beyond the usual buffers, generators and metrics.

A healing replay is rare and stands in for a step. An audit is an extra run of a healthy model, so
even a call counter, a cached table or a weight that initialises itself must be put back.
"""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precision_plugin import nested
from precision_plugin.diagnosis.modes import OpMode
from precision_plugin.isolation.inputs import Inputs
from precision_plugin.isolation.undo import overwrite
from precision_plugin.model import ModelTree
from precision_plugin.numerics.finite import is_plain

_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


@contextmanager
def untouched(tree: ModelTree, inputs: Inputs) -> Iterator[None]:
    """Put back attributes, weights, inputs and the user's own generators."""
    tensors = [*tree.parameters.values(), *(tensor for _, tensor in inputs.fields)]
    with ExitStack() as undo:
        undo.callback(inputs.restore_containers)
        for module in tree.names:
            own = {key: value for key, value in vars(module).items() if key not in _TORCHS_OWN}
            contents = {k: copy.copy(v) for k, v in own.items() if type(v) in _CONTAINERS}
            undo.callback(_restore_attributes, module, own, contents)
            tensors += [value for value in own.values() if isinstance(value, Tensor)]
        for wrapper in tree.wrappers.ddp:
            # Under no_grad DDP would share its buffers now, and then not in the real forward.
            flag = "require_forward_param_sync"
            undo.callback(setattr, wrapper, flag, getattr(wrapper, flag))
            setattr(wrapper, flag, False)
        tensors = list(filter(is_plain, tensors))
        undo.callback(_restore_data, [(tensor, tensor.data) for tensor in tensors])
        with _CopyOnWrite(tensors, undo):
            yield


_CONTAINERS = (list, dict, set, deque)


def _restore_attributes(module: nn.Module, own: dict[str, Any], contents: dict[str, Any]) -> None:
    for key in vars(module).keys() - own.keys() - _TORCHS_OWN:
        del vars(module)[key]
    vars(module).update(own)
    for key, members in contents.items():
        own[key].clear()
        (own[key].update if isinstance(members, dict | set) else own[key].extend)(members)


def _restore_data(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, data in pairs:
        if (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape):
            tensor.data = data


class _CopyOnWrite(OpMode):
    """Saves a tensor or a generator just before an op first changes it."""

    def __init__(self, tensors: Iterable[Tensor], undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._unsaved: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._unsaved.setdefault(tensor.untyped_storage()._cdata, []).append(tensor.data)

    def on_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Generator):
                    self._undo.callback(value.set_state, value.get_state())
        if func._schema.is_mutable:
            for written in filter(is_plain, nested.tensors((args[:1], kwargs.get("out")))):
                for tensor in self._unsaved.pop(written.untyped_storage()._cdata, ()):
                    self._undo.callback(overwrite, tensor, tensor.to("cpu", copy=True))
        return func(*args, **kwargs)
