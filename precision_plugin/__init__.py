"""Half-precision training that finds the module behind a NaN, repairs it, and says so.

The names exported here are the whole public API. Every submodule but `deepspeed` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from precision_plugin.errors import PrecisionError, RecoveryError, SettingsError
from precision_plugin.guard import Guard
from precision_plugin.hardware.probe import probe
from precision_plugin.integrations.protect import protect
from precision_plugin.numerics.masters import upcast
from precision_plugin.preflight import audit
from precision_plugin.replay.replaying import is_replaying

if TYPE_CHECKING:
    from precision_plugin.integrations.lightning.callback import (
        SafePrecisionCallback as SafePrecisionCallback,
    )
    from precision_plugin.integrations.lightning.plugin import (
        SafeMixedPrecision as SafeMixedPrecision,
    )

# The framework names are left out, so that `import *` works with torch alone.
__all__ = [
    "Guard",
    "PrecisionError",
    "RecoveryError",
    "SettingsError",
    "audit",
    "is_replaying",
    "probe",
    "protect",
    "upcast",
]

_FRAMEWORK_NAMES = {
    "SafeMixedPrecision": "lightning.plugin",
    "SafePrecisionCallback": "lightning.callback",
}


def __getattr__(name: str) -> Any:
    if name == "deepspeed":
        return import_module(f"{__name__}.deepspeed")
    if name not in _FRAMEWORK_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.integrations.{_FRAMEWORK_NAMES[name]}"), name)
