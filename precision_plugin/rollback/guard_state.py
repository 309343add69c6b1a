"""The guard's own state as it is stored: plain data that loads under `weights_only=True`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.errors import SettingsError, did_you_mean
from precision_plugin.numerics.loss_scale import LossScale
from precision_plugin.numerics.regions import Plan, Scope
from precision_plugin.rollback.budgets import Budgets
from precision_plugin.settings import DTYPE_NAMES

FORMAT = 1


@dataclass(frozen=True)
class GuardState:
    """What `Guard.state_dict` holds. docs/formats.md describes each field."""

    step: int
    dtype: torch.dtype
    hardware: list[str]
    scale: LossScale
    plan: Plan
    lr_factor: float
    budgets: Budgets
    counts: Mapping[str, int]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "step": self.step,
            "dtype": DTYPE_NAMES[self.dtype],
            "hardware": list(self.hardware),
            "loss_scale": self.scale.value,
            "good_steps": self.scale.good_steps,
            "regions": {name: scope.value for name, scope in self.plan.items()},
            "lr_factor": self.lr_factor,
            "budgets": self.budgets.to_dict(),
            "incident_counts": dict(self.counts),
        }

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> Self:
        version = state.get("format") if isinstance(state, Mapping) else None
        if version is None:
            raise SettingsError("This is not the result of guard.state_dict(): it has no 'format'.")
        if version != FORMAT:
            raise SettingsError(
                f"This state has format {version!r}, and this version of precision-plugin reads "
                f"format {FORMAT}. Upgrade it."
            )
        try:
            return cls(
                int(state["step"]),
                {name: dtype for dtype, name in DTYPE_NAMES.items()}[state["dtype"]],
                [str(each) for each in state["hardware"]],
                LossScale(float(state["loss_scale"]), good_steps=int(state["good_steps"])),
                {name: Scope(scope) for name, scope in state["regions"].items()},
                float(state["lr_factor"]),
                Budgets(**state["budgets"]),
                dict(state["incident_counts"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SettingsError(f"The guard's saved state is damaged: {error!r}") from error

    def check_against(self, tree: ModelTree) -> None:
        for name in self.plan:
            if name != ROOT and name not in tree.modules:
                raise SettingsError(
                    f"The saved state promotes {name!r}, which this model does not have. "
                    f"Is it from another model?{did_you_mean(name, tree.modules)}"
                )
