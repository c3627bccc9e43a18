"""Faults that could end or hang a process are tried in a new one."""

import textwrap

import pytest

PRELUDE = """\
import os, signal, sys, time
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl

@terrazzo.jit
def row_sums(x, out):
    row = tl.load(x + tl.program_id(0) * 64 + tl.arange(0, 64))
    tl.store(out + tl.program_id(0), tl.sum(row - tl.min(row)))

def still_works():
    row_sums[(500,)](np.arange(500 * 64), out := np.zeros(500, int))
    assert (out == 63 * 32).all()
"""


@pytest.fixture
def script(write, python):
    """`script(code, status=0, **variables)` runs the code after `PRELUDE`."""

    def script(code, **settings):
        return python(write("script.py", PRELUDE + textwrap.dedent(code)), **settings)

    return script
