"""Match `exclude` rules against a model."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from precision_plugin.base.model import ROOT, ModelTree
from precision_plugin.errors import SettingsError, did_you_mean
from precision_plugin.settings import Rule


def excluded_names(rules: Iterable[Rule], tree: ModelTree, strict: bool = True) -> list[str]:
    """Return the names of the modules that the rules match. If `strict`, each must match."""
    names = []
    for rule in rules:
        found = [tree.names[m] for name, m in tree.aliases.items() if _matches(rule, name, m)]
        if rule == ROOT:
            found = [ROOT]
        if strict and not found:
            label = rule if isinstance(rule, str) else rule.__name__
            choices = [tail for name in tree.aliases for tail in _tails(name)]
            choices += [type(module).__name__ for module in tree.names]
            near = did_you_mean(label.strip("*."), choices)
            raise SettingsError(f"The exclude rule {label!r} matches no module.{near}")
        names += found
    return list(dict.fromkeys(names))


def _matches(rule: Rule, name: str, module: nn.Module) -> bool:
    if not isinstance(rule, str):
        return isinstance(module, rule)
    # A leading dot lets "*.wo" match a top-level `wo` too.
    if name != ROOT and any(fnmatchcase(tail, rule) for tail in [f".{name}", *_tails(name)]):
        return True
    package, _, class_name = rule.rpartition(".")
    return any(
        cls.__name__ == class_name and f".{package}." in f"..{cls.__module__}."
        for cls in type(module).__mro__
    )


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
