"""Tile IR to per-thread LLVM IR, for any GPU whose threads run in warps. Start at `pipeline`."""

from terrazzo.codegen.simt.emitter import emit
from terrazzo.codegen.simt.emitter.writer import ThreadWriter
from terrazzo.codegen.simt.hardware import Fragment, Hardware, MatrixInstruction, Scaling, WarpRole
from terrazzo.codegen.simt.layouts.layout import Layout, SharedLayout
from terrazzo.codegen.simt.pipeline import Pass, distribute, prepare
from terrazzo.codegen.simt.program import Program

__all__ = [
    "Fragment",
    "Hardware",
    "Layout",
    "MatrixInstruction",
    "Pass",
    "Program",
    "Scaling",
    "SharedLayout",
    "ThreadWriter",
    "WarpRole",
    "distribute",
    "emit",
    "prepare",
]
