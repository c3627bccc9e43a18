"""Runs in the peer's Python: answers each line of JSON that describes a kernel with Triton's LLVM IR."""

import ast
import json
import os
import runpy
import sys
import traceback

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def compile_kernel(file, name, signature, constants, attrs, options, target):
    scope = runpy.run_path(file)
    source = ASTSource(
        scope[name], ast.literal_eval(signature), eval(constants, scope), ast.literal_eval(attrs)
    )
    kernel = triton.compile(source, target=GPUTarget(*target), options=options)
    return {
        "llir": kernel.asm["llir"],
        "num_warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
    }


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing which the compiler prints is taken for an answer
    for line in sys.stdin:
        try:
            answer = compile_kernel(**json.loads(line))
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
