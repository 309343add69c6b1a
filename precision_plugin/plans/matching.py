"""Lay a saved plan over a model whose names may differ.

Names are compared without PEFT's wrappers. Two models are the same if their weights have the same
names and shapes. The first of these that holds decides:

    the plan is for this model
    it is for something that holds this model, such as a LightningModule or a pipeline
    it is for a part of this model
    both are sets of models, and each promotion is in one that they share
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from precision_plugin.base.model import ROOT, ModelTree, join, lineage, parent_of
from precision_plugin.errors import did_you_mean
from precision_plugin.numerics.regions import Plan, Scope, merged, promoted_in
from precision_plugin.plans.plain_names import PlainNames
from precision_plugin.plans.saved_plan import SavedPlan, Shape

_DEEPEST = 3
"""How far below the top a model is looked for."""


class OtherModel(Exception):
    """The plan is for another model. The text says how they differ."""


@dataclass(frozen=True)
class _Part:
    """A model, or a module that may be one. Its names are plain, and relative to `prefix`."""

    prefix: str
    weights: Mapping[str, Shape]
    modules: Mapping[str, str]
    """Relative name to full name: of every module of a model, or of those that a plan lists."""
    is_top: bool


def match(saved: SavedPlan, tree: ModelTree) -> Plan:
    """Return the saved plan in the names of `tree`, or raise `OtherModel`."""
    own = SavedPlan.of(tree, dict.fromkeys(tree.aliases, Scope.OWN))
    their_names = PlainNames([*saved.weights, *saved.regions])
    our_names = PlainNames(own.regions)
    regions = _plain_regions(saved.regions, their_names)
    theirs = _parts(saved, regions, their_names)
    ours = _parts(own, [ROOT, *(our_names.of(name).name for name in own.regions)], our_names)
    pairs = _pair_up(theirs, ours, saved.lists_every_weight)

    same_names = saved.weights.keys() <= own.weights.keys() and bool(saved.weights)
    if same_names and saved.regions.keys() <= {ROOT, *tree.aliases}:
        return {_first_name(name, tree): scope for name, scope in saved.regions.items()}
    wanted = merged(_moved(regions, source, target) for source, target in pairs)
    plan = {ROOT: wanted[ROOT]} if ROOT in wanted else {}
    for name in own.regions:
        plain, in_adapter = our_names.of(name)
        in_layer = our_names.is_peft_layer(parent_of(name))
        if plain in wanted and not (in_adapter or in_layer):
            # The adapters are given what the layer is given, and add to what it returns.
            whole = our_names.is_peft_layer(name) and wanted[plain] is Scope.OWN
            plan[_first_name(name, tree)] = Scope.TREE if whole else wanted[plain]
    return plan


def _first_name(name: str, tree: ModelTree) -> str:
    return tree.names[tree.aliases[name]] if name in tree.aliases else name


def _plain_regions(regions: Plan, names: PlainNames) -> Plan:
    """A promoted adapter stands for its layer, into which it may have been merged."""
    promoted = set(promoted_in(regions))
    kept = (name for name in regions if name in promoted or not names.of(name).in_adapter)
    return merged({names.of(name).name: regions[name]} for name in kept)


def _moved(regions: Plan, source: _Part, target: _Part) -> Plan:
    """A promoted subtree that holds the whole of `source` counts too."""
    around = (regions.get(name) for name in lineage(source.prefix)[1:])
    plans = [{target.prefix: s} for s in around if s is Scope.TREE or s is Scope.FORCED]
    inside = {target.modules[key]: regions[name] for key, name in source.modules.items()}
    return merged([inside, *plans])


def _pair_up(theirs: list[_Part], ours: list[_Part], strict: bool) -> list[tuple[_Part, _Part]]:
    """The first of each list is the whole."""

    def same(candidates: Iterable[tuple[_Part, _Part]]) -> list[tuple[_Part, _Part]]:
        return [pair for pair in candidates if _difference(*pair, strict) is None]

    whole = [(theirs[0], ours[0])]
    inside_theirs = [(part, ours[0]) for part in theirs[1:]]
    inside_ours = [(theirs[0], part) for part in ours[1:]]
    if pairs := same(whole) or same(inside_theirs) or same(inside_ours):
        return pairs
    tops = [(a, b) for a in theirs[1:] for b in ours[1:] if a.is_top or b.is_top]
    namesakes = [(a, b) for a, b in tops if a.prefix == b.prefix]
    pairs = same(namesakes)
    if len(pairs) == len(namesakes):
        taken = {a.prefix for a, _ in pairs}
        pairs += same((a, b) for a, b in tops if a.prefix not in taken)
        placed = {name for a, _ in pairs for name in a.modules.values()}
        if pairs and placed.issuperset(theirs[0].modules):
            return pairs
    closest = max([*whole, *inside_theirs, *inside_ours], key=_names_in_common)
    raise OtherModel(_difference(*closest, strict))


def _names_in_common(pair: tuple[_Part, _Part]) -> int:
    source, target = pair
    return len(source.weights.keys() & target.weights.keys())


def _difference(source: _Part, target: _Part, strict: bool) -> str | None:
    """Unless `strict`, the model may have weights that the plan does not list."""
    for key in source.modules:
        if key not in target.modules:
            near = did_you_mean(key, target.modules) if source.prefix == target.prefix else ""
            return f"it promotes {source.modules[key]!r}, which this model does not have.{near}"
    for key, shape in source.weights.items():
        name = join(target.prefix, key)
        if key not in target.weights:
            return f"its model has the weight {name!r}, and this one does not."
        if (own := target.weights[key]) != shape and own is not None and shape is not None:
            return f"{name} has shape {list(shape)} there, and {list(own)} here."
    for key in target.weights if strict else ():
        if key not in source.weights:
            return (
                f"this model has the weight {join(target.prefix, key)!r}, and its model does not."
            )
    return None


def _parts(described: SavedPlan, modules: Iterable[str], names: PlainNames) -> list[_Part]:
    """Return the whole, and then each module near the top that has layers of its own."""
    plain = ((names.of(name), shape) for name, shape in described.weights.items())
    weights = {name: shape for (name, in_adapter), shape in plain if not in_adapter}
    modules, tops = list(modules), dict.fromkeys(described.models)
    layers = dict.fromkeys([*map(parent_of, weights), *modules])
    holders = dict.fromkeys(each for name in layers for each in lineage(name)[1:-1])
    prefixes = dict.fromkeys([ROOT, *tops, *filter(_may_be_a_model, holders)])
    weights_below, modules_below = _below(prefixes, weights), _below(prefixes, modules)

    def part(prefix: str, without: Collection[str] = ()) -> _Part:
        def kept(names: dict[str, str]) -> dict[str, str]:
            return {k: n for k, n in names.items() if n.partition(".")[0] not in without}

        inner = {key: weights[name] for key, name in kept(weights_below[prefix]).items()}
        return _Part(prefix, inner, kept(modules_below[prefix]), prefix in tops)

    parts = list(map(part, prefixes))
    if ROOT in tops and len(tops) > 1:  # the first of an Accelerator's models has no name
        parts.append(part(ROOT, without=tops.keys() - {ROOT}))
    return parts


def _may_be_a_model(name: str) -> bool:
    path = name.split(".")
    return len(path) <= _DEEPEST and not any(map(str.isdigit, path))


def _below(prefixes: Iterable[str], names: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each prefix, map the relative form of each name at or below it to the full form."""
    found: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixes}
    for name in names:
        for prefix in found.keys() & lineage(name):
            found[prefix][name if prefix == ROOT else name[len(prefix) + 1 :]] = name
    return found
