"""Record a plan's launch as a native recipe, which takes the operands and then the results."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from terrazzo._ufunc.elements import FLOAT32, FLOAT64, Element
from terrazzo._ufunc.launch import Plan
from terrazzo.dependencies import Guards
from terrazzo.host import cpython
from terrazzo.plugin import NativeEntry
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.replay.launcher import native_launcher
from terrazzo.runtime.replay.recipe import INSTRUCTION, MAX_VALUES, Code, Fact, Recipe, Unsupported

_ARRAY_ALIGNED = 0x100
_FLOAT_VALUE_OFFSET = object.__basicsize__


def native_launch(plan: Plan, given: Sequence[Any], reads: Guards | None) -> Callable[..., Any] | None:
    """A function that launches and returns the kernel, or else returns None, for arguments like `given`.

    Its caller vouches for all that the library's `guards` test.
    """
    kernel: Any = plan.kernel
    launcher: Any = kernel.module.launchers.get(plan.device) if kernel.module else None
    entry = launcher.native_entry() if hasattr(launcher, "native_entry") else None
    if entry is None or len(kernel.src.arg_names) > MAX_VALUES:
        return None
    try:
        recipe = _PlanRecipe(reads, plan, kernel, entry, given)
    except Unsupported:
        return None
    return types.MethodType(native_launcher([recipe], lambda *args: None), plan.grid[:1])


class _PlanRecipe(Recipe):
    def __init__(
        self,
        reads: Guards | None,
        plan: Plan,
        kernel: CompiledKernel,
        entry: NativeEntry,
        given: Sequence[Any],
    ) -> None:
        self._objects, self._code = [], []
        inputs = plan.formula.inputs
        aligned = Fact.IS_ALIGNED if kernel.src.divisibility() else Fact(0)
        for position, (value, layout) in enumerate(zip(given, plan.layouts, strict=True)):
            self._add(Code.ARGUMENT, position, self._keep(type(value)))
            if layout is None:
                self._number(value, inputs[position].computed)
            elif not getattr(value, "ndim", 0) or not plan.library.is_plain(value):
                raise Unsupported
            else:
                if isinstance(value, np.ndarray):
                    self._array(value, is_written=position >= len(inputs))
                else:
                    self._add(Code.ADDRESS, self._keep("data_ptr"))
                self._add(Code.FACTS, Fact.IS_ZERO | aligned, aligned)
            self._add(Code.PUSH)
        for integer in plan.integers:
            self._add(Code.SET, integer)
            self._add(Code.PUSH)
        self._process(kernel)
        if reads is not None:
            self._guards(reads)
        if forward_mode := sys.modules.get("torch.autograd.forward_ad"):
            self._item(vars(forward_mode), "_current_level")
            if forward_mode._current_level >= 0:
                raise Unsupported
        self._add(Code.LAUNCH, self._keep((kernel, entry.setting, entry.fail, {}, ())), *entry[:2])
        length = INSTRUCTION.size * (len(self._code) + 1)
        self.code = b"".join([INSTRUCTION.pack(Code.RECIPE, length, len(given), 0), *self._code])

    def _number(self, number: Any, element: Element) -> None:
        kind = type(number)
        if kind is float and element is FLOAT64:
            self._add(Code.FIELD, 0, _FLOAT_VALUE_OFFSET, -1)
        elif kind in (int, float) and element is FLOAT32:
            if kind is int:
                self._add(Code.INTEGER)
            self._add(Code.FLOAT)
        elif (kind is int and element.name in ("int32", "int64")) or (
            kind is bool and not element.is_inexact
        ):
            self._add(Code.INTEGER)
            if element.name == "int32":
                self._add(Code.FACTS, Fact.FITS_I32, Fact.FITS_I32)
        else:
            raise Unsupported

    def _array(self, array: np.ndarray, is_written: bool) -> None:
        if type(array) is not np.ndarray:
            raise Unsupported
        flags = _ARRAY_ALIGNED | cpython.ARRAY_WRITEABLE * is_written
        self._add(Code.FIELD, 0, cpython.ARRAY_FLAGS_OFFSET, flags)
        self._add(Code.IS, flags)
        self._add(Code.FIELD, 0, cpython.ARRAY_DATA_OFFSET, -1)
