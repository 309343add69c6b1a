"""Which dtype a model's modules and weights are given, and which set-ups are refused."""
