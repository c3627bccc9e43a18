"""Hopper's `wgmma`: products that a *warpgroup* of four warps runs in the background, from shared memory.

`plan` fits a dot to the instruction, `waits` places each `wgmma.wait_group`, and `emitter` writes the PTX.
"""
