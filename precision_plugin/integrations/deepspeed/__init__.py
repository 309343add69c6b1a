"""DeepSpeed: a loop that the user owns, over gradients and weights that ZeRO keeps."""
