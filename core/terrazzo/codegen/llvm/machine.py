"""LLVM's optimiser and code generator, for chips whose back ends in LLVM end the process on an error.

These functions take and return only plain data, so that `terrazzo.runtime.workers.isolated` can run them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.errors import CompilationError


class Machine(NamedTuple):
    """A chip as LLVM names it. `flags` are options of LLVM's own, which stay set in the process."""

    triple: str
    cpu: str
    features: str = ""
    flags: tuple[str, ...] = ()


def optimize(text: str, machine: Machine, libraries: Sequence[str] = (), level: int = 3) -> str:
    """Run LLVM's usual pipeline, after linking in what `text` needs of these files of IR or bitcode."""
    llvm, module = _llvm(), _parse(text, machine)
    for path in libraries:
        _link(module, path, machine)
    tuning = llvm.create_pipeline_tuning_options(level)
    # A thread's work is scalar, and the kernel's author has chosen what to unroll.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    with llvm.create_pass_builder(_target_machine(machine), tuning) as builder:
        manager = builder.getModulePassManager()
        manager.run(module, builder)
    # Closing a pass manager in the public way frees none of it.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()
    return str(module)


def assembly(text: str, machine: Machine) -> str:
    """Generate code for `text` as it is."""
    return _target_machine(machine).emit_assembly(_parse(text, machine))


def object_code(text: str, machine: Machine) -> bytes:
    """Generate code for `text` as it is."""
    return _target_machine(machine).emit_object(_parse(text, machine))


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def _set_flag(flag: str) -> None:
    _llvm().set_option("terrazzo", flag)


@functools.cache
def _target_machine(machine: Machine) -> Any:
    for flag in machine.flags:
        _set_flag(flag)
    target = _llvm().Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=3, reloc="pic", codemodel="small")


def _parse(text: str, machine: Machine) -> Any:
    """Each module has a context of its own, so that its types and constants go when it does."""
    if "target datalayout" not in text:  # the parser needs it, for the address space of stack slots
        layout = _target_machine(machine).target_data
        text = f'target datalayout = "{layout}"\ntarget triple = "{machine.triple}"\n{text}'
    try:
        module = _llvm().parse_assembly(text, _llvm().create_context())
        module.verify()
    except RuntimeError as error:
        raise CompilationError(f"LLVM refused the code for {machine.cpu}: {error}") from None
    return module


def _link(module: Any, path: str, machine: Machine) -> None:
    llvm = _llvm()
    try:
        data = Path(path).read_bytes()
        if data.startswith(b"BC"):
            library = llvm.parse_bitcode(data, module._context)
        else:
            library = llvm.parse_assembly(data.decode(), module._context)
        if library.triple and library.triple.partition("-")[0] != machine.triple.partition("-")[0]:
            raise RuntimeError(f"it is for {library.triple}, not {machine.cpu}")
        library.triple, library.data_layout = module.triple, module.data_layout
        defined = {function.name for function in library.functions if not function.is_declaration}
        module.link_in(library)
    except (OSError, RuntimeError, ValueError) as error:
        raise CompilationError(f"cannot link {path!r} from extern_libs: {error}") from None
    # Internal functions are dropped before they are optimised, unless they are used.
    for function in module.functions:
        if function.name in defined:
            function.linkage = "internal"
