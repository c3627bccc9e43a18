"""Compile a kernel with either compiler, and count what is in its machine code."""

import base64
import re
import sys
from pathlib import Path
from unittest import mock

import terrazzo
from machine_code import BARRIER, MATRIX, kernel_and_main_loop, multiplications
from terrazzo import knobs
from terrazzo.plugin.registry import registry
from terrazzo.runtime.driver import make_backend

TARGETS = "sm80", "sm90", "sm100", "sm120", "gfx942", "gfx950"
#: `wgmma`, and its successor `tcgen05.mma`.
_ASYNCHRONOUS = re.compile("GMMA|UTC.MMA")


def our_code(variant):
    heard = {}
    with mock.patch.object(knobs.compilation, "listener", lambda **facts: heard.update(facts)):
        kernel = terrazzo.compile(variant.src, variant.target, variant.options)
    texts = {stage: kernel.asm[stage] for stage in ("llir", "ptx", "amdgcn") if stage in kernel.asm}
    sizes = {"num_warps": kernel.metadata.num_warps, "shared": kernel.metadata.shared}
    return texts | sizes | {"binary": kernel.kernel, "times": heard["times"]}


def their_code(peer, variant):
    code = vars(peer.compile(variant.src, variant.target, variant.options, buffers=True))
    return code | {"binary": base64.b64decode(code["binary"])}


def figures(code, target, dump):
    if "amdgcn" in code:
        code["hsaco"] = code["binary"]
    else:
        from terrazzo_nvidia import tools

        code["cubin"], code["symbol"] = code["binary"], re.search(r"\.entry (\w+)", code["ptx"])[1]
        code["sass"] = tools.disassemble(code["binary"])
    usage = make_backend(registry().parse_architecture(target)).usage(code, code)
    whole, loop = kernel_and_main_loop(code.get("sass") or code["amdgcn"])
    code["loop"] = "\n".join([*loop, ""])
    for stage in ("ttgir", "llir", "ptx", "sass", "amdgcn", "loop") if dump else ():
        if stage in code:
            Path(f"{dump}.{stage}").write_text(code[stage])
    front_end, stages, storing = code["times"]
    stages = {"front end": front_end, **dict(stages), "storing": storing}
    return {
        "instructions": len(whole),
        "wgmma": sum(bool(_ASYNCHRONOUS.search(line)) for line in whole),
        "loop": len(loop),
        "work": sum(map(multiplications, loop)),
        "products": sum(bool(MATRIX.search(line)) for line in loop),
        "barriers": sum(bool(BARRIER.search(line)) for line in loop),
        "registers": usage.registers,
        "spills": usage.spills,
        "shared": usage.shared,
        "occupancy": usage.resident_warps,
        "compile": round(sum(stages.values()) / 1e3),
        "stages": stages,
    }


def attempt(function, what):
    """One side's failure leaves the rest of the table worth having."""
    try:
        return function()
    except Exception as error:
        print(f"{what}: {type(error).__name__}: {str(error).strip()[-400:]}", file=sys.stderr)
        return {}
