"""The checks for races and NaNs in compiled code. `terrazzo.runtime.checks` has what is not the CPU's own.

`instrument` makes a kernel tell the monitor of each program and access, through the functions in `calls`.
`launcher` runs such a kernel.
"""
