"""Sums the ranks' partial gradients, with or without DDP and FSDP2."""
