"""Layouts are part of types and of their text, which can say more than any pass supports."""

import dataclasses

import numpy as np
import pytest
from terrazzo import ir, passes
from terrazzo.codegen import simt
from terrazzo.codegen.simt import verifier
from terrazzo.errors import IRError

from . import paper

CHIP = paper.chip("narrow", 1)
LANES = "lanes=(1, 2, 4, 8, 16), warps=()"
ROW = f"registers(size=64, {LANES})"


@ir.record("paper.tensor_memory")
@dataclasses.dataclass(frozen=True)
class TensorMemory(ir.Placement):
    space = "tensor"
    columns: int


def kernel(first=ROW, second=ROW, attrs=""):
    return f"""version 2
kernel k() with(distributed=True{attrs}) {{
  %0: i32[64] in {first} = iota(size=64)
  %1: i32[64]{second and " in " + second} = add(%0, %0) with(repeats=1)
}}
"""


def verify(text):
    function = ir.parse(text)
    ir.verify(function)
    assert ir.to_text(function) == text
    verifier.verify(simt.Program(function, CHIP))


def test_a_function_with_layouts_verifies():
    verify(kernel())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (kernel("paper.tensor_memory(columns=2)"), "memory space 'tensor', which no pass supports"),
        (kernel(f"registers(size=64, {LANES}, blocks=(32,))"), "cluster of blocks"),
        (kernel(attrs=', roles=(role(name="mma", warps=1), role(name="epilogue", warps=4))'), "role.*mma"),
        (kernel(second=""), "has no layout"),
        (kernel(second=ROW.replace("16", "32")), "mixes layouts"),
        (kernel(ROW.replace("16", "8")), "distinct bits"),
        (kernel(ROW.replace("16", "64")), "distinct bits"),
        (kernel(ROW.replace("()", "(32,)")), "another number of lanes or warps"),
    ],
    ids=lambda text: text[:40] if "version" not in text else "",
)
def test_the_verifier_refuses_what_the_text_can_say(text, problem):
    with pytest.raises(IRError, match=problem):
        verify(text)


@pytest.mark.parametrize(
    "layout", ["nowhere()", "registers(size=64)", 'role(name="a", warps=1)', "shared(positions=[1])"]
)
def test_a_malformed_layout_names_its_line(layout):
    with pytest.raises(IRError, match="line 3"):
        ir.parse(kernel(layout))


def test_a_pass_that_drops_the_layouts_is_told_so():
    function = paper.build("tl.store(x + tl.arange(0, 64), 1)", {"x": np.zeros(64, np.int32)})
    program = paper.lower(function, CHIP)
    program.function = passes.copy_function(program.function)
    with pytest.raises(IRError, match="before the pass 'layouts'"):
        simt.emit(program, paper.PaperWriter(CHIP))
