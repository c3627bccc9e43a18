"""Triton's tutorials, from the folder that TRITON_TUTORIALS names."""

import ast
import contextlib
import os
import sys
import types
from functools import partial
from pathlib import Path

import torch

from callers import FP8, leaf, tensor, train

F16 = torch.float16


def definitions(number, last):
    """A tutorial up to the function or class `last`. What follows that, and bare calls, run benchmarks."""
    file = max(Path(os.environ["TRITON_TUTORIALS"]).glob(f"{number}-*.py"))
    module = sys.modules[file.stem] = types.ModuleType(file.stem)
    for statement in ast.parse(file.read_bytes()).body:
        if not isinstance(statement, ast.Expr):
            with contextlib.suppress(Exception):  # some load cuBLAS, to compare with
                exec(compile(ast.Module([statement], []), file, "exec"), vars(module))
        if getattr(statement, "name", None) == last:
            return module
    raise LookupError(f"{file} has no {last}")


def calls():
    a, narrow = tensor(4096, 4096, dtype=F16), tensor(4096, 4096, dtype=FP8)
    yield "softmax", partial(definitions("02", "softmax").softmax, tensor(4096, 4096, dtype=torch.float32))
    matmul = definitions("03", "matmul").matmul
    yield "matmul", partial(matmul, a, a)
    yield "fp8 matmul", partial(matmul, narrow, narrow.T)
    yield "dropout", partial(definitions("04", "seeded_dropout").seeded_dropout, a, 0.1, 1)
    norm, row = definitions("05", "LayerNorm").LayerNorm.apply, leaf(4096, dtype=F16)
    yield "layer norm", partial(train, norm, leaf(4096, 4096, dtype=F16), (4096,), row, row, 1e-5)
    attention = definitions("06", "_attention")._attention.apply
    for width in (64, 128):
        q = leaf(1, 8, 4096, width, dtype=F16)
        for causal, specialize in (False, False), (True, False), (False, True):
            yield "attention", partial(train, attention, q, q, q, causal, width**-0.5, specialize)
    grouped = definitions("08", "group_gemm_tma_fn")
    for function in (grouped.group_gemm_fn, grouped.group_gemm_tma_fn):
        yield "grouped", partial(function, [a] * 4, [a] * 4)
    persistent = definitions("09", "matmul_descriptor_persistent")
    yield "persistent", partial(persistent.matmul_persistent, a, a.T)
    for name in ("matmul_tma", "matmul_tma_persistent", "matmul_descriptor_persistent"):
        for specialize in (False, True):
            yield name, partial(getattr(persistent, name), a, a, specialize)
