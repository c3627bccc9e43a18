"""The schedule `pingpong`: of two waves on a SIMD, one multiplies while the other moves data.

The wave that multiplies has priority, by `s_setprio`, so that the other's arithmetic does not stall its
MFMAs. With eight waves, barriers also make the two take *turns*, since the last four run one barrier behind:

    barrier; the last four take another barrier
    for i in ...:
        move data
        barrier; multiply; barrier
    the first four take another barrier

A turn stands wherever the loop had a barrier, and no wave touches memory in it. So two barriers lie between
any accesses that had one, which keeps their order whichever half is behind.
"""
