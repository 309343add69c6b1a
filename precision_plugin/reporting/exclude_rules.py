"""Write `exclude` rules that match the modules named, and no others."""

import glob
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

from precision_plugin.base.model import ROOT, ModelTree


def anchored_rules(tree: ModelTree) -> dict[str, str]:
    """Return a rule for each module whose name would match others too.

    A rule matches the end of a name, so "0" also matches "blocks.0", while ".0" does not. It
    matches a class as well, which brackets around one letter prevent.
    """
    by_ending: dict[str, set[nn.Module]] = defaultdict(set)
    for name, module in tree.aliases.items():
        parts = name.split(".")
        for start in range(len(parts)):
            by_ending[".".join(parts[start:])].add(module)
    classes = {cls.__name__ for kind in set(map(type, tree.names)) for cls in kind.__mro__}
    rules = {}
    for name in filter(None, tree.modules):
        if name.rpartition(".")[2] in classes:
            rules[name] = f".{glob.escape(name[:-1])}[{name[-1]}]"
        elif len(by_ending[name]) > 1:
            rules[name] = f".{glob.escape(name)}"
    return rules


def exclude_rules(
    given: Iterable[str], promoted: Iterable[str], anchored: Mapping[str, str]
) -> list[str]:
    """Return the whole of `exclude` for a next run. As a rule, ROOT would be the whole model."""
    added = (anchored.get(name, glob.escape(name)) for name in promoted if name != ROOT)
    return list(dict.fromkeys([*given, *added]))


def exclude_setting(names: Iterable[str], tree: ModelTree | None) -> str:
    """Return the keyword to paste, such as `exclude=["encoder.wo"]`."""
    anchored = anchored_rules(tree) if tree else {}
    rules = [anchored.get(name, glob.escape(name)) for name in names]
    return f"exclude={json.dumps(rules, ensure_ascii=False)}"
