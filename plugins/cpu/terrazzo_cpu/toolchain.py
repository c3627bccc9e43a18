"""LLVM, through llvmlite: from text to an object file, and from an object file to an address."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from terrazzo.errors import CompilationError, TargetError

from terrazzo_cpu.chips import Chip

_library_numbers = itertools.count()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def _target_machine(chip: Chip) -> Any:
    _initialize()
    cpu = chip.name if chip.name != "armv8-a" else "generic"
    target = llvm.Target.from_triple(chip.triple)
    return target.create_target_machine(cpu=cpu, opt=2, reloc="pic", codemodel="small")


def _parse(text: str, chip: Chip) -> Any:
    """Each module has a context of its own, so that its types and constants go when it does."""
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        raise CompilationError(f"LLVM refused the code for {chip.name}: {error}") from None
    module.triple, module.data_layout = chip.triple, str(_target_machine(chip).target_data)
    return module


def _optimized(text: str, chip: Chip) -> Any:
    """The emitter has fused and vectorised already, so a few clean-ups do all that LLVM's pipeline would."""
    module, manager = _parse(text, chip), llvm.create_new_module_pass_manager()
    manager.add_sroa_pass()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    manager.add_loop_rotate_pass()
    manager.add_simplify_cfg_pass()
    with llvm.create_pass_builder(_target_machine(chip), llvm.create_pipeline_tuning_options(2)) as builder:
        manager.run(module, builder)
    # Closing a pass manager in the public way frees none of it.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()
    return module


def object_code(text: str, chip: Chip) -> bytes:
    return _target_machine(chip).emit_object(_optimized(text, chip))


def assembly(text: str, chip: Chip) -> str:
    return _target_machine(chip).emit_assembly(_optimized(text, chip))


def link_libraries(text: str, chip: Chip, paths: Iterable[str]) -> tuple[str, set[str]]:
    """`text` with these files of LLVM IR or bitcode linked in, and the functions that it then defines."""
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = chip.triple, str(_target_machine(chip).target_data)
    for path in paths:
        try:
            data = Path(path).read_bytes()
            is_bitcode = data.startswith(b"BC")
            library = (
                llvm.parse_bitcode(data, context)
                if is_bitcode
                else llvm.parse_assembly(data.decode(), context)
            )
            if library.triple and not library.triple.startswith(chip.machine):
                raise RuntimeError(f"it is for {library.triple}, not {chip.name}")
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
        except (OSError, RuntimeError, UnicodeDecodeError) as error:
            raise CompilationError(f"cannot link {path!r} from extern_libs: {error}") from None
    return str(module), {function.name for function in module.functions if not function.is_declaration}


def process_has(symbol: str) -> bool:
    """Whether loading would find this function, as it does those of the C library."""
    return "\0" not in symbol and hasattr(ctypes.CDLL(None), symbol)


@functools.cache
def _jit() -> Any:
    _initialize()
    return llvm.create_lljit_compiler()


def load(code: bytes, symbols: Sequence[str]) -> Any:
    """Link an object file into this process. Index the result by symbol; dropping it unloads the code."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        return builder.link(_jit(), f"terrazzo{next(_library_numbers)}")
    except RuntimeError as error:
        raise TargetError(f"cannot load the compiled code: {error}") from None
