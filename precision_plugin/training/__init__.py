"""One run and one step of it: their state, and what a fault means for them."""
