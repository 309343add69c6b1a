"""Two ranks with no room for snapshots go back to the framework's last good checkpoint."""

from pathlib import Path

import pytest

from tests.helpers import engines, no_room
from tests.helpers.no_room import FAULTS, accelerate, deepspeed, hf_trainer, lightning

SET_UPS = {
    "Lightning DDP": (lightning, {"strategy": "ddp"}),
    "Lightning FSDP2": (lightning, {"sharded": True}),
    "Trainer DDP": (hf_trainer, {}),
    "Trainer FSDP2": (hf_trainer, {"sharded": True}),
    "Accelerate DDP": (accelerate, {}),
    "Accelerate DDP, one rank saves": (accelerate, {"folder": "out", "only_main": True}),
    "Accelerate FSDP2": (accelerate, {"sharded": True}),
    "ZeRO 2": (deepspeed, {"stage": 2}),
    "ZeRO 3": (deepspeed, {"stage": 3}),
}


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(
            (name, fault)
            for name in ("Lightning DDP", "Lightning FSDP2", "ZeRO 3")
            for fault in FAULTS
        ),
        *((name, "NaN") for name in ("Trainer FSDP2", "Accelerate DDP, one rank saves", "ZeRO 2")),
        *((name, "blow-up") for name in ("Trainer DDP", "Accelerate DDP", "Accelerate FSDP2")),
    ],
)
def test_both_go_back_to_the_last_good_checkpoint(pair, name, fault):
    loop, options = SET_UPS[name]
    for ending in pair(no_room.train, loop, FAULTS[fault], **options):
        ending.assert_recovered()


def test_a_tag_that_is_saved_again_does_not_cost_the_good_one(pair):
    for ending in pair(no_room.train, deepspeed, FAULTS["blow-up"], 40, stage=0, tag="state"):
        ending.assert_recovered()


def _under_lightning():
    config = engines.config_of(3, engines.BF16)
    del config["gradient_accumulation_steps"]
    return no_room.train(lightning, FAULTS["blow-up"], 40, strategy=engines.strategy_on_cpu(config))


def _under_the_trainer():
    config = engines.config_of(3, engines.BF16)
    with engines.leaving_no_state():
        engines.use_deepspeed(config)
        options = {"bf16": True, "deepspeed": config, "per_device_train_batch_size": 1}
        return no_room.train(hf_trainer, FAULTS["blow-up"], 40, **options)


def test_zero_3_under_lightning_and_the_trainer(pair):
    endings = [*pair(_under_lightning), *pair(_under_the_trainer)]
    pair.stop()  # they leave global state behind
    for ending in endings:
        ending.assert_recovered()
    assert sorted(path.name for path in Path("out").glob("*0*")) == [
        "checkpoint-60",
        "step=60.ckpt",
    ]
