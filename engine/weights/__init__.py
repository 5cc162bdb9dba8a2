"""Weights from a checkpoint to memory: loading, quantizing, packing, and the packed files."""
