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
from terrazzo.runtime.arguments.paths import argument_name
from terrazzo.runtime.arguments.tensors import element_bytes
from terrazzo.runtime.relaunch.signature import Signature, Typed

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
    def requirement(self) -> str:
        multiple = self.form.multiple_of
        is_pointer = self.form.type[0] == "*"
        return f"{self.name} must be " + (
            f"aligned to {multiple} bytes" if is_pointer else f"a multiple of {multiple}"
        )


def export_c(kernel: Any, path: str | os.PathLike[str]) -> None:
    """For the path `NAME.h`, write that and `NAME.o`, with the functions `NAME_launch` and `NAME_error`."""
    from terrazzo.aot._c_code import object_code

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
    code = object_code(name, arguments, launcher)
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
