"""A damaged plan, config or saved state is refused quickly and by name, and changes nothing."""

import copy
import json
import math
import os
import time
from pathlib import Path

import pytest
import torch

from precision_plugin import Guard, SettingsError, config, protect
from tests.helpers.entry_points import make_accelerator
from tests.helpers.kit import batches, build, sgd

ODD = [None, True, -1, 0.5, math.nan, math.inf, 10**400, "7", [], [None], {}, {3: 3}, torch.ones(2)]


def guarded(**settings):
    model = build()
    return model, Guard(model, sgd(model), dtype="fp16", init_scale=16, **settings)


def paths_in(value, path=()):
    for key, member in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from paths_in(member, (*path, key))


def test_any_field_of_a_saved_state_is_checked():
    """What is taken must be a state that the run can go on from, and store again."""
    model, guard = guarded()
    hold = {"levels": {"-1": 0.5}, "file": {"path": "a", "step": 1, "digests": {"w": -3}}}
    sound = guard.state_dict() | {
        "regions": {"hot": "own"},
        "incident_counts": {"skip": 1},
        "hold": hold,
    }
    sound["budgets"] |= {"lr_ceiling": 0.5}
    refused = 0
    for *parents, key in paths_in(sound):
        for odd in ODD:
            inner = state = copy.deepcopy(sound)
            for parent in parents:
                inner = inner[parent]
            inner[key], before = odd, guard.state_dict()
            try:
                guard.load_state_dict(state)
            except SettingsError as error:
                refused += 1
                assert any(name in str(error) for name in (key, *parents, "has no"))  # noqa: PT017
                assert guard.state_dict() == before
            else:
                assert guard.step(model, batches(1)[0]).applied
                guard.load_state_dict(json.loads(json.dumps(guard.state_dict(), allow_nan=False)))
    assert refused > 200


@pytest.mark.parametrize(
    ("key", "value"), [("loss_scale", 0), ("loss_scale", 1e39), ("lr_factor", 0), ("lr_factor", 2)]
)
def test_so_is_its_range(key, value):
    _, guard = guarded()
    with pytest.raises(SettingsError, match=f"damaged: '{key}' is"):
        guard.load_state_dict(guard.state_dict() | {key: value})


def test_and_the_state_of_a_stock_scaler():
    protect(accelerator := make_accelerator(), dtype="fp16")
    with pytest.raises(SettingsError, match="'scale' is nan"):
        accelerator.scaler.load_state_dict({"scale": math.nan, "_growth_tracker": 0})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": {f"l{n}.x.weight": [1] for n in range(20_000)}}, "has the weight"),
        ({"regions": {f"l{n}.x": "own" for n in range(20_000)}}, "it promotes 'l0.x'"),
        ({"regions": {"a" * 200_000: "own"}}, "which this model does not have"),
        ({"regions": {"a." * 200_000: "own"}}, "is not the name of a module"),
        ({"models": [f"m{n}" for n in range(20_000)]}, "it lists 20,000 models"),
    ],
    ids=["weights", "regions", "long", "deep", "models"],
)
def test_a_large_plan_of_another_model(change, cause):
    file = guarded()[1].save_plan(".")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    began = time.process_time()
    with pytest.raises(SettingsError, match=cause):
        guarded(plan=file)
    assert time.process_time() - began < 10  # it would take minutes if it were quadratic


def test_a_plan_that_has_no_end():
    os.mkfifo("pipe")
    with pytest.raises(SettingsError, match="not a regular file"):
        guarded(plan="pipe")


@pytest.mark.parametrize("weights", [None, [1], {3: torch.ones(1)}])
def test_a_plan_in_a_checkpoint_with_odd_weights(weights):
    torch.save({"SafeMixedPrecision": guarded()[1].state_dict(), "state_dict": weights}, "a.ckpt")
    with pytest.raises(SettingsError, match=r"a\.ckpt cannot be read"):
        guarded(plan="a.ckpt")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "safe_precision: {heal: no}\nsafe_precision: {}", "'safe_precision' appears 2"),
        ("a.yaml", "safe_precision: {heal: no, heal: yes}", "'heal' appears 2"),
        ("a.yaml", "fsdp: {safe_precision: {heal: no}}\nfsdp: {}", "'fsdp' appears 2"),
        ("a.json", '{"safe_precision": {"init_scale": 1e999}}', "too large"),
    ],
)
def test_a_config_that_says_two_things_or_too_much(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(SettingsError, match=cause):
        config.read_block(name)


def test_a_repeated_key_of_anothers_is_left_to_them():
    Path("a.yaml").write_text("a: 1\na: 2\nsafe_precision: {<<: {heal: yes}, heal: no}")
    assert config.read_block("a.yaml").values == {"heal": False}
