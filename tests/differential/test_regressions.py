"""Generated kernels that once went wrong, cut down."""

import pytest

from .cases import Case, Pointer
from .compare import examine

pytestmark = pytest.mark.needs("fork")

ARGUMENTS = {"x": Pointer("float32", 0), "y": Pointer("float32", 1), "out": Pointer("float32", 2), "n": 3}

KERNELS = {
    "the right operand of a dot has a lower bound": """
i = tl.arange(0, 32)
right = tl.load(y + i[:, None] * 32 + i[None, :], (i > n)[None, :])
tl.store(out + i[None, :], tl.dot(tl.load(x + i[None, :]), right))
""",
    "one part of a cat is masked": """
masked = tl.load(x + tl.arange(0, 64), tl.arange(0, 64) < n, 7)
tl.store(out + tl.arange(0, 71), tl.cat(masked, tl.load(y + tl.arange(0, 7))))
""",
    "indices are divided by a constant zero": """
i = tl.arange(0, 1024)
tl.store(out + i, tl.load(x + i % 0) + i // 0)
""",
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_kernel_agrees(name):
    assert examine(Case(1, KERNELS[name], ARGUMENTS)) == ("agreed", "", "")
