"""A formula as torch sees it: a node for autograd, and the operator `terrazzo::ufunc` for tracers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from terrazzo._ufunc import launch
from terrazzo._ufunc.elements import ELEMENTS, Element, element_of
from terrazzo._ufunc.formula import Formula
from terrazzo._ufunc.geometry import ShapeError
from terrazzo._ufunc.tensors import TENSORS, is_watched, tensors_among, torch_dtype

#: A compiled graph names a formula by its key, and may run for as long as the process does.
_formulas: dict[str, Formula] = {}


def registered(formula: Formula) -> str:
    _formulas[formula.key] = formula
    return formula.key


def _formula(key: str) -> Formula:
    """A backward graph that comes from torch's cache names gradients which this process has not yet made."""
    if key not in _formulas:
        primal, _, choices = key.rpartition(" ")
        if not primal:
            raise LookupError(
                f"the graph calls the ufunc {key.rpartition('-')[0]}, which this process has not traced"
            )
        wanted, given = choices.split(":")
        elements = tuple(ELEMENTS.get(name) for name in wanted.split(","))
        registered(_formula(primal).gradient(elements, tuple(digit == "1" for digit in given)))
    return _formulas[key]


def intercept(formula: Formula, operands: Sequence[Any], outs: Sequence[Any] = ()) -> list[Any]:
    """Make a call through torch: as the operator if a tracer or a mode watches, else for autograd."""
    if is_watched(tensors_among([*operands, *outs])):
        return copy_out(formula.name, call_operator(registered(formula), operands), outs)
    if tensors_among(outs):
        raise out_error(formula.name)
    return list(Differentiable.apply(formula, *operands))


def _launch(formula: Formula, operands: Sequence[Any]) -> Sequence[torch.Tensor]:
    results = formula.shortcuts.take(operands)
    if results is None:
        results, plan = launch.run(formula, TENSORS, operands)
        formula.shortcuts.count(plan, operands)
    return results


def _save(ctx: Any, formula: Formula, operands: Sequence[Any]) -> None:
    ctx.formula = formula
    ctx.numbers = [None if isinstance(x, torch.Tensor) else x for x in operands]
    ctx.save_for_backward(*(x for x in operands if isinstance(x, torch.Tensor)))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, seeds: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    """One kernel gives each gradient at every element. Those of broadcast operands are then summed."""
    formula, saved = ctx.formula, iter(ctx.saved_tensors)
    operands = [next(saved) if number is None else number for number in ctx.numbers]
    pairs = zip(seeds, formula.results, strict=True)
    given = tuple(seed is not None and result.is_inexact for seed, result in pairs)
    if not any(given):
        return [None] * len(operands)
    seeds = [TENSORS.operand(x.to_dense() if x.is_sparse else x) for x in compress(seeds, given)]
    wanted: list[Element | None] = [None] * len(operands)
    gradients: list[Any] = [None] * len(operands)
    for k, x in compress(enumerate(operands), needed):
        if not formula.inputs[k].is_inexact:  # the body is given it as an integer, which is a step function
            gradients[k] = torch.zeros_like(x)
        else:
            wanted[k] = element_of(x.dtype) if x.shape == seeds[0].shape else element_of(x.dtype).computed
    if any(wanted):
        gradient, inputs = formula.gradient(tuple(wanted), given), [*operands, *seeds]
        results = (intercept if TENSORS.must_intercept(inputs) else _launch)(gradient, inputs)
        for (k, x), result in zip(compress(enumerate(operands), wanted), results, strict=True):
            gradients[k] = result.sum_to_size(x.shape).to(x.device, x.dtype)
    return gradients


class Differentiable(torch.autograd.Function):
    """For eager calls, to which the operator would add several times as much."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, *operands: Any) -> tuple[torch.Tensor, ...]:
        _save(ctx, formula, operands)
        return tuple(_launch(formula, operands))

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, seeds, ctx.needs_input_grad[1:])


def _run(formula: str, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(_launch(_formula(formula), operands))


def _describe(key: str, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    formula, tensors = _formula(key), [x for x in operands if not TENSORS.is_by_value(x)]
    shape, strides, _ = launch.lay_out(formula.name, TENSORS, [TENSORS.layout(x) for x in tensors])
    like = (tensors or operands)[0]
    return [like.new_empty_strided(shape, strides, dtype=torch_dtype(each)) for each in formula.results]


_operator = torch.library.custom_op(
    "terrazzo::ufunc",
    _run,
    mutates_args=(),
    schema="(str formula, Tensor[] operands) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_operator.register_fake(_describe)
_operator.register_autograd(
    lambda ctx, seeds: (None, _gradients(ctx, seeds, ctx.needs_input_grad[1])),
    setup_context=lambda ctx, inputs, output: _save(ctx, _formula(inputs[0]), inputs[1]),
)


def call_operator(key: str, operands: Sequence[Any]) -> list[torch.Tensor]:
    return torch.ops.terrazzo.ufunc(key, [_as_tensor(operand) for operand in operands])


def _as_tensor(operand: Any) -> torch.Tensor:
    """As a product, a number stays an input of the graph, and a new one does not recompile it."""
    if isinstance(operand, torch.Tensor):
        return operand
    if isinstance(operand, (bool, torch.SymBool, complex)):
        dtype = torch.complex128 if isinstance(operand, complex) else torch.bool
        return torch.full((), operand, dtype=dtype, device="cpu")
    if isinstance(operand, int) and not -(2**63) <= operand < 2**63:
        operand = operator.index(operand)  # makes it a constant, since a graph's integers are int64
        if 0 < operand < 2**64:
            return torch.full((), operand - 2**64, dtype=torch.int64, device="cpu").view(torch.uint64)
        operand = float(operand)
    dtype = torch.float64 if isinstance(operand, (float, torch.SymFloat)) else torch.int64
    return torch.ones((), dtype=dtype, device="cpu") * operand


def out_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} cannot take out= while autograd is recording; use torch.no_grad(), or no out"
    )


def copy_out(name: str, results: list[torch.Tensor], outs: Sequence[Any]) -> list[torch.Tensor]:
    """The operator changes nothing, so in a graph `out=` is a copy."""
    returned = []
    for result, out in zip(results, outs or [None] * len(results), strict=True):
        if out is not None:
            if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
                raise out_error(name)
            if out.shape != result.shape:
                raise ShapeError(f"out of {name} has the shape {tuple(out.shape)}, not {tuple(result.shape)}")
        returned.append(result if out is None else out.copy_(result))
    return returned
