"""LLVM's optimiser and code generator.

LLVM ends the process on some errors. So these functions take and return only plain data, and a back end that
cannot rule those out runs them through `terrazzo.host.workers.isolated`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from terrazzo.errors import CompilationError
from terrazzo.host.locks import exclusive


class Machine(NamedTuple):
    """A chip as LLVM names it. `flags` are options of LLVM's own, which stay set in the process."""

    triple: str
    cpu: str
    features: str = ""
    flags: tuple[str, ...] = ()
    #: "small" code is independent of its position, and "large" code holds absolute addresses.
    code_model: str = "small"
    #: Whether loop strength reduction runs. It can take a third of the code generator's time.
    reduces_strength: bool = True
    #: What orders the instructions before registers are allocated, as `llc -pre-RA-sched` names it.
    scheduler: str = "default"


def optimize(text: str, machine: Machine, libraries: Sequence[str] = (), level: int = 3) -> str:
    """Run LLVM's usual pipeline, after linking in what `text` needs of these files of IR or bitcode."""
    llvm, module = _llvm(), _parse(text, machine)
    for path in libraries:
        _link(module, path, machine)
    tuning = llvm.create_pipeline_tuning_options(level)
    # A thread's work is scalar, and the kernel's author has chosen what to unroll.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    with llvm.create_pass_builder(_target_machine(machine), tuning) as builder:
        _run_once(builder.getModulePassManager(), module, builder)
    return str(module)


def link(text: str, machine: Machine, libraries: Sequence[str]) -> tuple[str, list[str]]:
    """`text` with these files of IR or bitcode linked in, and the functions that it then still lacks."""
    module = _parse(text, machine)
    for path in libraries:
        _link(module, path, machine)
    return str(module), [function.name for function in module.functions if function.is_declaration]


def join(texts: Sequence[str], machine: Machine, private: Sequence[str] = ()) -> str:
    """Several modules as one, in which the functions and variables named `private` are internal."""
    module = _parse(texts[0], machine)
    for text in texts[1:]:
        module.link_in(_parse(text, machine, module._context))
    for each in (*module.functions, *module.global_variables):
        if each.name in private:
            each.linkage = "internal"
    return str(module)


def assembly(text: str, machine: Machine, tidy: bool = False) -> str:
    """Like `object_code`."""
    return _generate(text, machine, tidy, "emit_assembly")


def object_code(text: str, machine: Machine, tidy: bool = False) -> bytes:
    """Generate code for `text` as it is, or with `tidy` after the few passes that a writer's output needs."""
    return _generate(text, machine, tidy, "emit_object")


def _generate(text: str, machine: Machine, tidy: bool, method: str) -> Any:
    """LLVM's options hold for the whole process, so those for this machine alone are set and put back."""
    module, llvm = _prepared(text, machine, tidy), _llvm()
    with exclusive(llvm):
        try:
            llvm.set_option("terrazzo", f"-disable-lsr={not machine.reduces_strength}")
            llvm.set_option("terrazzo", f"-pre-RA-sched={machine.scheduler}")
            return getattr(_target_machine(machine), method)(module)
        finally:
            llvm.set_option("terrazzo", "-disable-lsr=false")
            llvm.set_option("terrazzo", "-pre-RA-sched=default")


def _prepared(text: str, machine: Machine, tidy: bool) -> Any:
    llvm, module = _llvm(), _parse(text, machine)
    if tidy:
        manager = llvm.create_new_module_pass_manager()
        for name in ("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "simplify_cfg"):
            getattr(manager, f"add_{name}_pass")()
        with llvm.create_pass_builder(
            _target_machine(machine), llvm.create_pipeline_tuning_options(2)
        ) as builder:
            _run_once(manager, module, builder)
    return module


def _run_once(manager: Any, module: Any, builder: Any) -> None:
    manager.run(module, builder)
    # Closing a pass manager in the public way frees none of it.
    _llvm().ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # In a function of fewer blocks than this, CodeGenPrepare starts again from the top after each change.
    llvm.set_option("terrazzo", "-cgpp-huge-func=200")
    return llvm


@functools.cache
def _set_flag(flag: str) -> None:
    _llvm().set_option("terrazzo", flag)


@functools.cache
def _target_machine(machine: Machine) -> Any:
    for flag in machine.flags:
        _set_flag(flag)
    target = _llvm().Target.from_triple(machine.triple)
    relocation = "pic" if machine.code_model == "small" else "static"
    return target.create_target_machine(machine.cpu, machine.features, 3, relocation, machine.code_model)


def _parse(text: str, machine: Machine, context: Any = None) -> Any:
    """Each module has a context of its own, so that its types and constants go when it does."""
    if "target datalayout" not in text:  # the parser needs it, for the address space of stack slots
        layout = _target_machine(machine).target_data
        text = f'target datalayout = "{layout}"\ntarget triple = "{machine.triple}"\n{text}'
    try:
        module = _llvm().parse_assembly(text, context or _llvm().create_context())
        module.verify()
    except RuntimeError as error:
        raise CompilationError(f"LLVM refused the code for {machine.cpu}: {error}") from None
    return module


def _processor(triple: str) -> str:
    return triple.partition("-")[0].replace("arm64", "aarch64")


def _link(module: Any, path: str, machine: Machine) -> None:
    llvm = _llvm()
    try:
        data = Path(path).read_bytes()
        if data.startswith(b"BC"):
            library = llvm.parse_bitcode(data, module._context)
        else:
            library = llvm.parse_assembly(data.decode(), module._context)
        if library.triple and _processor(library.triple) != _processor(machine.triple):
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
