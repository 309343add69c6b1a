"""Settings from a `safe_precision` block in a YAML or JSON file."""

import difflib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from precision_plugin.errors import SettingsError
from precision_plugin.settings import NAMES, Settings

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

    `preferred` is the half dtype that the framework was given, and `defaults` its scaler's options.
    """
    if not (named := os.environ.get(VARIABLE)):
        block = find_block()
    elif (block := read_block(Path(named).expanduser())) is None:
        raise SettingsError(f"{named}, which {VARIABLE} or --config names, has no {KEY} block.")
    if block is not None:
        try:
            Settings.read(block.values)
        except SettingsError as error:
            raise SettingsError(f"{block.source}: {error}") from None
    given = {**(defaults or {}), **(block.values if block else {}), **keywords}
    asks_hardware = str(given.get("dtype")).strip().lower() == "probe"
    sources = ([block.source] if block else []) + (["keywords"] if keywords else [])
    return replace(
        Settings.parse(given),
        preferred=None if asks_hardware else preferred,
        source=" and ".join(sources),
    )


def read_block(path: Path) -> Block | None:
    import yaml

    try:
        with path.open("rb") as file:
            contents = file.read(_LARGEST_FILE + 1)
        if len(contents) > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB, which is too large for a config file.")
        config = json.loads(contents) if path.suffix == ".json" else yaml.safe_load(contents)
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: {error}") from error
    except yaml.YAMLError as error:
        hint = '\nA glob needs quotes, as in "*.wo".' if "alias" in str(error) else ""
        raise SettingsError(f"{path} is not valid YAML: {error}{hint}") from error
    return block_in(config, str(path))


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
