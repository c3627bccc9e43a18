"""NVVM's intrinsics, each as the PTX that LLVM emits for it, and the CUDA runtime's device functions."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import numpy as np
from terrazzo.errors import DeviceAssertionError
from terrazzo.plugin.gpu.printf import format_printf
from terrazzo.simulator import Array, Block, Call, Model, Models

from terrazzo_nvidia.models.assembly import assemble

MODELS = Models()

_SUFFIXES = {"f": "f32", "d": "f64", "h": "f16", "s": "s16", "us": "u16"}
_SUFFIXES |= {"i": "s32", "ui": "u32", "ll": "s64", "ull": "u64"}
_FLOAT = r"(f|d|b?f16(?:x2)?|f32|f64|v2b?f16)"
_OPERATION = r"(add|mul|div|fma|rcp|r?sqrt|ex2|lg2|sin|cos|tanh|fmin|fmax|fabs|neg)"
_MODIFIERS = r"((?:\.(?:r[nzmp]|rna|approx|ftz|sat|satfinite|relu|nan|xorsign|abs))*)"


def _type(suffix: str) -> str:
    return _SUFFIXES.get(suffix) or (f"{suffix[2:]}x2" if suffix.startswith("v2") else suffix)


def _as_ptx(spell: Callable[..., str], call: Call, *groups: str | None) -> Model:
    """`spell` is given the groups of the intrinsic's pattern, and returns PTX.

    In that, `{d}` stands for the results, `{0}`, `{1}` for the operands, and `{all}` and `{rest}` for all of
    them and all but the first.
    """
    count = len(call.result.fields) if call.result.kind == "aggregate" else call.result.kind != "void"
    names = [f"${index}" for index in range(count + len(call.parameters))]
    results, operands = names[:count], names[count:]
    text = spell(*[group or "" for group in groups]).format(
        *operands,
        d="{" + ",".join(results) + "}" if count > 1 else "".join(results),
        all=",".join(operands),
        rest=",".join(operands[1:]),
    )
    return assemble(text, ",".join(["=r"] * count + ["r"] * len(operands)), call.result)


def _conversion(source: str, target: str, modifiers: str) -> str:
    if target in ("i", "ui", "ll", "ull"):
        modifiers = f"{modifiers[:3]}i{modifiers[3:]}"
    return f"cvt{modifiers}.{_type(target)}.{_type(source[:1] if source == 'ff' else source)} {{d}}, {{all}}"


def _narrow_conversion(source: str, target: str, modifiers: str) -> str:
    return _conversion(source, target, modifiers + ".satfinite" * (target[0] == "e"))


def _rounding(name: str, flush: str, suffix: str) -> str:
    mode = {"floor": "rmi", "ceil": "rpi", "trunc": "rzi", "round": "rni", "saturate": "sat"}[name]
    return f"cvt.{mode}{flush}.{_type(suffix)}.{_type(suffix)} {{d}}, {{0}}"


def _arithmetic(name: str, modifiers: str, suffix: str) -> str:
    opcode = name if name == "fma" else name.removeprefix("f")
    return f"{opcode}{modifiers.replace('nan', 'NaN')}.{_type(suffix)} {{d}}, {{all}}"


def _reduction(kind: str, name: str, modifiers: str) -> str:
    type = {"f": "f32", "u": "u32", "": "s32"}[kind]
    return f"redux.sync.{name}{modifiers}.{type} {{d}}, {{all}}"


def _matrix_access(opcode: str, shape: str) -> str:
    return f"{opcode}.{shape}.shared.b16 " + ("{d}, [{0}]" if opcode == "ldmatrix" else "[{0}], {{{rest}}}")


_SPELLINGS: dict[str, Callable[..., str]] = {
    r"read\.ptx\.sreg\.lanemask\.(\w+)": lambda order: f"mov.u32 {{d}}, %lanemask_{order}",
    r"read\.ptx\.sreg\.cluster\.(n?ctarank|n?ctaid\.[xyz])": lambda name: f"mov.u32 {{d}}, %cluster_{name}",
    r"read\.ptx\.sreg\.([\w.]+)": lambda name: f"mov.u64 {{d}}, %{name}",
    r"barrier0": lambda: "bar.sync 0",
    r"barrier\.cta\.(sync|arrive)(\.aligned)?\.(?:all|count)": lambda how, aligned: (
        f"barrier.{how}{aligned} {{all}}"
    ),
    r"(barrier\.cluster\.[\w.]+)": lambda name: name,
    r"mapa(\.shared\.cluster)?": lambda space: f"mapa.u{32 if space else 64} {{d}}, {{all}}",
    r"bar\.warp\.sync": lambda: "bar.warp.sync {0}",
    r"shfl\.sync\.(\w+)\.[if]32p?": lambda mode: f"shfl.sync.{mode}.b32 {{d}}, {{rest}}, {{0}}",
    r"vote\.(\w+)\.sync": lambda mode: f"vote.sync.{mode} {{d}}, {{1}}, {{0}}",
    r"match\.(any|all)\.sync\.i(32|64)p?": lambda mode, bits: f"match.{mode}.b{bits} {{d}}, {{1}}, {{0}}",
    r"redux\.sync\.([fu]?)(\w+)([.\w]*)": _reduction,
    r"(activemask|elect\.sync)": lambda name: f"{name} {{d}}, {{all}}",
    r"([ls][dt]matrix)\.(sync\.aligned\.m8n8\.x\d(?:\.trans)?)\.b16(?:\.p3)?": _matrix_access,
    r"cp\.async\.(commit|wait)\.(group|all)": lambda action, what: f"cp.async.{action}_{what} {{all}}",
    r"cp\.async\.c[ag]\.shared\.global\.(\d+)": lambda size: (
        f"cp.async.shared.global [{{0}}], [{{1}}], {size}"
    ),
    r"cp\.async\.c[ag]\.shared\.global\.(\d+)\.s": lambda n: (
        f"cp.async.shared.global [{{0}}], [{{1}}], {n}, {{2}}"
    ),
    r"cp\.async\.bulk\.(commit|wait)\.group(\.read)?": lambda action, read: (
        f"cp.async.bulk.{action}_group{read} {{all}}"
    ),
    r"cp\.async\.mbarrier\.arrive(\.noinc)?(\.shared)?": lambda noinc, space: (
        f"cp.async.mbarrier.arrive{noinc}{space}.b64 [{{0}}]"
    ),
    r"((?:wgmma|setmaxnreg)\.\w+\.sync\.aligned(?:\.u32)?)": lambda name: f"{name} {{all}}",
    r"tcgen05\.wait\.(ld|st)": lambda access: f"tcgen05.wait::{access}.sync.aligned",
    r"fence\.proxy\.async(\.\w+)?": lambda space: f"fence.proxy.async{space.replace('_', '::')}",
    r"fence\.proxy\.tensormap_generic\.acquire\.\w+": lambda: "fence.proxy.tensormap::generic.acquire {all}",
    r"((?:membar|fence)\.[\w.]+)": lambda name: name,
    r"(nanosleep|griddepcontrol|prefetch)\b.*": lambda name: name,
    r"prmt(\.\w+)?": lambda mode: f"prmt.b32{mode} {{d}}, {{all}}",
    r"mul(hi|24)\.(\w+)": lambda part, type: (
        f"{'mul.hi' if part == 'hi' else 'mul24.lo'}.{_type(type)} {{d}}, {{all}}"
    ),
    r"sad\.(\w+)": lambda type: f"sad.{_type(type)} {{d}}, {{all}}",
    r"idp4a\.([su])\.([su])": lambda a, b: f"dp4a.{a}32.{b}32 {{d}}, {{all}}",
    r"div\.full(\.ftz)?": lambda flush: f"div.full{flush}.f32 {{d}}, {{all}}",
    rf"{_OPERATION}{_MODIFIERS}\.{_FLOAT}": _arithmetic,
    r"(floor|ceil|trunc|round|saturate)(\.ftz)?\.([fd])": _rounding,
    r"d2i\.(lo|hi)": lambda half: "mov.b64 " + ("{{{d}, _}}, {0}" if half == "lo" else "{{_, {d}}}, {0}"),
    r"lohi\.i2d": lambda: "mov.b64 {d}, {{{all}}}",
    rf"(ff|[fd]|u?i|u?ll)2([fdh]|u?i|u?ll|b?f16(?:x2)?|tf32){_MODIFIERS}": _conversion,
    rf"(ff|\w+x2)\.to\.(\w+x2){_MODIFIERS}": _narrow_conversion,
}
for _pattern, _spell in _SPELLINGS.items():
    MODELS.factory(rf"llvm\.nvvm\.{_pattern}")(functools.partial(_as_ptx, _spell))


@MODELS.model(r"__nvvm_reflect|llvm\.nvvm\.reflect")
def _reflect(block: Block, name: Array) -> Array:
    """libdevice asks how it is being compiled. Kernels link it with subnormal numbers flushed."""
    answers = {"__CUDA_FTZ": 1, "__CUDA_ARCH": 800}
    return block.uniform(answers.get(block.string(block.active.argmax(), int(name[0])), 0))


@MODELS.model("vprintf")
def _print(block: Block, templates: Array, buffers: Array) -> Array:
    threads = np.flatnonzero(block.active).tolist()
    sys.stdout.write("".join(_formatted(block, t, int(templates[t]), int(buffers[t])) for t in threads))
    return block.uniform(0)


def _formatted(block: Block, thread: int, template: int, at: int) -> str:
    def take(size: int) -> bytes:
        nonlocal at
        at += -at % size + size
        return block.peek(thread, at - size, size)

    return format_printf(block.string(thread, template), take, lambda pointer: block.string(thread, pointer))


@MODELS.model("__assertfail")
def _fail(block: Block, messages: Array, *_: Array) -> None:
    thread = block.active.argmax()
    raise DeviceAssertionError.at(block.string(thread, int(messages[thread])), block.program_id, block.span)
