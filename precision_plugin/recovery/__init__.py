"""Going back to a good state, and knowing when to stop."""
