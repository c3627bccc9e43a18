"""Code written with `codegen.llvm.clike`, run on the host and held against ctypes and Python."""

import ctypes
from ctypes import POINTER, c_int8, c_int32, c_int64, c_uint32, c_void_p
from typing import Annotated

import pytest
from terrazzo.codegen.llvm import host, machine
from terrazzo.codegen.llvm.clike import (
    I64,
    C,
    Global,
    Value,
    break_if,
    data,
    for_,
    function,
    if_,
    local,
    return_,
    write_module,
)


class Padded(ctypes.Structure):
    _fields_ = (
        ("small", c_int8),
        ("rows", c_int32 * 3 * 2),
        ("unsigned", c_uint32),
        ("wide", c_int64),
        ("next", c_void_p),
    )


PaddedPointer = Annotated[Value, POINTER(Padded)]


def compiled(native, *parameters):
    code = machine.object_code(write_module({"entry": native}), host.host_machine(), tidy=True)
    return ctypes.CFUNCTYPE(c_int64, *parameters)(host.load(code, ["entry"], permanent=True)["entry"])


def test_fields_are_where_ctypes_has_them_and_convert_as_in_c():
    @function
    def fill(p: PaddedPointer) -> I64:
        p.rows[1][2] = p.small
        p.wide = p.wide + p.unsigned + p.small
        p.next = p + 1
        return (p.unsigned > p.rows[1][2] - 1).cast(c_int64) + (p.small < 0) * p.wide

    p = Padded(small=-3, unsigned=2**32 - 1, wide=10)
    assert compiled(fill, POINTER(Padded))(p) == 1 + p.wide
    assert (p.rows[1][2], p.wide, p.next) == (-3, 2**32 + 6, ctypes.addressof(p) + ctypes.sizeof(p))


def test_functions_globals_loops_and_the_c_library():
    calls = Global("calls", c_int64)

    @function
    def square(n: I64) -> I64:
        calls.atomic("add", 1, "monotonic")
        return n * n

    @function
    def total(stop: I64) -> I64:
        result = local(c_int64, C.strlen(data("four"), returns=c_int64))
        with for_(0, stop) as index:
            break_if(index == 5)
            result.value += square(index)
        with if_(calls.compare_exchange(5, 0, "acq_rel")):
            return_(0 - result.value)
        return result.value

    run = compiled(total, c_int64)
    assert [run(100), run(3), run(2)] == [-34, 9, -5]


def test_pythons_own_if_is_refused():
    @function
    def wrong(n: I64) -> I64:
        return n if n > 0 else 0 - n

    with pytest.raises(TypeError, match="use `if_`"):
        write_module({"wrong": wrong})
