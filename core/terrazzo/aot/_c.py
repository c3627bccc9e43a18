"""A kernel as a C header and an object file.

The plugin gives the code that launches it. Before that goes a function with a typed parameter for each
argument, which checks what the kernel assumes.
"""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.aot._binaries import architecture_name, binary_of, compiled, exporter_for
from terrazzo.errors import TargetError
from terrazzo.plugin.export import CLauncher
from terrazzo.runtime.arguments.placement import argument_name
from terrazzo.runtime.arguments.signature import Signature, Typed
from terrazzo.runtime.arguments.tensors import element_bytes

_BAD_GRID = -1000
_GRID = ("grid_x", "grid_y", "grid_z")
_C_TYPES = {"u1": "bool", "fp32": "float", "fp64": "double"} | {
    f"{sign}{bits}": f"{prefix}int{bits}_t"
    for sign, prefix in (("i", ""), ("u", "u"))
    for bits in (8, 16, 32, 64)
}


class _Argument(NamedTuple):
    name: str
    form: Typed
    is_written: bool

    @property
    def declaration(self) -> str:
        """Floats that C lacks are passed as their bits."""
        element = self.form.type.lstrip("*k")
        if self.form.type[0] == "*":
            return f"{'const ' * (not self.is_written)}{_C_TYPES.get(element, 'void')} *"
        return _C_TYPES.get(element, f"uint{8 * element_bytes(element)}_t")

    @property
    def llvm_type(self) -> str:
        type = self.form.type
        if type[0] == "*":
            return "ptr"
        return {"fp32": "float", "fp64": "double"}.get(type) or f"i{8 * element_bytes(type)}"

    @property
    def requirement(self) -> str:
        multiple = self.form.multiple_of
        is_pointer = self.form.type[0] == "*"
        return f"{self.name} must be " + (
            f"aligned to {multiple} bytes" if is_pointer else f"a multiple of {multiple}"
        )


def export_c(kernel: Any, path: str | os.PathLike[str]) -> None:
    """For the path `NAME.h`, write that and `NAME.o`, with the functions `NAME_launch` and `NAME_error`."""
    from terrazzo.codegen.llvm import machine

    kernel, path = compiled(kernel), Path(path)
    stem = path.stem if path.suffix in (".h", ".o") else path.name
    name = re.sub(r"\W", "_", stem, flags=re.ASCII)
    if not re.match("[A-Za-z_]", name):
        raise ValueError(
            f"{path.name!r} must start with a letter, because the C functions are named after it"
        )
    signature, binary = Signature.of(kernel), binary_of(kernel)
    arguments = list(_arguments(signature, binary.metadata["written"]))
    launcher = exporter_for(binary.target).c_launcher(binary)
    text = "\n".join([launcher.llir, *_launch(name, arguments, launcher), *_error(name, arguments, launcher)])
    code = machine.object_code(text, launcher.machine, tidy=True)
    title = f"{signature}, compiled by terrazzo for {architecture_name(binary.target)}."
    path.with_name(f"{stem}.o").write_bytes(code)
    path.with_name(f"{stem}.h").write_text(_header(name, title, arguments, launcher), encoding="utf-8")


def _arguments(signature: Signature, written: Sequence[int]) -> Iterator[_Argument]:
    for position, (path, form) in enumerate(signature.typed.items()):
        name = argument_name(signature.arg_names, path)
        if form.type.startswith("tensordesc"):
            raise TargetError(
                f"{signature.name} cannot be called from C, because {name!r} is a tensor descriptor; "
                "pass a pointer, or put the kernel in a bundle"
            )
        yield _Argument(name, form, position in written)


def _status_of(position: int) -> int:
    return _BAD_GRID - 1 - position


