"""Put the facts, the self-test and the rules together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from precision_plugin.errors import SettingsError
from precision_plugin.hardware import machine
from precision_plugin.hardware.exchange import from_every_rank
from precision_plugin.hardware.facts import Facts
from precision_plugin.hardware.rules import Decision, decide
from precision_plugin.hardware.self_test import with_self_test


def probe(devices: Sequence[Mapping[str, Any]] | None = None) -> Decision:
    """Choose the dtype to train in. The result has `dtype`, `reasons` and `warnings`.

    With no argument, this reads and tests every visible accelerator, without initialising CUDA in
    this process. Given the facts of some `devices` (see docs/formats.md), it decides for those.

    In a process group every rank must call it, and all get the best dtype that all can run.
    """
    return decide(from_every_rank(examine_machine() if devices is None else parse_all(devices)))


def examine_machine(retest: bool = False) -> list[Facts]:
    return _tested(machine.visible_devices(retest), retest)


def examine(devices: Iterable[torch.device], test: bool) -> list[Facts]:
    """Describe devices that this process already uses."""
    found = {device: machine.read_facts(device) for device in devices}
    return _tested(found, retest=False) if test else list(found.values())


def parse_all(devices: Any) -> list[Facts]:
    if not isinstance(devices, list | tuple) or not devices:
        raise SettingsError("devices must be a list with the facts of at least one device.")
    return [Facts.parse(each, f"devices[{index}]") for index, each in enumerate(devices)]


def _tested(found: Mapping[torch.device, Facts], retest: bool) -> list[Facts]:
    kinds: dict[Facts, Facts] = {}
    for device, facts in found.items():
        if facts not in kinds:
            skip = facts.backend in ("cpu", "other")
            kinds[facts] = facts if skip else with_self_test(facts, device, retest)
    return [kinds[facts] for facts in found.values()]
