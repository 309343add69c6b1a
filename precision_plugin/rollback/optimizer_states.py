"""Load an earlier state into an optimizer that has gone on since.

The `load_state_dict` of bitsandbytes' 8-bit optimizers copies the state on the GPU, and leaves
paged state there. Only that method knows the state's layout, so a rollback must take that memory.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

from torch.optim import Optimizer


@contextmanager
def loading(optimizer: Optimizer, keep: Collection[str]) -> Iterator[None]:
    """Surround `load_state_dict`. The options to `keep` stay, and so do weights added since."""
    groups = optimizer.param_groups
    options = [{key: group[key] for key in keep if key in group} for group in groups]
    with ExitStack() as stack:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # a wrapper may lack them
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(_with_added_weights))
        try:
            yield
        finally:
            for group, loaded, kept in zip(groups, optimizer.param_groups, options, strict=True):
                new = {key: value for key, value in loaded.items() if key not in keep}
                group.update(new | kept)
            optimizer.param_groups = groups  # others may hold these very dicts


def _with_added_weights(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """List the weights and groups that were added since, with no state, as they had none then."""
    live, then = optimizer.param_groups, saved["param_groups"]
    if [len(group["params"]) for group in live] == [len(group["params"]) for group in then]:
        return saved
    unused = count(sum(len(group["params"]) for group in then))
    groups = []
    for index, group in enumerate(live):
        earlier = then[index] if index < len(then) else {"params": []}
        added = [next(unused) for _ in group["params"][len(earlier["params"]) :]]
        names = {"param_names": group["param_names"]} if "param_names" in group else {}
        groups.append(group | earlier | names | {"params": [*earlier["params"], *added]})
    return saved | {"param_groups": groups}
