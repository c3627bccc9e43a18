"""Compiling a kernel for a target, without launching it."""

from terrazzo import errors
from terrazzo.errors import CompilationError
from terrazzo.plugin import Target as GPUTarget
from terrazzo.runtime.compile.compiler import compile
from terrazzo.runtime.driver import make_backend
from terrazzo.runtime.kernel import CompiledKernel
from terrazzo.runtime.sources import ASTSource, IRSource

__all__ = [
    "ASTSource",
    "CompilationError",
    "CompiledKernel",
    "GPUTarget",
    "IRSource",
    "compile",
    "errors",
    "make_backend",
]
