"""Gluon, as far as importing a file of Gluon kernels needs it. No kernel is compiled."""

from terrazzo.compat._origins import Refused

GLUON = Refused(
    "terrazzo imports Gluon code but does not compile it. Use a kernel that is written with @triton.jit; "
    "a library that has both usually has a setting that chooses between them."
)
