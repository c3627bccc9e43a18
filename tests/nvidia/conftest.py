"""Compiling for a chip, and a stand-in for the vendor's library."""

import pytest
from cuda_stand_in import cuda, cuda_headers, stand_in_binary  # noqa: F401
from needs import require
from stand_ins import compile_for, copy  # noqa: F401


@pytest.fixture(autouse=True)
def _with_an_assembler():
    """These tests trust a kernel only once ptxas has taken it."""
    require("ptxas")
