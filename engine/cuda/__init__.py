"""The fast path for NVIDIA cards: Triton kernels, replayed as CUDA graphs."""
