"""Native code such as thread pools and launchers, in Python that reads like C and comes out as LLVM IR.

Types are those of `ctypes`, so one `Structure` describes memory to both Python and the native code.

    from terrazzo.codegen.llvm import clike as c

    @c.function
    def take(queue: Annotated[Value, POINTER(Queue)], wanted: I64) -> I64:
        first = queue.at.taken.atomic("add", wanted, "monotonic")
        with c.if_(first >= queue.length):
            C.puts(c.data("empty"))
            c.return_(-1)
        return first

    text = c.write_module(c.prefixed("queue_", take))

A body runs once, while the module is written. So Python's own `if`, `for` and calls act like C's macros.
"""

from terrazzo.codegen.llvm.clike.definitions import (
    C,
    External,
    Function,
    Global,
    data,
    function,
    prefixed,
    unoptimized,
    write_module,
)
from terrazzo.codegen.llvm.clike.statements import (
    break_,
    break_if,
    clear,
    for_,
    if_,
    local,
    loop,
    return_,
    return_if,
    stack_array,
)
from terrazzo.codegen.llvm.clike.values import (
    I32,
    I64,
    U64,
    Bool,
    Pointer,
    Value,
    apply,
    as_value,
    maximum,
    minimum,
    select,
)

__all__ = [
    "I32",
    "I64",
    "U64",
    "Bool",
    "C",
    "External",
    "Function",
    "Global",
    "Pointer",
    "Value",
    "apply",
    "as_value",
    "break_",
    "break_if",
    "clear",
    "data",
    "for_",
    "function",
    "if_",
    "local",
    "loop",
    "maximum",
    "minimum",
    "prefixed",
    "return_",
    "return_if",
    "select",
    "stack_array",
    "unoptimized",
    "write_module",
]
