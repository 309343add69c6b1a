"""A loop that uses nothing but torch: `protect(model, optimizer)`."""
