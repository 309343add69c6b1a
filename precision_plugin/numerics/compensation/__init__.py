"""bf16 weights that keep 8 more bits, with the user's own optimizer.

A bf16 weight loses any update below about 0.4% of its size. So each step widens a few weights at a
time to fp32, with their gradients and optimizer state, lets the optimizer update those, and rounds
them back. What the weight cannot hold stays in the optimizer's state, as an int8 remainder.

The rounding's noise depends only on the step count, so ranks stay equal, a resumed run is
bit-identical, and no generator is touched. A checkpoint with no remainders opens and starts from
zero, and a stock optimizer ignores ours.

    the optimizer                                    is widened
    torch's Adam and AdamW, without amsgrad          not at all: one kernel does the update
    torch's other elementwise ones, such as SGD      a slice of a tensor at a time
    Adafactor, Muon, and any that passes a trial     a tensor at a time, or a few small ones
    any other                                        whole, which takes more memory than masters

fp16 weights are not compensated: their gradients underflow once they are unscaled, and so does
Adam's second moment.
"""
