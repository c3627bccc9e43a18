"""Inline PTX as tile IR, so that kernels written for NVIDIA's GPUs run on every target.

`syntax` reads the text, and `constraints` says which registers the operands go in; NVIDIA's plugin uses both.
`translation` runs the statements on tiles of registers, with the meanings in `instructions/`.
"""
