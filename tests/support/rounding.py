"""Changing the thread's rounding mode, as a C library might."""

import contextlib

from terrazzo.host.systems import system

_FE_DOWNWARD = 0x100 if system.name == "windows" else 0x400 if system.machine == "x86_64" else 0x800000


@contextlib.contextmanager
def downward():
    assert system.c_library.fesetround(_FE_DOWNWARD) == 0
    try:
        yield
    finally:
        system.c_library.fesetround(0)
