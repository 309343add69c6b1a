"""Small reproductions of the mechanisms behind public reports of NaN in training."""
