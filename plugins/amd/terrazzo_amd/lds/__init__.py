"""Direct copies from global memory to LDS, which fill the rings of pipelined loops.

A wave gives one address in LDS, and its lanes' vectors go one after another from there. So a lane cannot
choose where it writes, and a ring is swizzled by what each lane reads.
"""
