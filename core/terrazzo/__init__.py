"""A compiler for tile kernels written in Triton's language."""
