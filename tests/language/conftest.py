"""Fixtures that turn a few lines of kernel code into a launch."""

import itertools
import linecache
import math
import textwrap

import ml_dtypes
import numpy as np
import pytest
import terrazzo
import terrazzo.language as tl
from terrazzo import ir
from terrazzo.frontend import build_function
from terrazzo.plugin import Options

_SPECIAL_TYPES = {
    np.dtype(bool): "int1",
    np.dtype(ml_dtypes.float8_e5m2): "float8e5",
    np.dtype(ml_dtypes.float8_e4m3fn): "float8e4nv",
}
_serial = itertools.count()


def define(parameters, lines, names):
    text = f"def kernel({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    file = f"<kernel {next(_serial)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"tl": tl, "__name__": "generated", **names}
    exec(compile(text, file, "exec"), namespace)
    return terrazzo.jit(namespace["kernel"])


def lines_of(code):
    return textwrap.dedent(code).strip().splitlines()


def pointers(name, shape):
    return f"{name} + tl.arange(0, {math.prod(shape)}).reshape({list(shape)})"


@pytest.fixture
def check(mode):
    """`check(code, expected, **inputs)`: the last line of `code` has the type, shape and values expected.

    An array `x` is loaded into the tile `x`, and its pointer is `X`. Other inputs are globals.
    """

    def run(code, expected, rtol=0, atol=0, options=None, **inputs):
        arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray | np.generic)}
        several = isinstance(expected, tuple)
        wanted = [np.asarray(each) for each in (expected if several else [expected])]
        *statements, last = lines_of(code)
        lines = [f"{name} = tl.load({pointers(name.upper(), x.shape)})" for name, x in arrays.items()]
        lines += [*statements, f"results = ({last}){'' if several else ','}"]
        for k, want in enumerate(wanted):
            type = _SPECIAL_TYPES.get(want.dtype, want.dtype.name)
            lines += [
                f"tl.static_assert(results[{k}].dtype == tl.{type}, results[{k}].dtype)",
                f"tl.static_assert(results[{k}].shape == {list(want.shape)}, results[{k}].shape)",
                f"tl.store({pointers(f'Out{k}', want.shape)}, results[{k}])",
            ]
        outputs = [np.zeros(want.shape, want.dtype) for want in wanted]
        parameters = [name.upper() for name in arrays] + [f"Out{k}" for k in range(len(outputs))]
        names = {name: value for name, value in inputs.items() if name not in arrays}
        buffers = [np.asarray(x, order="C") for x in arrays.values()]
        define(parameters, lines, names)[(1,)](*buffers, *outputs, **(options or {}))
        for output, want in zip(outputs, wanted, strict=True):
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(output, want)
            else:
                np.testing.assert_allclose(output.astype(np.float64), want.astype(np.float64), rtol, atol)

    return run


@pytest.fixture
def build():
    """`build(code, **signature)`: the verified IR of a kernel whose parameters have these types."""

    def run(code, names=None, **signature):
        settings = {key: signature.pop(key) for key in ("capabilities", "semantic_class") if key in signature}
        kernel = define(signature, lines_of(code), names or {})
        types = [tl.str_to_ty(x) if isinstance(x, str) else tl.constexpr_type(x) for x in signature.values()]
        function = build_function(
            kernel, types, name="kernel", divisibility={}, options=Options(), **settings
        )
        ir.verify(function)
        return function

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def define_function():
    """`define_function(parameters, code)`: a function that kernels can call."""
    return lambda parameters, code: define(parameters, lines_of(code), {})
