"""The `safe_precision` block of a DeepSpeed config, and the sections that it must agree with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from precision_plugin import config
from precision_plugin.errors import SettingsError
from precision_plugin.hardware.exchange import from_every_rank
from precision_plugin.hardware.probe import examine_machine
from precision_plugin.hardware.rules import decide
from precision_plugin.reporting.incidents import logger
from precision_plugin.settings import DTYPE_NAMES, Settings

_HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}
NEVER = 2**53


def settle(
    ds_config: dict[str, Any],
    keywords: Mapping[str, Any],
    preferred: torch.dtype | None = torch.float32,
) -> Settings:
    """Before the engine is made: choose the dtype, and write it into the sections.

    `preferred` is what "auto" takes if no section is enabled. With None it probes.
    """
    section, given = enabled_in(ds_config)
    settings = _read(ds_config, keywords, given if section else preferred)
    dtype = settings.dtype
    if dtype is None:
        dtype = _probe(settings.preferred)
    elif section is not None and given != dtype:
        raise _contradiction(dtype, f'"{section}" is enabled, for {DTYPE_NAMES[given]}')
    elif section is None and _switch(ds_config, DTYPE_NAMES[dtype]) == "false":
        raise _contradiction(dtype, f'"{DTYPE_NAMES[dtype]}" has "enabled": false')
    if section == "torch_autocast":
        ds_config[section] = {**ds_config[section], "enabled": dtype != torch.float32}
        ds_config[section] |= {"dtype": str(dtype)} if dtype != torch.float32 else {}
    else:
        for name, half in _HALF.items():
            ds_config[name] = {**ds_config.get(name, {}), "enabled": half == dtype}
    return replace(settings, dtype=dtype)


def of_engine(ds_config: Mapping[str, Any], keywords: Mapping[str, Any]) -> Settings:
    """After the engine is made, when the dtype can no longer change."""
    section, given = enabled_in(ds_config)
    settings = _read(ds_config, keywords, given)
    fixed = (
        f'"{section}" is enabled, for {DTYPE_NAMES[given]}'
        if section
        else ('neither "fp16" nor "bf16" is enabled')
    )
    if settings.dtype is not None and settings.dtype != given:
        raise _contradiction(settings.dtype, fixed)
    if not (settings.dtype or settings.preferred) and (best := _probe(None)) != given:
        raise SettingsError(
            f"The probe chooses {DTYPE_NAMES[best]}, but this engine is made and {fixed}. Make it "
            "with precision_plugin.deepspeed.initialize, which probes first."
        )
    return replace(settings, dtype=given)


def _read(
    ds_config: Mapping[str, Any], keywords: Mapping[str, Any], preferred: torch.dtype | None
) -> Settings:
    fp16 = {k: v for k, v in ds_config.get("fp16", {}).items() if v != "auto"}
    defaults = {
        "init_scale": fp16.get("loss_scale") or 2.0 ** fp16.get("initial_scale_power", 16),
        "growth_interval": NEVER if fp16.get("loss_scale") else fp16.get("loss_scale_window", 1000),
    }
    defaults["min_scale"] = min(fp16.get("min_loss_scale") or 1, defaults["init_scale"])
    return config.resolve(
        keywords,
        lambda: config.block_in(ds_config, "the DeepSpeed config"),
        preferred,
        defaults,
    )


def _probe(preferred: torch.dtype | None) -> torch.dtype:
    decision = decide(from_every_rank(examine_machine()), preferred=preferred)
    for warning in decision.warnings if decision.dtype != preferred else ():
        logger.warning("%s", warning)
    return decision.dtype


def _switch(ds_config: Mapping[str, Any], section: str) -> str:
    return str(ds_config.get(section, {}).get("enabled")).lower()


def enabled_in(ds_config: Mapping[str, Any]) -> tuple[str | None, torch.dtype]:
    """Return the section that sets the dtype of the computation, and that dtype."""
    for section, dtype in (*_HALF.items(), ("bfloat16", torch.bfloat16)):
        if _switch(ds_config, section) == "true":
            return section, dtype
    if _switch(ds_config, "torch_autocast") == "true":
        name = ds_config["torch_autocast"].get("dtype")
        return "torch_autocast", Settings.parse({"dtype": name}).dtype or torch.bfloat16
    return None, torch.float32


def _contradiction(dtype: torch.dtype, section: str) -> SettingsError:
    return SettingsError(
        f'"{config.KEY}" has the dtype {DTYPE_NAMES[dtype]}, but {section}. Change one of them.'
    )
