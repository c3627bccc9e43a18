"""Hopper's Tensor Memory Accelerator (TMA), which copies a *box* of a tensor that a *tensor map* describes.

`pointer_walks` and `selection` choose the accesses, `lowering` gives them buffers and mbarriers, and
`emitter` writes `cp.async.bulk.tensor`. docs/hopper.md has the whole path.
"""