def _launch(name: str, arguments: Sequence[_Argument], launcher: CLauncher) -> Iterator[str]:
    head = f"{launcher.context_type} %context, i32 %x, i32 %y, i32 %z"
    typed = [f"{argument.llvm_type} %a{position}" for position, argument in enumerate(arguments)]
    words = f"[{len(arguments) + launcher.spare_words} x i64]"
    yield f"define i32 @{name}_launch({', '.join([head, *typed])}) nounwind {{"
    yield f"  %words = alloca {words}"
    yield f"  store {words} zeroinitializer, ptr %words"

    def leave_if(label: str, condition: str, status: int) -> str:
        return (
            f"  %{label} = {condition}\n  br i1 %{label}, label %{label}.yes, label %{label}.no\n"
            f"{label}.yes:\n  ret i32 {status}\n{label}.no:"
        )

    for axis in "xyz":
        yield leave_if(f"{axis}.negative", f"icmp slt i32 %{axis}, 0", _BAD_GRID)
    for axis in "xyz":
        yield leave_if(f"{axis}.empty", f"icmp eq i32 %{axis}, 0", 0)
    for k, (argument, value) in enumerate(zip(arguments, typed, strict=True)):
        if (multiple := argument.form.multiple_of) > 1:
            widen = {"*": "ptrtoint", "i": "sext", "u": "zext"}[argument.form.type[0]]
            yield f"  %wide{k} = {widen} {value} to i128"
            yield f"  %rest{k} = srem i128 %wide{k}, {multiple}"
            yield leave_if(f"misfit{k}", f"icmp ne i128 %rest{k}, 0", _status_of(k))
        yield f"  %word{k} = getelementptr i64, ptr %words, i64 {k}"
        yield f"  store {value}, ptr %word{k}"
    yield f"  %status = call i32 @terrazzo.launch({head}, ptr %words)"
    yield "  ret i32 %status\n}"


def _error(name: str, arguments: Sequence[_Argument], launcher: CLauncher) -> Iterator[str]:
    from terrazzo.codegen.llvm import quoted

    messages = {
        0: "success",
        _BAD_GRID: "an extent of the grid is negative",
        **{_status_of(k): each.requirement for k, each in enumerate(arguments) if each.form.multiple_of > 1},
        **launcher.messages,
    }
    for label, message in [*messages.items(), ("unknown", "an unknown status")]:
        data = message.encode(errors="replace") + b"\0"
        yield f"@message.{label} = private constant [{len(data)} x i8] c{quoted(data)}"
    cases = " ".join(f"i32 {status}, label %is.{status}" for status in messages)
    yield f"define ptr @{name}_error(i32 %status) nounwind {{"
    yield f"  switch i32 %status, label %other [{cases}]"
    yield from (f"is.{status}:\n  ret ptr @message.{status}" for status in messages)
    yield "other:\n  %text = call ptr @terrazzo.explain(i32 %status)"
    yield "  %none = icmp eq ptr %text, null"
    yield "  %answer = select i1 %none, ptr @message.unknown, ptr %text"
    yield "  ret ptr %answer\n}"


def _header(name: str, title: str, arguments: Sequence[_Argument], launcher: CLauncher) -> str:
    # A kernel's own names stand in comments, since they may be C's keywords or a program's macros.
    own = [f"{each.declaration} /* {each.name}: {each.form} */" for each in arguments]
    parameters = ",\n    ".join([launcher.context, ", ".join(f"int32_t {axis}" for axis in _GRID), *own])
    requirements = [f"{each.requirement}." for each in arguments if each.form.multiple_of > 1]
    result = f"Returns 0, or a status that {name}_error explains."
    return f"""\
{_comment(title)}

#ifndef TERRAZZO_{name}_H
#define TERRAZZO_{name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif
{launcher.declarations and f"{chr(10)}{launcher.declarations}{chr(10)}"}
{_comment(launcher.notes, " ".join([*requirements, result]))}
int32_t {name}_launch(
    {parameters});

/* The text is constant, and never null. */
const char *{name}_error(int32_t status);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _comment(*paragraphs: str) -> str:
    """Constants are the user's text, which must neither end the comment nor be taken for a trigraph."""
    harmless = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text) for text in paragraphs]
    filled = "\n\n".join(
        textwrap.fill(text, 96, break_on_hyphens=False, break_long_words=False) for text in harmless
    )
    return f"/* {textwrap.indent(filled, '   ').lstrip()} */"
