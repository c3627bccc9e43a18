"""What torch.compile traces in place of a call. The body and the types are settled while it compiles."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from terrazzo._ufunc import autograd
from terrazzo._ufunc.formula import Formula, revisions
from terrazzo._ufunc.library import NUMBERS
from terrazzo._ufunc.tensors import TENSORS, common_location, promote_kinds
from terrazzo.runtime.torch.guards import guard_function

if TYPE_CHECKING:
    from terrazzo._ufunc.function import Ufunc


def traced_call(ufunc: Ufunc, args: Sequence[Any], out: Any) -> Any:
    outs = () if out is None else out if isinstance(out, tuple) else (out,)
    operands, constants = ufunc._split(args)
    tensors = [x for x in operands if not (isinstance(x, NUMBERS) or _is_scalar(x))]
    tensors += [each for each in outs if each is not None]
    if not tensors or not all(isinstance(x, torch.Tensor) for x in tensors):
        return torch.compiler.disable(ufunc._call)(args, out)
    kinds = tuple((x.dtype, x.dim() > 0) if isinstance(x, torch.Tensor) else _number(x) for x in operands)
    devices = tuple(x.device for x in tensors if x.dim() > 0 or x.device.type != "cpu")
    out_dtypes = tuple(None if each is None else each.dtype for each in outs)
    key, is_tuple = _settle(ufunc._revision, kinds, devices, out_dtypes, *constants)
    operands = tuple(torch.as_tensor(x) if _is_scalar(x) else x for x in operands)
    results = autograd.copy_out(ufunc.__name__, autograd.call_operator(key, operands), outs)
    return tuple(results) if is_tuple else results[0]


def _is_scalar(value: Any) -> bool:
    """Whether it is one of NumPy's scalars, which the tracer holds as arrays with no axes."""
    return isinstance(value, np.ndarray) and value.ndim == 0


def _number(number: Any) -> tuple[type, bool]:
    if _is_scalar(number):
        dtype = torch.as_tensor(number).dtype
        whole = bool if dtype is torch.bool else int
        return complex if dtype.is_complex else float if dtype.is_floating_point else whole, False
    return next(kind for kind in NUMBERS if isinstance(number, kind)), False


@torch.compiler.assume_constant_result
def _settle(
    revision: str, kinds: Sequence[Any], devices: Sequence[Any], out_dtypes: Sequence[Any], *constants: Any
) -> tuple[str, bool]:
    ufunc = revisions[revision]
    promoted = ufunc._promote(promote_kinds, kinds)
    current = functools.partial(ufunc._formula, promoted, constants, common_location(ufunc.__name__, devices))
    formula = current()
    guard_function(ufunc.__name__, functools.partial(_still_gives, current, formula), id(formula))
    ufunc._check_out_dtypes(formula, TENSORS, out_dtypes)
    return autograd.registered(formula), formula.is_tuple


def _still_gives(current: Callable[[], Formula], traced: Formula) -> bool:
    try:
        return current().key == traced.key
    except Exception:  # tracing the call again reports it
        return False
