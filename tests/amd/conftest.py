"""Compiling for a chip, and a stand-in for the vendor's library."""

from hip_stand_in import hip, hip_stand_in_binary  # noqa: F401
from stand_ins import compile_for, copy  # noqa: F401
