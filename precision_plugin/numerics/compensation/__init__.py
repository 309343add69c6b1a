"""bf16 weights that keep 8 more bits, with the user's own optimizer.

A bf16 weight loses any update below about 0.4% of its size. So each step widens a few weights at a
time to fp32, with their gradients and optimizer state, lets the optimizer update those, and rounds
them back. What the weight cannot hold stays in the optimizer's state, as an int8 remainder.
"""
