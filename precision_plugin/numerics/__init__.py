"""The arithmetic of mixed precision: scale, gradients, master weights and fp32 regions."""
