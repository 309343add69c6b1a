"""Lightning: Trainer and Fabric, in both namespaces."""
