"""The passes over tile IR that only a CPU wants. `lowering` puts them in order."""
