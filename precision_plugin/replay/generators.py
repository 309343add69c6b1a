"""Read and set the global random generators: torch's on each device, Python's and NumPy's."""

import ctypes
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


class _NumpyState:
    """NumPy takes 60 microseconds to hand out its state, and few steps draw from it."""

    _MT19937_BYTES = 4 * 625

    def __init__(self) -> None:
        self._latest: tuple[bytes | None, Any] = None, None

    def state(self, numpy_random: Any) -> Any:
        generator = numpy_random.get_bit_generator()
        if type(generator) is not numpy_random.MT19937:
            return numpy_random.get_state(legacy=False)
        memory = ctypes.string_at(generator.ctypes.state_address, self._MT19937_BYTES)
        seen, state = self._latest
        if memory != seen or state["has_gauss"]:  # a spare normal is kept outside that memory
            state = numpy_random.get_state(legacy=False)
            self._latest = memory, state
        return state


_NUMPY = _NumpyState()
_CPU_ALONE = [torch.device("cpu")]


def get_states(devices: Sequence[torch.device]) -> dict[str, Any]:
    states = {"cpu": torch.default_generator.get_state(), "python": random.getstate()}
    if devices != _CPU_ALONE:
        states |= {key: state_of(device) for key, device in _accelerators(devices).items()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _NUMPY.state(numpy_random)
    return states


def set_states(
    devices: Sequence[torch.device],
    states: dict[str, Any],
    only: Callable[[str], bool] | None = None,
) -> None:
    """`only` picks generators by their keys in `states`."""
    chosen = set(filter(only, states))
    if "cpu" in chosen:
        torch.set_rng_state(states["cpu"])
    if "python" in chosen:
        random.setstate(states["python"])
    for key, device in _accelerators(devices).items():
        if key in chosen:
            torch.get_device_module(device).set_rng_state(states[key], device)
    if "numpy" in chosen and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(states["numpy"])


def is_torchs(key: str) -> bool:
    return key not in ("python", "numpy")


def state_of(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def move_to(device: torch.device, state: torch.Tensor) -> None:
    """Set one generator as drawing from it would. See [Note: cuDNN's dropout state]."""
    if device.type == "cpu":
        torch.set_rng_state(state)
    elif device.type == "cuda" and torch.cuda.default_generators:
        # This is a second generator on the same state, and it is the one that takes the mark.
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].graphsafe_get_state().set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def same(first: Any, second: Any) -> bool:
    """Compare two states of generators, which may hold arrays."""
    if isinstance(first, dict):
        return all(key in second and same(first[key], second[key]) for key in first)
    if isinstance(first, tuple):
        return all(map(same, first, second))
    return bool((first == second).all() if hasattr(first, "shape") else first == second)


def _accelerators(devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """Name them by position: a resumed rank may be given another index."""
    found = (device for device in devices if device.type != "cpu")
    return {f"{device.type} {position}": device for position, device in enumerate(found)}
