"""What a case is given: ways to run kernels on the target under test, and to see what they did."""

from __future__ import annotations

import ast
import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import terrazzo.language as tl
from terrazzo.errors import DeviceAssertionError
from terrazzo.host.systems import system
from terrazzo.plugin import Capabilities
from terrazzo.runtime.arguments.tensors import element_name
from terrazzo.runtime.jit import JITFunction
from terrazzo.testing.conformance.snippets import define, lines_of

#: Makes a launch: `run(kernel, *args, grid=grid, warmup=False, **options)`.
Run = Callable[..., Any]


class Subject:
    """Cases give it NumPy arrays. `run` sees to it that the target gets them."""

    def __init__(self, run: Run, capabilities: Capabilities) -> None:
        self._run = run
        self._capabilities = capabilities
        #: The source of the kernel that was launched last.
        self.source = ""

    def launch(self, kernel: JITFunction, grid: Sequence[int], *args: Any, **options: Any) -> None:
        self.source = kernel.src
        self._run(kernel, *args, grid=grid, warmup=False, **options)

    def supports(self, type: Any) -> bool:
        """Whether the target has this type of NumPy's."""
        return _language_type(type).ir not in self._capabilities.missing_dtypes

    def check(
        self,
        code: str,
        expected: Any,
        rtol: float = 0,
        atol: float = 0,
        options: Mapping[str, Any] | None = None,
        **inputs: Any,
    ) -> None:
        """The last line of `code` has the type, shape and values expected, which may be a tuple.

        An array `x` is loaded into the tile `x`, and its pointer is `X`. Other inputs are globals.
        """
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | np.generic)}
        several = isinstance(expected, tuple)
        wanted = [np.asarray(each) for each in (expected if several else [expected])]
        *statements, last = lines_of(code)
        lines = [f"{name} = tl.load({_pointers(name.upper(), x.shape)})" for name, x in arrays.items()]
        lines += [*statements, f"results = ({last}){'' if several else ','}"]
        for k, want in enumerate(wanted):
            result, type = f"results[{k}]", _language_type(want.dtype).codegen_name()
            lines += [
                f"tl.static_assert({result}.dtype == tl.{type}, {result}.dtype)",
                f"tl.static_assert({result}.shape == {list(want.shape)}, {result}.shape)",
                f"tl.store({_pointers(f'Out{k}', want.shape)}, {result})",
            ]
        # Each output starts out wrong, so that a store which is left out shows.
        outputs = [np.asarray(want == 0).astype(want.dtype, order="C") for want in wanted]
        parameters = [name.upper() for name in arrays] + [f"Out{k}" for k in range(len(outputs))]
        names = {name: value for name, value in inputs.items() if name not in arrays}
        kernel = define(parameters, "\n".join(lines), names)
        self.launch(
            kernel, (1,), *(np.array(x, order="C") for x in arrays.values()), *outputs, **options or {}
        )
        self.source = "\n".join([*statements, last])
        for title, output, want in zip(_titles(last, len(wanted)), outputs, wanted, strict=True):
            _compare(title, output, want, rtol, atol, arrays)

    @contextlib.contextmanager
    def printed(self) -> Iterator[list[str]]:
        """After the block, the list has the lines that Python or native code wrote to standard output."""
        lines: list[str] = []
        with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as file:
            _flush()
            original = os.dup(1)
            os.dup2(file.fileno(), 1)
            try:
                with contextlib.redirect_stdout(file):
                    yield lines
                    _flush()
            finally:
                os.dup2(original, 1)
                os.close(original)
            file.seek(0)
            lines += file.read().splitlines()

    @contextlib.contextmanager
    def assertion_fails(self, *phrases: str) -> Iterator[None]:
        """The block raises a `DeviceAssertionError` that has each of these in its text."""
        try:
            yield
        except DeviceAssertionError as error:
            if absent := [phrase for phrase in phrases if phrase not in str(error)]:
                raise AssertionError(f"the error should have {absent[0]!r} in it, and is:\n{error}") from None
        else:
            raise AssertionError("the launch should have raised DeviceAssertionError")


def _language_type(type: Any) -> Any:
    return tl.str_to_ty(element_name(np.dtype(type)))


def _pointers(name: str, shape: Sequence[int]) -> str:
    return f"{name} + tl.arange(0, {math.prod(shape)}).reshape({list(shape)})"


def _titles(line: str, count: int) -> list[str]:
    """What to call each result of a line in an error: its own code, if it has that."""
    tree = ast.parse(line := f"({line})", mode="eval").body
    parts = tree.elts if isinstance(tree, ast.Tuple) else [tree]
    if len(parts) != count:
        return [f"result {k}" for k in range(count)]
    return [f"`{ast.get_source_segment(line, part)}`" for part in parts]


def _flush() -> None:
    sys.stdout.flush()
    system.c_library.fflush(None)


def _compare(
    what: str, actual: Any, expected: Any, rtol: float, atol: float, inputs: Mapping[str, Any]
) -> None:
    """NaN matches NaN. The error shows the first wrong elements, beside the inputs of the same shape."""
    if expected.dtype.kind in "biu":
        wrong = actual != expected
    else:
        wrong = ~np.isclose(
            actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True
        )
    if not wrong.any():
        return
    tolerance = f" (rtol {rtol:g}, atol {atol:g})" if rtol or atol else ""
    lines = [f"{what} is wrong in {wrong.sum()} of {wrong.size} elements of {expected.dtype}{tolerance}"]
    for index in map(tuple, np.argwhere(wrong)[:5].tolist()):
        given = "".join(f", {name} = {x[index]!s}" for name, x in inputs.items() if x.shape == expected.shape)
        lines.append(f"  at {list(index)}: got {actual[index]!s}, expected {expected[index]!s}{given}")
    raise AssertionError("\n".join(lines))
