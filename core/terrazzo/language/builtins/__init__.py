"""The functions that kernels call, by topic. Each states a signature; `Semantic` holds the rules."""
