"""What every layer shares: the model tree, the ranks, patches and torch's private names."""
