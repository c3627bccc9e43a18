"""Grids, arguments and the names of kernels."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import terrazzo
import terrazzo.language as tl
from terrazzo.testing.conformance.catalog import parametrize
from terrazzo.testing.conformance.snippets import define


def test_the_grid(launch):
    @terrazzo.jit
    def kernel(Out):
        i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(axis=2)
        tl.store(Out + (i * tl.num_programs(1) + j) * tl.num_programs(2) + k, 100 * i + 10 * j + k)

    out = np.zeros((2, 3, 4), np.int32)
    launch(kernel, (2, 3, 4), out)
    np.testing.assert_array_equal(out, np.tensordot([100, 10, 1], np.indices(out.shape), 1))


class Affine(NamedTuple):
    scale: tl.tensor
    shift: tl.tensor


def test_tuple_arguments(launch):
    @terrazzo.jit
    def kernel(pointers, line, shape: tl.constexpr):
        i = tl.arange(0, shape[0])
        tl.store(pointers[1][0] + i, tl.load(pointers[0] + i) * line.scale + line.shift)

    x, out = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    launch(kernel, (1,), (x, (out, None)), Affine(0.5, 1), x.shape)
    np.testing.assert_array_equal(out, x * 0.5 + 1)


@parametrize(
    ("annotation", "type", "number"),
    [
        ("int1", bool, True),
        ("int8", np.int8, -128),
        ("uint16", np.uint16, 65535),
        ("int32", np.int32, -(2**31)),
        ("uint32", np.uint32, 2**32 - 1),
        ("int64", np.int64, -(2**63) + 1),
        ("uint64", np.uint64, 2**64 - 1),
        ("float16", np.float16, 0.1),
        ("bfloat16", ml_dtypes.bfloat16, -0.1),
        ("float32", np.float32, 0.1),
        ("float64", np.float64, 0.1),
    ],
)
def test_scalar_arguments(launch, annotation, type, number):
    parameters = ["before: tl.int8", f"x: tl.{annotation}", "Out", "after"]
    out = np.zeros(2, type)
    launch(define(parameters, "tl.store(Out + before + after, x)"), (1,), -3, number, out, 4)
    np.testing.assert_array_equal(out, np.array([0, number], type))


def test_many_arguments(launch):
    names, out = [f"x{k}" for k in range(40)], np.zeros(40, np.float32)
    kernel = define([*names, "Out"], "\n".join(f"tl.store(Out + {k}, {x})" for k, x in enumerate(names)))
    numbers = [k + 0.5 if k % 3 else k for k in range(40)]
    launch(kernel, (1,), *numbers, out)
    np.testing.assert_array_equal(out, numbers)


def test_no_arguments(launch):
    launch(define([], "pass"), (2,))


def test_a_kernel_runs_again_with_another_grid(launch):
    kernel = define(["Out", "x"], "tl.store(Out + tl.program_id(0), x + tl.num_programs(0))")
    out = np.zeros(70, np.int32)
    launch(kernel, (70,), out, 100)
    launch(kernel, (3,), out, 200)
    np.testing.assert_array_equal(out, [203] * 3 + [170] * 67)


@parametrize("name", ["int", "memcpy", "größe", 'a "b" */ %s\\\n$(c); ../d'])
def test_names_stay_text(launch, name):
    @terrazzo.jit(repr=lambda _: name)
    def kernel(void, länge):
        tl.store(void, länge)

    out = np.zeros(1, np.int32)
    launch(kernel, (1,), out, 7)
    np.testing.assert_array_equal(out, [7])
