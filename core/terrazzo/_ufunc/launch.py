"""Apply a formula to tensors: find their device, lay out the results, and run a kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from terrazzo._ufunc import collisions, geometry
from terrazzo._ufunc.elements import Element
from terrazzo._ufunc.geometry import Layout, ShapeError, Sizes
from terrazzo._ufunc.kernel import Form, KernelSource, Walk, arrange
from terrazzo._ufunc.library import NUMBERS, Library
from terrazzo.errors import CompilationError
from terrazzo.host.locks import unforked
from terrazzo.ir.numerics import wrap
from terrazzo.plugin import Target
from terrazzo.runtime.arguments.placement import Placement
from terrazzo.runtime.arguments.readers import ALIGNMENT
from terrazzo.runtime.arguments.tensors import TensorWrapper
from terrazzo.runtime.arguments.views import HOST, NOWHERE, Location
from terrazzo.runtime.compile.compiler import Compilation, trimmed
from terrazzo.runtime.driver import current_target, device_holding
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.mode import Mode, launch_mode

if TYPE_CHECKING:
    from terrazzo._ufunc.formula import Formula


@functools.lru_cache(maxsize=64)
@unforked()
def target_at(location: Location, mode: Mode) -> Target | None:
    """None for the interpreter, and for tensors that have no memory."""
    if mode.interpret and location not in (HOST, NOWHERE):
        raise ValueError(f"the interpreter runs on the host's memory, but the tensors are on {location[0]}")
    return None if mode.interpret or location == NOWHERE else current_target(device_holding(*location))


def locate(name: str, library: Library, operands: Sequence[Any], outs: Sequence[Any]) -> Location:
    return library.location(name, [*(x for x in operands if not is_by_value(library, x)), *outs])


def is_by_value(library: Library, operand: Any) -> bool:
    return type(operand) in NUMBERS or library.is_by_value(operand)


def lay_out(
    name: str, library: Library, inputs: Sequence[Layout], outs: Sequence[Layout] = ()
) -> tuple[Sizes, Sizes, list[int]]:
    """The shape and the strides of a new result, and its axes from the fastest."""
    shape = geometry.broadcast_shape(name, inputs)
    for out in outs:
        if tuple(out.shape) != shape:
            raise ShapeError(f"out of {name} has the shape {tuple(out.shape)}, not {shape}")
    order = geometry.axis_order(shape, [*outs, *inputs], library.follows_first_operand or bool(outs))
    return shape, geometry.dense_strides(shape, order), order


def run(
    formula: Formula,
    library: Library,
    operands: Sequence[Any],
    outs: Sequence[Any] = (),
    location: Location | None = None,
) -> tuple[list[Any], Plan]:
    """`outs` is empty, or has a tensor or None for each result."""
    location = location or locate(formula.name, library, operands, outs)
    inputs: list[Any] = []
    layouts: list[Layout | None] = []
    for operand in operands:
        if is_by_value(library, operand):
            inputs.append(operand if type(operand) in NUMBERS else operand.item())
            layouts.append(None)
        else:
            inputs.append(operand if library.is_plain(operand) else library.plain_copy(operand))
            layouts.append(library.layout(inputs[-1]))
    outs = outs or [None] * len(formula.results)
    targets = [out if out is None or library.is_plain(out) else library.plain_copy(out) for out in outs]
    layouts += [None if out is None else library.layout(out) for out in targets]
    plan = _plan(formula, library, tuple(layouts), location, launch_mode())
    results = [new() if out is None else out for out, new in zip(targets, plan.allocators, strict=True)]
    plan.launch([*inputs, *results])
    for position, out in enumerate(outs):
        if out is not None:
            if out is not results[position]:
                out[...], results[position] = results[position], out
            library.mark_written(out)
    return results, plan


class Plan:
    """All that follows from the layouts of a call's tensors."""

    def __init__(
        self,
        formula: Formula,
        library: Library,
        given: tuple[Layout | None, ...],
        location: Location,
        mode: Mode,
    ) -> None:
        """`given` has None for an input that is passed by value, and for a result that is to be new."""
        self.formula, self.library, self.mode = formula, library, mode
        count = len(formula.inputs)
        inputs, outs = given[:count], given[count:]
        shape, strides, order = lay_out(formula.name, library, [*filter(None, inputs)], [*filter(None, outs)])
        results = [
            out or Layout(each, shape, strides) for out, each in zip(outs, formula.results, strict=True)
        ]
        self.allocators = [library.allocator(layout, location) for layout in results]
        #: For each input and result.
        self.layouts = [*inputs, *results]
        self.is_empty = 0 in shape
        #: The positions of each `out` and of each other tensor that the caller gave.
        self.rivals = [
            (out, other)
            for out in range(count, len(given))
            for other in range(out)
            if given[out] and given[other] and not self.is_empty
        ]
        if not self.is_empty and any(collisions.repeats_elements(out) for out in outs if out):
            raise ShapeError(f"several elements of the out of {formula.name} share their memory; clone it")
        self._target = target_at(location, mode)
        axes = geometry.collapse(shape, [*filter(None, self.layouts)], order)
        stored = tuple(layout.element if layout else None for layout in self.layouts)
        has_warps = self._target is not None and self._target.warp_size > 1
        self._form, self.integers, programs = arrange(axes, stored, has_warps)
        self.grid = (programs,)
        #: The kernel that ran last, and where.
        self.latest: tuple[CompiledKernel, Placement] | None = None

    def launch(self, operands: Sequence[Any]) -> None:
        """`operands` has a plain tensor or a number for each input, and a tensor for each result."""
        arguments, addresses = [], {}
        for position, (operand, layout) in enumerate(zip(operands, self.layouts, strict=True)):
            if layout is None:
                arguments += self._by_value(position, operand)
            else:
                addresses[position] = self.library.address(operand)
                is_complex = layout.element.kind == "complex"
                arguments.append(TensorWrapper(operand, layout.element.part) if is_complex else operand)
        if self.is_empty:
            return
        if not all(addresses.values()):
            raise ValueError(f"a tensor of {self.formula.name} has elements, but no memory")
        for out, other in self.rivals:
            self._check_overlap(out, other, addresses[other] - addresses[out])
        form = self._form
        if form.walk is Walk.FLAT and not any(address % ALIGNMENT for address in addresses.values()):
            form = form._replace(is_aligned=True)
        kernel = self._kernel(form)
        at, values, bound = kernel.relauncher.bind_trusted(arguments + self.integers)
        kernel.launch(self.grid, at, values, bound)
        self.latest = kernel, at

    def _by_value(self, position: int, number: Any) -> list[Any]:
        element = self.formula.inputs[position].computed
        try:
            return _parts(number, element, self.library.wraps_integers)
        except (OverflowError, ValueError) as error:  # the second is for a NaN
            where = f"argument {self.formula.names[position]!r} of {self.formula.name}"
            raise type(error)(f"{where}: {number} does not fit in {element}") from None

    def is_in_place(self, out: int, other: int) -> bool:
        """Whether these two may have one address."""
        written, read = self.layouts[out], self.layouts[other]
        return bool(
            written and read and other < len(self.formula.inputs) and collisions.steps_alike(read, written)
        )

    def _check_overlap(self, out: int, other: int, distance: int) -> None:
        written, rival = self.layouts[out], self.layouts[other]
        assert written and rival
        if (distance or not self.is_in_place(out, other)) and collisions.shares_bytes(
            rival, written, distance
        ):
            names = self.formula.names
            what = f"argument {names[other]!r} in part" if other < len(names) else "another out"
            raise ShapeError(f"out of {self.formula.name} overlaps {what}; clone one of them")

    def _kernel(self, form: Form) -> CompiledKernel:
        kernels, key = self.formula.kernels, (form, self._target, self.mode)
        if key not in kernels:
            source: Any = KernelSource(self.formula, form)
            try:
                with unforked():
                    if self._target is None:
                        from terrazzo.runtime.interpreted import InterpretedKernel

                        kernels[key] = InterpretedKernel(source, {})
                    else:
                        kernels[key] = Compilation(source, self._target, {}).run()
            except CompilationError as error:
                raise trimmed(error) from error.__cause__
        return kernels[key]


_plan = functools.lru_cache(maxsize=4096)(Plan)


def _parts(number: Any, element: Element, wraps: bool) -> list[Any]:
    """A number as a kernel is given it."""
    if element.kind == "bool":
        return [bool(number)]
    if element.kind == "integral":
        number, wrapped = int(number), wrap(int(number), element.part.ir)
        if wrapped != number and not (wraps and -(2**63) <= number < 2**64):
            raise OverflowError
        return [wrapped]
    return [float(part) for part in (number.real, number.imag)[: element.parts]]
