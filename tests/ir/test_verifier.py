import pytest
from terrazzo import ir
from terrazzo.errors import IRError

TEXT = """version 1
kernel k(%n: i32, %c: i1) {
  %one = const(value=1, dtype=i32)
  %sum = add(%n, %one) @0
  %chosen = if(%c) { %inner = neg(%sum) yield %inner } { %other = abs(%sum) yield %other }
  print(%chosen, prefix="")
}
span @0 = "k.py":7:0:0 in k
"""

DAMAGE = {
    "uses a value that is not in scope": lambda f, ops: ops.reverse(),
    "print.*not in scope": lambda f, ops: setattr(ops[3], "operands", tuple(ops[2].regions[0].results)),
    "yields a value that is not": lambda f, ops: setattr(
        ops[2].regions[1], "results", ops[2].regions[0].results
    ),
    "add.*a second time": lambda f, ops: ops.append(ops[1]),
    "if.*a second time": lambda f, ops: setattr(ops[2], "regions", ops[2].regions[:1] * 2),
    "operands of one type": lambda f, ops: setattr(ops[1], "operands", tuple(f.body.args)),
    "must give": lambda f, ops: ops[0].attrs.update(dtype=ir.types.i64),
    "another op's result": lambda f, ops: setattr(ops[0].result, "op", ops[1]),
    "not a value of i32": lambda f, ops: ops[0].attrs.update(value=1.0),
    "attribute prefix": lambda f, ops: ops[3].attrs.update(prefix=None),
    "each parameter": lambda f, ops: f.parameters.pop(),
    "yield nothing": lambda f, ops: f.body.results.append(ops[0].result),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_found(message):
    function = ir.parse(TEXT)
    ir.verify(function)
    DAMAGE[message](function, function.body.ops)
    with pytest.raises(IRError, match=message):
        ir.verify(function)
    assert "kernel k" in ir.to_text(function)


def test_the_error_points_at_the_kernel():
    function = ir.parse(TEXT)
    del function.body.ops[0]
    with pytest.raises(IRError, match=r'"k\.py", line 7'):
        ir.verify(function)
    assert "add(%n, %undefined)" in ir.to_text(function)
