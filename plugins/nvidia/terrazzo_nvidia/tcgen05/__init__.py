"""Dots on Blackwell's `tcgen05.mma`, which one thread starts, and whose sums are in tensor memory.

`plan` fits a dot to the instruction, `residency` puts its tiles in tensor memory, `waits` and `allocation`
say when and where, and `emitter` writes the PTX. docs/blackwell.md has the whole path.
"""
