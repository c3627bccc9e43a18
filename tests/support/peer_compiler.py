"""Runs in the peer's Python: answers each line of JSON that describes a kernel with Triton's code."""

import ast
import base64
import json
import os
import runpy
import sys
import traceback

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource


def compile_kernel(file, name, signature, constants, attrs, options, target):
    scope = runpy.run_path(file)
    source = (GluonASTSource if scope[name].is_gluon() else ASTSource)(
        scope[name], ast.literal_eval(signature), eval(constants, scope), ast.literal_eval(attrs)
    )
    heard = {}
    triton.knobs.compilation.listener = lambda **facts: heard.update(facts)
    kernel = triton.compile(source, target=GPUTarget(*target), options=options)
    times, metadata = heard["times"], kernel.metadata._asdict()
    return {
        **{stage: kernel.asm[stage] for stage in ("ttgir", "llir", "ptx", "amdgcn") if stage in kernel.asm},
        "binary": base64.b64encode(kernel.kernel).decode(),
        "num_warps": metadata["num_warps"],
        "num_ctas": metadata["num_ctas"],
        "shared": metadata["shared"],
        "scratch_bytes": metadata.get("global_scratch_size", 0),
        "tensor_maps": metadata.get("tensordesc_meta"),
        "times": [times.ir_initialization, times.lowering_stages, times.store_results],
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
