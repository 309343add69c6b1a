"""Read and set the global random generators: torch's on each device, Python's and NumPy's."""

import ctypes
import functools
import random
import sys
from collections.abc import Sequence
from typing import Any

import torch

_MT19937_BYTES = 4 * (624 + 1)  # its words, and its position in them


def get_states(devices: Sequence[torch.device]) -> dict[str, Any]:
    states = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    for key, device in _accelerators(devices).items():
        states[key] = torch.get_device_module(device).get_rng_state(device)
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _numpy_state(numpy_random)
    return states


def set_states(devices: Sequence[torch.device], states: dict[str, Any]) -> None:
    torch.set_rng_state(states["cpu"])
    random.setstate(states["python"])
    for key, device in _accelerators(devices).items():
        if key in states:
            torch.get_device_module(device).set_rng_state(states[key], device)
    if "numpy" in states and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(states["numpy"])
        _numpy_state_at.cache_clear()


def _accelerators(devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """Name them by position: a resumed rank may be given another index."""
    found = (device for device in devices if device.type != "cpu")
    return {f"{device.type} {position}": device for position, device in enumerate(found)}


def _numpy_state(numpy_random: Any) -> Any:
    """`get_state` takes 0.1 ms, so it is called only if the generator has moved."""
    bits = numpy_random.get_bit_generator()
    if type(bits) is numpy_random.MT19937:
        raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # A spare normal deviate is kept elsewhere, and is drawn without moving the generator.
        if not (state := _numpy_state_at(numpy_random, raw))["has_gauss"]:
            return state
    return numpy_random.get_state(legacy=False)


@functools.lru_cache(maxsize=1)
def _numpy_state_at(numpy_random: Any, raw: bytes) -> Any:
    return numpy_random.get_state(legacy=False)
