"""A healthy run on two ranks of DeepSpeed is stock's, bit for bit, whatever the loop."""

from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from tests.helpers import beside_stock
from tests.helpers.programs import Loop, assert_same_ending, loops


def assert_as_stock(pair, loop, stage, hysteresis):
    """Return the first rank's endings."""
    stock = pair(beside_stock.deepspeed, loop, False, stage, hysteresis)
    ours = pair(beside_stock.deepspeed, loop, True, stage, hysteresis)
    for rank in range(2):
        assert_same_ending(loop, ours[rank], stock[rank])
    return ours[0], stock[0]


@settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])  # shrinking is slow
@given(loop=loops, stage=st.sampled_from([2, 1, 0, 3]), hysteresis=st.sampled_from([2, 1, 3]))
def test_a_drawn_loop_is_stocks(pair, loop, stage, hysteresis):
    # Without ZeRO, stock unscales fp16 gradients that it never scaled.
    assume(not (stage == 0 and loop.dtype == "fp16"))
    # Stock leaves buffers in fp32, and a CPU cannot pair those with half weights.
    assume(loop.dtype == "fp32" or not {"BatchNorm", "SpectralNorm"} & set(loop.traits))
    # Under ZeRO-3 the modules hold no weights to load, or to take a second derivative with.
    assume(stage != 3 or not {"Reloads", "InputGradient"} & set(loop.traits))
    assert_as_stock(pair, loop, stage, hysteresis)


def test_a_run_that_overflows_its_scale_is_stocks_and_runs_each_batch_once(pair):
    loop = Loop(
        steps=30,
        clip=0.3,
        optimizer="adamw",
        scheduler="warm-up",
        scale_power=20,
        growth_interval=3,
        traits=("Dropout", "CarriedOutside", "Metrics"),
    )
    ours, stock = assert_as_stock(pair, loop, stage=2, hysteresis=2)
    assert stock.compared["skipped"] > stock.overflows() >= 3  # the hysteresis spares the scale
    assert ours.compared["calls"] == {"forward": 30, "criterion": 30}
    assert ours.replayed_steps == []
