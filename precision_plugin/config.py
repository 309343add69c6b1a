"""Settings from a `safe_precision` block in a YAML or JSON file."""

import difflib
import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from precision_plugin.errors import SettingsError
from precision_plugin.settings import NAMES, Settings, expand_path

KEY = "safe_precision"
VARIABLE = "PRECISION_PLUGIN_CONFIG"

_LARGEST_FILE = 2**20


class Block(NamedTuple):
    """The contents of a `safe_precision` block, and where it was found."""

    values: Mapping[str, Any]
    source: str


def resolve(
    keywords: Mapping[str, Any],
    find_block: Callable[[], Block | None] = lambda: None,
    preferred: torch.dtype | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """Keywords win over the file that the environment names, or else the framework's own block.

    `preferred` is the dtype that the framework was given, and `defaults` its scaler's options.
    """
    if not (named := os.environ.get(VARIABLE)):
        block = find_block()
    elif (block := read_block(named)) is None:
        raise SettingsError(f"{named}, which {VARIABLE} or --config names, has no {KEY} block.")
    if block is not None:
        try:
            Settings.read(block.values)
        except SettingsError as error:
            raise SettingsError(f"{block.source}: {error}") from None
    given = {**(defaults or {}), **(block.values if block else {}), **keywords}
    is_auto = str(given.get("dtype")).strip().lower() in ("auto", "none")
    sources = ([block.source] if block else []) + (["keywords"] if keywords else [])
    settings = Settings.parse(given)
    if settings.observe and is_auto and preferred in (torch.float16, torch.bfloat16):
        settings = replace(settings, dtype=preferred)  # even where it is known to break
    return replace(
        settings,
        preferred=preferred if is_auto else None,
        source=" and ".join(sources),
    )


def read_block(path: str | Path) -> Block | None:
    import yaml

    try:
        is_json = Path(path).suffix.lower() in (".json", ".hjson")
        config = read_json(path) if is_json else _parse_yaml(_read(path))
    except (OSError, ValueError, RecursionError, OverflowError) as error:
        raise SettingsError(f"{path}: {error}") from error
    except yaml.YAMLError as error:
        hint = '\nA glob needs quotes, as in "*.wo".' if "alias" in str(error) else ""
        raise SettingsError(f"{path} is not valid YAML: {error}{hint}") from error
    return block_in(config, str(path))


def read_json(path: str | Path) -> Any:
    contents = _read(path)
    return parse_json(contents.decode(json.detect_encoding(contents)))


def parse_json(text: str) -> Any:
    """Parse as DeepSpeed does: comments and trailing commas are allowed, a repeated key is not."""
    import hjson

    try:
        return hjson.loads(text, object_pairs_hook=_without_repeats)
    except IndexError as error:  # hjson runs off the end of an open comment or string
        raise ValueError("it ends too early.") from error
    except OverflowError as error:
        raise ValueError("it has a number that is too large for a float.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} appears {count} times in one section. Keep one.")
    return dict(pairs)


def _read(path: str | Path) -> bytes:
    with expand_path(path).open("rb") as file:
        contents = file.read(_LARGEST_FILE + 1)
    if len(contents) > _LARGEST_FILE:
        raise ValueError("it is over 1 MiB, which is too large for a config file.")
    return contents


def _parse_yaml(contents: bytes) -> Any:
    """Measure the document before building it: a few nested aliases can stand for gigabytes."""
    import yaml

    @functools.cache
    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value)
        if is_mapping := isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
        return 1 + sum(map(size, chain(*node.value) if is_mapping else node.value))

    root = yaml.compose(contents, yaml.SafeLoader)
    if root is not None and size(root) > 2 * _LARGEST_FILE:
        raise ValueError("with its aliases written out it is over 2 MiB, which is too large.")
    return yaml.safe_load(contents)


def _refuse_repeats(mapping: Any) -> None:
    """YAML lets the last of two equal keys win in silence. Others' keys are others' business."""
    entries = [(key.value, value) for key, value in mapping.value if isinstance(key.value, str)]
    ours = {KEY} | {key for key, value in entries if KEY in _keys_of(value)}
    _without_repeats([(key, None) for key, _ in entries if key in ours])
    for key, value in entries:
        if key == KEY:
            _without_repeats([(name, None) for name in _keys_of(value) if name != "<<"])


def _keys_of(node: Any) -> list[str]:
    pairs = node.value if node.id == "mapping" else ()
    return [key.value for key, _ in pairs if isinstance(key.value, str)]


def block_in(config: Any, source: str) -> Block | None:
    """Look at the top and in each section, since `accelerate launch` allows it only in those."""
    top = config if isinstance(config, Mapping) else {}
    found = []
    for section in (top, *(each for each in top.values() if isinstance(each, Mapping))):
        for key, value in section.items():
            if key == KEY:
                found.append({} if value is None else value)
            elif difflib.get_close_matches(str(key).lower(), [KEY], cutoff=0.85):
                raise SettingsError(f"{source}: unknown key {key!r}. Did you mean {KEY!r}?")
        # An entry that is indented too little becomes a sibling of the block, which is then empty.
        if section.get(KEY, {}) is None and (stray := NAMES & section.keys()):
            raise SettingsError(f"{source}: {min(stray)} must be indented under {KEY}.")
    if len(found) > 1:
        raise SettingsError(f"{source} has {len(found)} {KEY} blocks. Keep one.")
    if found and not isinstance(found[0], Mapping):
        raise SettingsError(f"{source}: {KEY} must hold settings, as in {{dtype: bf16}}, or none.")
    return Block(found[0], source) if found else None
