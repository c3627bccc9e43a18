"""Compiling for a chip, and a stand-in for the vendor's library."""

from cuda_stand_in import cuda, cuda_headers, stand_in_binary  # noqa: F401
from stand_ins import compile_for, copy  # noqa: F401
