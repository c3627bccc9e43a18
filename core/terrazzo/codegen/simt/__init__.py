"""Tile IR to per-thread LLVM IR, for any GPU whose threads run in warps. See docs/gpu-codegen.md."""

from terrazzo.codegen.simt.distribution import distribute
from terrazzo.codegen.simt.emitter import emit
from terrazzo.codegen.simt.forms import Program
from terrazzo.codegen.simt.hardware import Fragment, Hardware, MatrixInstruction
from terrazzo.codegen.simt.layout import Layout, SharedLayout
from terrazzo.codegen.simt.preparation import prepare
from terrazzo.codegen.simt.writer import ThreadWriter

__all__ = [
    "Fragment",
    "Hardware",
    "Layout",
    "MatrixInstruction",
    "Program",
    "SharedLayout",
    "ThreadWriter",
    "distribute",
    "emit",
    "prepare",
]
